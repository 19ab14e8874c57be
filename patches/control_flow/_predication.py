"""Arms that are cheap and cannot fail both run, and `where` picks the result.

That fuses with the code around it, does not wait for the device and keeps CUDA graphs whole.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _symbols
from ._graph import call, fake, tensors

LONGEST_ARM = 24

_HARMLESS = frozenset(
    """
    abs absolute add all amax amin and any bitwise_and bitwise_not bitwise_or bitwise_xor bool ceil clamp
    clamp_max clamp_min clip clone contiguous copy cos cosh detach div double eq erf exp exp2 expand
    expand_as expm1 fill flatten float floor full full_like ge gelu gt half iadd iand imul int invert ior
    isfinite isinf isnan isub itruediv le leaky_relu log log10 log1p log2 logical_and logical_not logical_or
    logical_xor long lt masked_fill max maximum mean min minimum mul nan_to_num ne neg new_full new_ones
    new_zeros norm numel ones ones_like or permute reciprocal relu reshape round rsqrt scalar_tensor sigmoid
    sign silu sin sinh size softplus sqrt square squeeze sub sum sym_not t tanh to transpose truediv type_as
    unsqueeze view view_as where xor zero zeros zeros_like _is_all_true _is_any_true
    """.split()
)
_HARMLESS_ON_FLOATS = frozenset(("pow", "mod", "floordiv", "remainder", "fmod"))


def is_harmless(node: Node) -> bool:
    """Whether a node may run although the program would not have run it."""
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    home = "torch" if node.op == "call_method" else getattr(node.target, "__module__", None) or ""
    if home.partition(".")[0] not in ("torch", "_operator") or home.startswith("torch._ops"):
        return False
    values = [tensor for part in (node, *node.all_input_nodes) for tensor in tensors(part)]
    if any(map(_symbols.is_unbacked, values)) or node.kwargs.get("rounding_mode"):
        return False
    if not tensors(node) and name in ("truediv", "itruediv"):
        return False
    if name == "getitem":
        return len(node.all_input_nodes) == 1
    if name in _HARMLESS_ON_FLOATS:
        return bool(tensors(node)) and fake(node).is_floating_point()
    # An operator that converts a Python number to the tensor's type raises if the number does not fit.
    takes_a_number = tensors(node) and any(
        not tensors(arg) and _symbols.is_unbacked(fake(arg)) for arg in node.all_input_nodes
    )
    if takes_a_number and name not in ("scalar_tensor", "add", "sub", "mul", "truediv"):
        return False
    return name in _HARMLESS or name.removesuffix("_") in _HARMLESS


def is_cheap(nodes: Iterable[Node]) -> bool:
    nodes = list(nodes)
    return len(nodes) <= LONGEST_ARM and all(map(is_harmless, nodes))


def replay(tx: Tracer, node: Node, env: dict[Node, Any]) -> Variable:
    """Make the same call in the current graph, on the values that `env` gives for its arguments."""
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), env.__getitem__)
    result = call(tx, node.target, *args, **kwargs)
    if isinstance(made := getattr(result, "proxy", None), torch.fx.Proxy):
        made.node.meta.update({k: node.meta[k] for k in ("stack_trace", "nn_module_stack") if k in node.meta})
    return result
