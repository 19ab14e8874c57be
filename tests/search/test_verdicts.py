"""The searches prove nothing unless their judge notices a fault."""

import pytest
import torch

pytestmark = pytest.mark.torch("2.6-2.16")


@pytest.fixture
def verdicts():
    from tools.search import verdicts

    return verdicts


def judged(verdicts, fn, backend):
    def calls(run):
        for x in (torch.ones(2), -torch.ones(2)):
            try:
                yield verdicts.Call(None, verdicts.snapshot(result=run(x), x=x))
            except Exception as error:
                yield verdicts.Call(error, {})

    return verdicts.judge(list(calls(fn)), calls(torch.compile(fn, fullgraph=True, backend=backend)))


def doubles(x):
    x.mul_(2)
    return x + 1


def test_a_lost_write_is_wrong(verdicts):
    assert judged(verdicts, doubles, "eager").outcome == "right"
    verdict = judged(verdicts, doubles, lambda graph, _: lambda x: graph(x.clone()))
    assert (verdict.outcome, verdict.places) == ("wrong", {"call 1, x", "call 2, x"})


def test_a_crash_is_not_a_decline(verdicts):
    def breaks(x):
        torch._dynamo.graph_break()
        return x + 1

    def branches(x):
        return x.cumsum(0) if x.sum() > 0 else x - 1

    assert judged(verdicts, breaks, "eager").outcome == "declined"
    # The user sees stock's refusal of the branch, and the crash only in a note.
    assert judged(verdicts, branches, lambda graph, _: {}["missing"]).outcome == "internal"


def test_only_the_same_fault_on_stock_torch_excuses_a_wrong_result(verdicts):
    def outcome(*on_stock):
        ours = verdicts.Verdict("wrong", "", frozenset({"x"}))
        return verdicts.unless_stock(ours, lambda: verdicts.Verdict(*on_stock)).outcome

    assert outcome("wrong", "", frozenset({"x"})) == "stock"
    assert outcome("wrong", "", frozenset({"result"})) == outcome("declined") == outcome("right") == "wrong"
