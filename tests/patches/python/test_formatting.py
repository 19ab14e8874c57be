import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dynamo_polyfills.probing import assert_compiles
from tests.patches.python.programs import ROWS, expressions, whole

MANY = [(torch.ones(rows, 2),) for rows in range(3, 15)]

test_format = expressions(lambda x: (format(3.14159, ".2f"), format("{}", ">4"), format(7), format(7, "03d")))


@whole(*MANY, dynamic=True)
def test_text_costs_no_recompile(x):
    rows = x.shape[0]
    return (
        x + 1,
        f"rows={rows:03d} {rows:4} {rows / 2:.1f}",
        f"{x.shape=}",
        format(rows, "x"),
        repr([rows, "a"]),
    )


@whole(*ROWS, dynamic=True)
def test_other_forms(x):
    rows = x.shape[0]
    return x + 1, str(rows), str(tuple(x.shape)), "n" + str(rows), f"{rows!r:>4}", hex(rows), f"{rows:{rows}}"


@whole(*ROWS, dynamic=True)
def test_percent(x):
    return x + 1, "%03d" % x.shape[0], "%d by %d" % (x.shape[0], x.shape[1])  # noqa: UP031


@whole(*ROWS, dynamic=True)
def test_text_that_the_program_reads(x):
    text = f"{x.shape[0]:02d}"
    return x + 1 if text.startswith("0") else x - 1, len(text), text == "03"


@whole(*ROWS, dynamic=True)
def test_text_that_the_program_looks_up(x):
    text, known = f"n{x.shape[0]:02d}", {"n03": 1, "n12": 2}
    return x * known.get(text, 0), text in known, text in {"n05"}, text in ["n05"], "0" in text


@whole(*ROWS, dynamic=True)
def test_a_list_is_printed_as_it_was(x):
    sizes = [x.shape[0]]
    text = repr(sizes)
    sizes.append(1)
    return x + 1, text


@whole(*ROWS, dynamic=True)
def test_a_message_that_nobody_reads(x):
    (lambda message: None)(f"got {x.shape=}")
    return x + 1


@pytest.mark.slow
@given(st.from_regex(r"[<>^]?\+?0?[1-9]?[dxb]?", fullmatch=True))
def test_any_spec(spec):
    torch._dynamo.reset()
    assert_compiles(lambda x: (x + 1, f"{x.shape[0]:{spec}}"), *ROWS, dynamic=True, backend="eager")


@pytest.mark.parametrize("fullgraph", [pytest.param(True, marks=pytest.mark.torch("2.6-2.16")), False])
@pytest.mark.parametrize(
    "read",
    [
        lambda n: {"e0": 1, "e1": 2}.get(f"e{n}", 9),
        lambda n: {"e0": 1, "e1": 2}.get("e{}".format(n), 9),  # noqa: UP032
        lambda n: f"e{n}" in {"e0", "f"},
        lambda n: f"e{n}" == "e1",
        lambda n: hasattr(torch, f"float{n * 32}"),
    ],
    ids=["get", "template", "set", "equal", "attribute"],
)
def test_text_that_shows_a_tensor_is_read_by_its_value(read, fullgraph):
    calls = [(torch.tensor(n),) for n in (0, 1)]
    assert_compiles(lambda n: (n + 1, read(n)), *calls, fullgraph=fullgraph, backend="eager")


@pytest.mark.torch("2.13-2.16")
@whole(*[(torch.tensor(n),) for n in range(12)])
def test_a_key_that_is_only_written_costs_no_recompile(n):
    metrics = {"loss": n + 1}
    metrics[f"top{n}"] = n + 2
    return metrics
