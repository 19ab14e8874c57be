"""Turns a small program into a test that it compiles whole and behaves as it does eagerly."""

import pytest
import torch

from dynamo_polyfills.probing import assert_compiles

X = torch.tensor([1.0, -2.0, 3.0])
ROWS = [(torch.ones(n, 2),) for n in (3, 5, 12)]


def whole(*calls, **options):
    """Each call is a tuple of arguments, or one argument that follows `X`."""
    calls = [call if type(call) is tuple else (X, call) for call in calls] or [(X,)]

    def decorate(program):
        def test():
            assert_compiles(program, *calls, **options)

        return test

    return decorate


def expressions(*programs, call=(), **options):
    """One test for each lambda, which gets `X` and the values in `call`."""

    @pytest.mark.parametrize(
        "program", programs, ids=lambda program: f"line{program.__code__.co_firstlineno}"
    )
    def test(program):
        assert_compiles(lambda x, *args: (x + 1, program(x, *args)), (X, *call), backend="eager", **options)

    return test


def caught(function, kind):
    try:
        return function()
    except kind:
        return "caught"


def declined(reason, *calls):
    """The program says why it does not compile whole, and is right with a graph break."""
    calls = [call if type(call) is tuple else (X, call) for call in calls] or [(X,)]

    def decorate(program):
        def test():
            with pytest.raises(AssertionError, match=f"(?s)does not compile.*{reason}"):
                assert_compiles(program, *calls)
            assert_compiles(program, *calls, fullgraph=False)

        return test

    return decorate
