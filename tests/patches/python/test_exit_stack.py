import contextlib

import pytest
import torch

from dynamo_polyfills.probing import assert_compiles

LEAF = torch.tensor([1.0, 2.0], requires_grad=True)


class Traced:
    def __init__(self, log, name):
        self.log, self.name = log, name

    def __enter__(self):
        self.log.append("enter " + self.name)
        return self.name

    def __exit__(self, *exception):
        self.log.append("exit " + self.name)


def test_unwinds_in_reverse_order():
    def fn(x, log):
        with contextlib.ExitStack() as stack:
            name = stack.enter_context(Traced(log, "a"))
            stack.callback(log.append, "callback")
            stack.enter_context(torch.no_grad())
            stack.push(Traced(log, "b"))
            y = x * 2
        return y * x, name

    assert_compiles(fn, (LEAF, []))


def test_close_and_pop_all():
    def fn(x):
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.autocast("cpu", torch.bfloat16))
            later = stack.pop_all()
        y = x @ x
        later.close()
        return y, x @ x

    assert_compiles(fn, (torch.ones(2, 2),))


@pytest.mark.torch("2.7-2.16")
def test_an_exception_leaves_the_contexts():
    def fn(x):
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(torch.no_grad())
                raise KeyError("missing")
        except KeyError:
            return x * 2

    assert_compiles(fn, (LEAF,))


@pytest.mark.parametrize("in_with", [True, False])
def test_a_graph_break_keeps_the_context(in_with):
    def body(x, stack):
        stack.enter_context(torch.no_grad())
        y = x * 2
        torch._dynamo.graph_break()
        return y + x

    def fn(x):
        if in_with:
            with contextlib.ExitStack() as stack:
                y = body(x, stack)
        else:
            stack = contextlib.ExitStack()
            stack.enter_context(torch.no_grad())
            torch._dynamo.graph_break()
            y = x * 2
            stack.close()
        return y * x

    assert_compiles(fn, (LEAF,), fullgraph=False)
    assert torch.is_grad_enabled()


def test_a_returned_stack_is_real():
    def fn(x):
        return x + 1, contextlib.ExitStack()

    assert type(torch.compile(fn, backend="eager")(LEAF)[1]) is contextlib.ExitStack
