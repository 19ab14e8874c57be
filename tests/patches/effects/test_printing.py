import contextlib
import io
import pprint
import sys
import types

import pytest
import torch

from dynamo_polyfills.probing import assert_compiles, assert_scenario

X = torch.tensor([1.0, -2.0, 3.0])


def prints_alike(fn, inputs=(X, -X), **options):
    def scenario(wrap):
        step = wrap(fn)
        with (
            contextlib.redirect_stdout(io.StringIO()) as out,
            contextlib.redirect_stderr(io.StringIO()) as err,
        ):
            results = [step(x.clone()) for x in inputs]
        assert out.getvalue() or err.getvalue()
        return results, out.getvalue(), err.getvalue().count("size=3;")

    assert_scenario(scenario, **options)


def test_before_and_after_an_update():
    def fn(x):
        print("start", x)
        y = x * 2
        print(y, {"y": y}, {1})
        y.add_(1), x.add_(1)
        print(y, x, sep=" | ")
        print()
        return y

    prints_alike(fn)


def test_keywords_and_streams():
    def fn(x):
        print("size", x.shape[0], sep="=", end=";", file=sys.stderr, flush=True)
        sys.stdout.write(f"{x + 1}\n")
        sys.stdout.writelines(["a", "b"])
        sys.stdout.flush()
        pprint.pprint({"x": x})
        return x + 1

    prints_alike(fn)


def test_text_made_before_an_update():
    def fn(x):
        y = x * 2
        texts = f"{y}", str(y), "%s of %d" % (y, 3), "y = " + f"{y!r}"  # noqa: UP031
        y.add_(1)
        print(*texts)
        return y

    prints_alike(fn)


@pytest.mark.torch("2.8-2.16")
def test_numbers_read_from_tensors():
    def fn(x):
        loss = x.sum().item()
        print(loss, f"{loss:.3f} at {x.argmax().item():03d}", "%.1f" % loss)  # noqa: UP031
        return x + 1

    prints_alike(fn)


@pytest.mark.torch("2.8-2.16")
def test_values_kept_in_a_history():
    def scenario(wrap):
        history = []
        step = wrap(lambda x: history.append(round(x.square().mean().item(), 2)))
        return [step(X * k) for k in (1, 2, 3)], history

    assert_scenario(scenario)


def test_file_and_bound_write(tmp_path):
    def scenario(wrap):
        with open(tmp_path / "out", "w") as stream:
            write = stream.write
            step = wrap(lambda x: (x + 1, write("step\n"), print(x, file=stream)))
            results = step(X), step(-X)
        return results, (tmp_path / "out").read_text()

    assert_scenario(scenario)


def test_what_precedes_the_graph_is_printed_when_the_graph_fails(capsys):
    def fn(x, index):
        print("looking up")
        return x[index]

    with pytest.raises(IndexError):
        torch.compile(fn, fullgraph=True, backend="aot_eager")(X, torch.tensor([7]))
    assert capsys.readouterr().out == "looking up\n"


def test_object_changed_during_the_call():
    class Progress:
        done = 0

        def __repr__(self):
            return f"done {self.done}"

    def scenario(wrap):
        progress = Progress()

        def fn(x):
            print(progress)
            progress.done += 1
            print(progress)
            return x + 1

        with contextlib.redirect_stdout(io.StringIO()) as out:
            return wrap(fn)(X), out.getvalue()

    assert_scenario(scenario)


def test_changing_argument_does_not_recompile(graphs, capsys):
    step = torch.compile(lambda x, name: (print(name), x + 1), fullgraph=True, backend=graphs)
    for name in "abc":
        step(X, name)
    assert (len(graphs), capsys.readouterr().out) == (1, "a\nb\nc\n")


def test_text_is_returned():
    assert_compiles(lambda x: (x + 1, f"sum {x.sum()}" + "!", repr(x * 2).upper()), (X,), (-X,))


def test_trace_cannot_branch_on_text(declines):
    declines("", lambda x: x + 1 if str(x) else x, X)
    assert_compiles(lambda x: x + ("-" in str(x * 2)), (X.abs(),), (X,), fullgraph=False)
    assert_compiles(lambda x: x + len(str(x * 2)), (X.abs(),), (X * 100,), fullgraph=False)
    assert_compiles(lambda x: x + 1 if str(x.sum()) == "tensor(2.)" else x, (X.abs(),), (X,), fullgraph=False)


def test_stream_in_python_that_the_frame_reads(declines):
    class Tee:
        def __init__(self):
            self.parts = []

        def write(self, text):
            self.parts.append(text)

    tee = Tee()
    declines("also uses", lambda x: (print("a", file=tee), x + len(tee.parts)), X)


def test_joined_text_and_its_methods():
    def fn(x):
        print(", ".join(f"{value:.1f}" for value in x), "-".join(["a", "b"]), f"{x.sum():.1f}".rjust(9))
        return x + 1

    prints_alike(fn)


def test_shapes_are_printed_before_an_operator_fails(capsys):
    def fn(x):
        y = x + 1
        print(y.shape)
        return y @ torch.ones(5)

    with pytest.raises(RuntimeError):
        torch.compile(fn, backend="eager")(X)
    assert capsys.readouterr().out == "torch.Size([3])\n"


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + 1 if "%s" % str(x)[:0] else x,  # noqa: UP031
        lambda x: x + {"": 2}.get(str(x)[:0], 5),
        lambda x: x + ((str(x) == "") is False),
        lambda x: x + isinstance(str(x) == "", bool),
        lambda x: x + bool(sys.stdout.write("")),
    ],
)
def test_trace_never_guesses_at_a_result(fn):
    assert_compiles(fn, (X,), fullgraph=False)


def test_a_foreach_write_comes_after_the_text(capsys):
    def fn(x):
        x = x * 2
        print(x)
        text = f"was {x}"
        torch._foreach_add_([x], 1)
        print(text, x)
        return x

    fn(torch.ones(2))
    want = capsys.readouterr().out
    torch.compile(fn, fullgraph=True, backend="aot_eager")(torch.ones(2))
    assert capsys.readouterr().out == want


def test_an_object_whose_tensor_a_foreach_writes_declines(declines):
    state = types.SimpleNamespace(total=torch.ones(2))
    declines(
        "in place", lambda x: (x + 1, print(state), torch._foreach_add_([state.total], 1)), torch.ones(2)
    )
