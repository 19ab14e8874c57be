import pytest
import torch

import dynamo_polyfills
from dynamo_polyfills import cross_check

UP, DOWN = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([-1.0, -2.0, -3.0])


@pytest.fixture(autouse=True, scope="module")
def without_the_fallback():
    """Specialising on a value would hide a failure to convert."""
    dynamo_polyfills.revert("values")
    yield
    dynamo_polyfills.apply()


@pytest.fixture(params=["eager", pytest.param("aot_eager", marks=pytest.mark.slow)])
def backend(request):
    return request.param


@pytest.fixture
def agrees():
    """The function compiles whole and matches eager on each tuple of arguments, by default on UP and DOWN."""

    def check(fn, *calls, grad=False, **options):
        calls = calls or [(x.clone().requires_grad_(grad),) for x in (UP, DOWN, UP)]
        cross_check(fn, *calls[0], then=calls[1:], **options).raise_if_different()

    return check


@pytest.fixture
def declines():
    """Compiling raises stock's error, extended by a reason and the user's file."""

    def check(fn, reason, *args):
        with pytest.raises(torch._dynamo.exc.TorchDynamoException, match=reason) as caught:
            torch.compile(fn, fullgraph=True, backend="aot_eager")(*(args or (UP.clone(),)))
        assert fn.__code__.co_filename in str(caught.value).partition("dynamo-polyfills:")[2]

    return check


@pytest.fixture
def operators():
    """The names of what the graph of a function calls."""

    def trace(fn, *args):
        graphs = []
        torch.compile(fn, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(*args)
        (graph,) = graphs
        modules = [module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]
        nodes = [node for module in modules for node in module.graph.nodes if node.op.startswith("call")]
        return [getattr(node.target, "__name__", node.target) for node in nodes]

    return trace
