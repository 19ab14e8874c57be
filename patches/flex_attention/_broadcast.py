"""`create_mask` for dynamic sizes, by broadcasting where `vmap` would fix them.

The `mask_mod` is traced on scalars, as `vmap` shows it its arguments. If all that it does to them is
pointwise or indexing, the same calls on index grids give the whole mask.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from dynamo_polyfills.hooks import calls, variables
from dynamo_polyfills.hooks.variables import Variable

_UNTAGGED = {"to", "bool", "int", "long", "float", "double", "where", "floor_divide", "new_ones", "new_zeros"}


def create_mask(
    mod_fn: Any, B: Any, H: Any, Q_LEN: int, KV_LEN: int, device: Any = "cuda", _compile: bool = False
) -> torch.Tensor:
    from torch.nn.attention import flex_attention as flex

    sizes = (1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN)
    is_score_mod = flex._get_mod_type(mod_fn) == flex._ModificationType.SCORE_MOD

    def element(*position: torch.Tensor) -> torch.Tensor:
        with flex.TransformGetItemToIndex():
            if is_score_mod:
                return ~torch.isneginf(mod_fn(torch.zeros((), device=device), *position))
            return mod_fn(*position)

    grids = [torch.arange(size, device=device).view(-1, *[1] * (3 - dim)) for dim, size in enumerate(sizes)]
    mask = over_grid(element, [torch.zeros((), dtype=torch.int64, device=device) for _ in sizes], grids)
    if mask is not None:
        return mask.expand(sizes)
    return flex.create_mask(mod_fn, *[fixed(size) for size in sizes], device, _compile)


def over_grid(element: Callable[..., torch.Tensor], scalars: Any, grids: Any) -> torch.Tensor | None:
    """`element` at every position of the grids, or None unless it broadcasts. Exists only in a trace."""
    raise NotImplementedError


def fixed(size: int) -> int:
    """A size as a constant, on which the trace then guards."""
    return size


def trace_fixed(call: calls.Call) -> Variable:
    return variables.constant(torch._dynamo.utils.guard_if_dyn(call.args[0]))


def trace_over_grid(call: calls.Call) -> Variable:
    tx, (element, scalars, grids) = call.tx, call.args
    result = element.call_function(tx, scalars.items, {}).as_proxy().node
    pairs = zip(scalars.items, grids.items, strict=True)
    twins = {scalar.as_proxy().node: grid for scalar, grid in pairs}

    def operand(node: Node) -> Any:
        if node in twins:
            return twins[node].as_proxy()
        proxy, example = tx.output.current_tracer.proxy(node), node.meta["example_value"]
        if isinstance(example, torch.Tensor) and example.dim() == 0 and example.device == device:
            # With a dimension it takes part in type promotion as an equal, as it did among scalars.
            return _record(tx, "call_method", "unsqueeze", (proxy, 0), {}).as_proxy()
        return proxy

    device = variables.example(grids.items[0]).device
    for node in list(tx.output.graph.nodes):
        if not twins.keys().isdisjoint(node.all_input_nodes):
            if not _broadcasts(node, twins):
                return variables.constant(None)
            twins[node] = _record(
                tx, node.op, node.target, *torch.fx.map_arg((node.args, node.kwargs), operand)
            )
    return twins.get(result, variables.constant(None))


def _record(tx: Any, *call: Any) -> Variable:
    return torch._dynamo.variables.builder.wrap_fx_proxy(tx, tx.output.create_proxy(*call))


def _broadcasts(node: Node, twins: dict[Node, Variable]) -> bool:
    example = node.meta.get("example_value")
    if not isinstance(example, torch.Tensor) or example.dim() != 0 or "out" in node.kwargs:
        return False
    if node.target is torch.ops.aten.index:
        return node.args[0] not in twins
    name = getattr(node.target, "__name__", node.target)
    if node.target is getattr(operator, name, None):
        is_in_place = name.startswith("i") and name != "invert"
        return not is_in_place and name not in ("getitem", "matmul", "not_")
    packet = getattr(torch.ops.aten, name, None)
    tagged = packet and any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())
    return name in _UNTAGGED or (bool(tagged) and not name.endswith("_"))
