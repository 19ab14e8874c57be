"""The driver that compiles a frame again after stock has failed."""

import contextlib

import pytest
import torch

from dynamo_polyfills.hooks import calls, fixes, retry, variables
from dynamo_polyfills.hooks.attributes import combine

STAGES = []


def reached(name):
    return name in STAGES


def staged(x):
    if not reached("a"):
        torch._dynamo.graph_break()
    return inner(x)


def inner(x):
    if not reached("b"):
        torch._dynamo.graph_break()
    return x + 1


def stage(name, failing_in):
    def changes():
        STAGES.append(name)
        yield lambda: STAGES.remove(name)

    def remedy(failure):
        if failure.frames[0].code is failing_in.__code__:
            return retry.Fix(name, f"stage {name}", changes)

    return remedy


@pytest.fixture
def register():
    with contextlib.ExitStack() as undos:
        # Unguarded, since the stage is over by the time that the compiled code runs.
        undos.callback(
            calls.intercept(reached, lambda call: variables.constant(reached(*call.constants()[0])))
        )
        yield lambda remedy: undos.callback(retry.register(remedy))


def whole(fn):
    return torch.compile(fn, fullgraph=True, backend="eager")


def test_fixes_compose_and_leave_no_trace(register):
    register(stage("a", staged))
    register(stage("b", inner))
    assert whole(staged)(torch.zeros(1)) == 1
    assert not STAGES and not torch._dynamo.utils.counters["graph_break"]


def test_stock_error_says_what_was_tried(register):
    register(stage("a", staged))
    register(lambda failure: failure.notes.append("no cure"))
    with pytest.raises(
        torch._dynamo.exc.Unsupported, match=r"(?s)Retried after stage a.*retry.py:\d+.*no cure"
    ):
        whole(staged)(torch.zeros(1))


def test_remedies_are_not_asked_when_stock_copes(register):
    asked = []
    register(asked.append)
    assert whole(lambda x: x + 1)(torch.zeros(1)) == 1
    assert torch.compile(staged, backend="eager")(torch.zeros(1)) == 1
    assert not asked


def test_a_switch_holds_for_one_compile():
    undo = combine(fixes.switch_on("allow_rnn").changes())
    assert torch._dynamo.config.allow_rnn
    undo()
    assert not torch._dynamo.config.allow_rnn


def test_root_code_is_replaced(register):
    def broken(x):
        torch._dynamo.graph_break()

    def mended(x):
        return x + 2

    register(lambda failure: retry.Fix("swap", "swapping", code=(broken.__code__, mended.__code__)))
    assert whole(broken)(torch.zeros(1)) == 2
