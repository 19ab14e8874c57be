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
