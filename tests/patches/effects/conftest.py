import pytest
import torch


@pytest.fixture
def graphs():
    """A backend that keeps the graphs it is given."""

    class Graphs(list):
        __name__ = "graphs"
        __hash__ = object.__hash__

        def __bool__(self):
            return True

        def __eq__(self, other):
            return self is other

        def __call__(self, graph, inputs):
            self.append(graph)
            return graph.forward

    return Graphs()


@pytest.fixture
def declines():
    """Asserts that a function is refused whole, for a reason that holds the phrase."""

    def check(phrase, fn, *args):
        with pytest.raises(Exception, match=phrase) as caught:
            torch.compile(fn, fullgraph=True, backend="eager")(*args)
        assert type(caught.value).__module__.startswith("torch._dynamo")

    return check
