"""Take over tensor methods and graph nodes while Dynamo traces."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import activity
from ..patch import Undo
from .attributes import Wrapper, combine, put, shared, wrap
from .calls import Call, Handler, ask
from .variables import Tracer, Variable, example, getattr_method


def is_tensor(variable: Variable) -> bool:
    kinds = torch._dynamo.variables
    return isinstance(variable, kinds.TensorVariable) and not isinstance(
        variable, (kinds.NumpyNdarrayVariable, kinds.UnspecializedPythonVariable)
    )


_methods: dict[str, dict[Handler, str]] = collections.defaultdict(dict)


def intercept_method(name: str, handler: Handler) -> Undo:
    """Hand every traced `tensor.name(...)` to `handler`, the latest first. `Call.function` is the name."""

    def steps() -> Iterator[Undo]:
        yield _dispatch()
        yield put(_methods[name], lambda call: handler(call.realized()), activity.owner())

    return combine(steps())


@shared
def _dispatch() -> Iterator[Undo]:
    def describe(tx: Tracer, name: str, args: Any, kwargs: Any) -> tuple[Tracer, str, Any, Any]:
        return tx, name, args, kwargs

    def call_method(stock: Any, tensor: Variable, args: Any, kwargs: Any) -> Variable:
        tx, name, positional, named = describe(*args, **kwargs)
        if not _methods.get(name):
            return stock(*args, **kwargs)
        handlers = [(name, handler, owner) for handler, owner in reversed(_methods[name].items())]
        return ask(handlers, Call(tx, name, [tensor, *positional], named, lambda: stock(*args, **kwargs)))

    yield wrap(torch._dynamo.variables.TensorVariable, "call_method", call_method)


NodeHandler = Callable[[Tracer, torch.fx.Node, Callable[[], Variable]], Variable]


def intercept_nodes(handler: NodeHandler) -> Undo:
    """Call `handler(tx, node, stock)` for each new call in the graph, before it has run on fake tensors.

    `stock()` runs the node and makes its variable. The handler may edit the node first.
    """

    def wrap_proxy(stock: Any, _: Any, args: Any, kwargs: Any) -> Variable:
        given = dict(zip(("target_cls", "tx", "proxy", "example_value"), args, strict=False)) | kwargs
        node = given["proxy"].node
        if given.get("example_value") is not None or node.op not in ("call_function", "call_method"):
            return stock(*args, **kwargs)
        return handler(given["tx"], node, lambda: stock(*args, **kwargs))

    return wrap("torch._dynamo.variables.builder", "wrap_fx_proxy_cls", wrap_proxy)


@contextlib.contextmanager
def watching_operators(watch: Callable[[Any, tuple[Any, ...], dict[str, Any]], None]) -> Iterator[None]:
    """Call `watch(operator, args, kwargs)` before each operator that this thread runs on fake tensors."""
    thread = threading.get_ident()

    def dispatch(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            watch(args[0], args[2] if len(args) > 2 else (), (args[3] if len(args) > 3 else None) or {})
        return stock(*args, **kwargs)

    undo = wrap(torch._subclasses.FakeTensorMode, "dispatch", dispatch)
    try:
        yield
    finally:
        undo()


def append(tx: Tracer, target: Any, *args: Any) -> torch.fx.Node:
    """Add a call whose arguments are nodes and constants, without running it."""
    return tx.output.current_tracer.create_node("call_function", target, args, {})


def insert_before(tx: Tracer, node: torch.fx.Node, target: Any, *args: Any) -> torch.fx.Node:
    """Add a call ahead of `node`, and run it on fake tensors."""
    with node.graph.inserting_before(node):
        added = append(tx, target, *args)
        variable(tx, added)
    return added


def here(tx: Tracer, value: Variable | torch.fx.Proxy) -> torch.fx.Proxy:
    """A value of this or an enclosing graph, as a node of the current one."""
    tracer, proxy = tx.output.current_tracer, value if isinstance(value, torch.fx.Proxy) else value.as_proxy()
    return proxy if tracer.parent is None else tracer.maybe_lift_tracked_freevar_to_input(proxy)


def variable(tx: Tracer, node: torch.fx.Node) -> Variable:
    """Run a node on fake tensors and make its variable."""
    proxy = torch.fx.Proxy(node, tx.output.current_tracer)
    return torch._dynamo.variables.builder.wrap_fx_proxy(tx, proxy)


def graph_inputs(tx: Tracer) -> list[torch.fx.Node]:
    """The placeholders so far that stand for tensors."""
    nodes = tx.output.root_tracer.graph.find_nodes(op="placeholder")
    return [node for node in nodes if isinstance(node.meta.get("example_value"), torch.Tensor)]


def input_node(tx: Tracer, tensor: Variable) -> torch.fx.Node | None:
    """The input that a tensor is, also behind a conversion that changed nothing and so lost its source."""
    fake = example(tensor)
    return next((node for node in graph_inputs(tx) if node.meta["example_value"] is fake), None)


def share_storage(first: Any, second: Any) -> bool:
    """Whether both are dense tensors over the same memory."""
    dense = all(isinstance(t, torch.Tensor) and t.layout is torch.strided for t in (first, second))
    return dense and torch._C._is_alias_of(first, second)


def allow_method(name: str) -> Undo:
    """Let the lookup of a tensor method succeed where Dynamo refuses it before any call."""
    kinds = torch._dynamo.variables

    def look_up(stock: Any, tensor: Variable, args: Any, kwargs: Any) -> Variable:
        if args[-1] != name:
            return stock(*args, **kwargs)
        return kinds.LambdaVariable(lambda *given, **named: tensor.call_method(args[0], name, given, named))

    return wrap_attributes(look_up)


def wrap_attributes(wrapper: Wrapper) -> Undo:
    """Wrap the lookup of a tensor's attributes. Its arguments are `tx` and the name."""
    kind = torch._dynamo.variables.TensorVariable
    return wrap(kind, getattr_method(), wrapper)


def last_node(graph: torch.fx.Graph) -> torch.fx.Node:
    return next(iter(reversed(graph.nodes)))
