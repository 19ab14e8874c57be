"""`torch.autograd.grad` stops a trace, although AOTAutograd can differentiate what the graph computes."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import boundary, calls, carried, fixes, guards, tensors, tracing, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from . import _leaves, _operators


def gradient(*args: Any, **kwargs: Any) -> tuple[torch.Tensor | None, ...]:
    # AOTAutograd walks the same nodes again for every result that requires grad.
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(*args, **kwargs, retain_graph=True)


def _nodes(variable: Variable) -> list[torch.fx.Node]:
    leaves = torch.utils._pytree.tree_leaves(variable.as_proxy())
    return [leaf.node for leaf in leaves if isinstance(leaf, torch.fx.Proxy)]


def _history(outputs: list[torch.fx.Node]) -> set[Any]:
    """The autograd nodes behind some fake tensors."""
    pending, found = [node.meta["example_value"].grad_fn for node in outputs], set()
    while pending:
        if (step := pending.pop()) is not None and step not in found:
            found.add(step)
            pending += [parent for parent, _ in step.next_functions]
    return found


def _has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks) or tensor.retains_grad


def _are_leaves(*inputs: torch.Tensor) -> bool:
    return all(tensor.is_leaf for tensor in inputs)


def _check(tx: Tracer, outputs: list[torch.fx.Node], wanted: list[torch.fx.Node]) -> None:
    """Decline where eager's answer depends on more than this graph."""
    if any(
        isinstance(node.target, torch._ops.HigherOrderOperator)
        or type(node.target).__name__ == "AutogradFunctionApply"
        or node.meta.get(_operators.OPAQUE)
        or node.meta.get(carried.JOINED)
        for node in outputs[0].graph.nodes
        if getattr(node.meta.get("example_value"), "requires_grad", True)
    ):
        variables.decline(
            "autograd.grad cannot follow a checkpoint, branch, autograd.Function, RNN or hook in one graph"
        )
    made = tracing.notes(tx, _leaves.Made).nodes
    sources = {
        node: node.meta["grapharg"].source
        for node in tensors.graph_inputs(tx)
        if node.meta["example_value"].requires_grad and node not in made
        if not isinstance(node.meta["grapharg"].source, torch._dynamo.source.SyntheticLocalSource)
    }
    outside = [node for node in wanted if node in sources]
    if not outside:
        return
    history = _history(outputs)
    used = [
        node for node in sources if _accumulator(node.meta["example_value"]) in history or node in outputs
    ]
    # An input with a history may lead back to another input, along a path that the graph does not hold.
    others = [sources[node] for node in used if [node] != outside]
    if others and not guards.answer(tx, _are_leaves, *others):
        variables.decline(
            "autograd.grad may have to go through operations from before the compiled region. "
            "Compile those too, or differentiate with respect to x.detach().requires_grad_()"
        )
    if any(guards.answer(tx, _has_hooks, sources[node]) for node in {*used, *outside}):
        variables.decline("autograd.grad would skip the hooks of an input. Remove them")


def _accumulator(fake: torch.Tensor) -> Any:
    with torch.enable_grad(), fake.fake_mode, torch._dispatch.python.enable_python_dispatcher():
        return fake.grad_fn or fake.view_as(fake).grad_fn.next_functions[0][0]


def _listed(values: Any) -> list[torch.Tensor]:
    if isinstance(values, dict):
        raise TypeError("autograd.grad cannot be traced with a dict of inputs. Pass its values")
    return list(values)


def _grad(call: calls.Call) -> Variable:
    boundary.require_top_level(call.tx, "autograd.grad")
    given = inspect.signature(torch.autograd.grad).bind(*call.args, **call.kwargs).arguments
    given.pop("retain_graph", None)
    for name in ("outputs", "inputs"):
        if not tensors.is_tensor(given[name]):  # It may be an iterator, such as `parameters()`.
            given[name] = variables.inline(call.tx, _listed, [given[name]])
    _check(call.tx, _nodes(given["outputs"]), _nodes(given["inputs"]))
    return variables.emit(call.tx, gradient, [], given)


def changes() -> Iterator[Undo]:
    yield _leaves.install()
    yield calls.intercept(torch.autograd.grad, _grad)


def apply() -> Iterator[Undo]:
    concerned = fixes.mentioning("autograd.grad", "function grad in file", "function `grad` in file")
    yield fixes.when(concerned, "putting autograd.grad into the graph", changes)


def probe() -> None:
    def slope(x: torch.Tensor) -> torch.Tensor:
        return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]

    assert_compiles(slope, (torch.ones(2, requires_grad=True),))


PATCH = Patch(
    id="torch_api.autograd_grad",
    summary="Call `torch.autograd.grad` inside forward, and train through its result",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
