"""When a function is converted, and what stays as it was."""

import ast
import linecache
import runpy

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from dynamo_polyfills.notices import PolyfillWarning

pytestmark = pytest.mark.torch("2.6-2.16")

UP = torch.tensor([1.0, 2.0, 3.0])
SOURCE = "import torch\n\ndef program(x):\n    return torch.sin(x) if x.sum() > 0 else x - 1\n"


def branching(x):
    y = x * 2
    return y + 1 if x.sum() > 0 else y - 1


def graphs(program):
    counter = CompileCounter()
    compiled = torch.compile(program, backend=counter)
    assert all(torch.equal(compiled(x), program(x)) for x in (UP, -UP))
    return counter.frame_count


def test_the_guards_of_a_converted_closure_read_its_own_variables(agrees):
    step = torch.ones(3)

    def program(x):
        for _ in range(3):
            x = x - step
            if x.sum() < 0:
                break
        return x

    agrees(program)


def test_without_fullgraph_the_graph_breaks():
    assert graphs(branching) == 3


def test_the_switch_converts_without_fullgraph(monkeypatch):
    def with_another_break(x):
        torch._dynamo.graph_break()
        return branching(x)

    monkeypatch.setenv("DYNAMO_POLYFILLS_CONTROL_FLOW", "always")
    assert graphs(branching) == 1 and not torch._dynamo.utils.counters["graph_break"]
    torch._dynamo.reset()
    assert graphs(with_another_break) == 1


def test_a_mistyped_switch_is_reported(monkeypatch):
    monkeypatch.setenv("DYNAMO_POLYFILLS_CONTROL_FLOW", "yes")
    with pytest.warns(PolyfillWarning, match="'always'"):
        assert graphs(branching) == 3


def test_the_function_and_the_settings_are_left_alone():
    code, scalars = branching.__code__, torch._dynamo.config.capture_scalar_outputs
    torch.compile(branching, fullgraph=True, backend="eager")(UP)
    assert branching.__code__ is code and torch._dynamo.config.capture_scalar_outputs == scalars
    assert not torch._dynamo.utils.counters["graph_break"]


def test_a_retry_repeats_no_effect(agrees):
    def program(x, log):
        log.append("before")
        return branching(x)

    agrees(program, (UP, []), (-UP, []))


def test_lambdas_on_one_line(agrees):
    first, second = (lambda x: x + 1 if x[0] > 0 else x * 2), (lambda x: x + 2 if x[0] > 0 else x * 3)
    agrees(lambda x: first(x) * second(x))


def test_a_notebook_cell(agrees, monkeypatch):
    name, scope = "<ipython-input-1>", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, name, (len(SOURCE), None, SOURCE.splitlines(keepends=True), name))
    for statement in ast.parse(SOURCE).body:
        exec(compile(ast.Module([statement], []), name, "exec"), scope)
    agrees(scope["program"])


def test_no_source_is_declined(declines):
    scope = {"__name__": "made_up"}
    exec(SOURCE, scope)
    declines(scope["program"], "source is not available")


def test_an_edited_file_is_declined(declines, tmp_path):
    path = tmp_path / "edited.py"
    path.write_text(SOURCE)
    program = runpy.run_path(str(path))["program"]
    path.write_text(SOURCE.replace("x - 1", "x - 2"))
    declines(program, "does not match its code")


def test_an_error_in_an_arm_shows_its_line():
    def program(x):
        if x.sum() > 0:
            x = x + 1
            torch._dynamo.graph_break()
        return x

    with pytest.raises(torch._dynamo.exc.TorchDynamoException) as caught:
        torch.compile(program, fullgraph=True, backend="eager")(UP)
    assert f"stopped at {__file__}:{program.__code__.co_firstlineno + 3}" in str(caught.value)
