"""What one call of an operator writes, draws and can raise, read from its schema and tags."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from . import operators

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_CHECKS = ("_assert", "sym_constrain", "_linalg_check")
_STATISTICS = ("running_mean", "running_var")
_ONLY_READ_STATISTICS = ("_native_batch_norm_legit_no_training", "_batch_norm_no_update")
_SWITCHES = ("dropout", "dropout_p", "train", "training", "use_input_stats")

_TOTAL = frozenset(
    """
    _is_all_true _is_any_true _to_copy all amax amin any clone copy fill full full_like gelu leaky_relu
    linalg_vector_norm masked_fill max mean min new_full new_ones new_zeros ones ones_like scalar_tensor
    softplus sum zero zeros zeros_like
    """.split()
)
"""Beside the pointwise operators, those that fail on all values or on none."""
_TAKE_ANY_NUMBER = ("scalar_tensor", "add", "sub", "rsub", "mul", "div", "lt", "le", "gt", "ge", "eq", "ne")
"""The others convert a Python number to the tensor's type, and raise if it does not fit."""


class Operation(NamedTuple):
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def given(self) -> dict[str, Any]:
        """Every argument by its name."""
        defaults = {argument.name: argument.default_value for argument in self.operator._schema.arguments}
        return defaults | dict(zip(defaults, self.args, strict=False)) | self.kwargs

    @property
    def is_switched_off(self) -> bool:
        """As by `training=False` or `dropout_p=0`."""
        given = self.given
        return any(type(given.get(name)) in (bool, int, float) and not given[name] for name in _SWITCHES)


def written(operation: Operation) -> list[torch.Tensor]:
    declared, statistics = _written_names(operation.operator)
    names = declared + (() if statistics and operation.is_switched_off else statistics)
    given = operation.given if names else {}
    return [leaf for name in names for leaf in pytree.tree_leaves(given[name]) if torch.is_tensor(leaf)]


@functools.cache
def _written_names(operator: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those that the schema declares, and the running statistics, which most norms update undeclared."""
    arguments = operator._schema.arguments
    declared = tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write)
    updates = operator.namespace == "aten" and operator._opname not in _ONLY_READ_STATISTICS
    return declared, tuple(a.name for a in arguments if updates and a.name in _STATISTICS)


def draws(operation: Operation) -> bool:
    is_random = torch.Tag.nondeterministic_seeded in getattr(operation.operator, "tags", ())
    return is_random and not operation.is_switched_off


def only_counts(operation: Operation) -> bool:
    """Whether it is a norm of order 0, whose result requires grad and yet passes no gradient on."""
    is_norm = "norm" in operation.operator._opname or operation.operator._opname == "dist"
    return is_norm and any(
        type(order) in (int, float) and not order for order in map(operation.given.get, ("ord", "p"))
    )


def is_check(operator: Any) -> bool:
    """Whether it is run only so that it may raise."""
    return operator.namespace == "aten" and operator._opname.startswith(_CHECKS)


def is_ordered(operator: Any) -> bool:
    """Whether AOTAutograd threads a token through it, as from torch 2.13 through the checks of `linalg`."""
    effect_of = getattr(torch._higher_order_ops.effects, "_get_effect", None)
    return effect_of is not None and effect_of(operator) is not None


def is_pure(operator: Any) -> bool:
    """Whether it is known to do nothing but compute, write, draw and raise. Third parties' are not."""
    if operator.namespace not in ("aten", "prims"):
        return operators.is_pure(operator)
    return bool(operator._schema.returns) or operator._schema.is_mutable or is_check(operator)


def addresses_memory(operator: Any) -> bool:
    """Whether it reads a tensor's storage and not its elements, as `as_strided` does."""
    return any(argument.name == "storage_offset" for argument in operator._schema.arguments)


def cannot_fail(operation: Operation, dynamic_may_be_empty: bool) -> bool:
    """Whether a call that has passed on fake tensors passes on real ones, whatever they hold."""
    operator, leaves = operation.operator, pytree.tree_leaves(operation[1:])
    sizes = [size for leaf in leaves if torch.is_tensor(leaf) for size in leaf.shape]
    if operator.namespace != "aten" or any(map(_is_unbacked, sizes)) or addresses_memory(operator):
        return False
    name = operator._opname.removesuffix("_")
    is_view = operator.is_view or name == "_unsafe_view"
    numbers = [value for value in operation.given.values() if isinstance(value, _SYMBOLIC) and not is_view]
    if (numbers or any(map(_is_unbacked, leaves))) and name not in _TAKE_ANY_NUMBER:
        return False
    if is_view:
        is_dynamic = any(isinstance(size, torch.SymInt) for size in sizes)
        return not (is_dynamic and dynamic_may_be_empty)
    is_total = torch.Tag.pointwise in operator.tags or name in _TOTAL
    return is_total and _passes_on_zeros(operation, 0 if dynamic_may_be_empty else 1)


def _is_unbacked(value: Any) -> bool:
    return isinstance(value, _SYMBOLIC) and value.node.hint is None


def _passes_on_zeros(operation: Operation, dynamic_size: int) -> bool:
    """Finds what fake tensors miss: a dtype without a kernel, an overflow, an empty `max`, `n // 0`."""

    def shape(sizes: Any) -> list[int]:
        return [min(size, 1) if type(size) is int else dynamic_size for size in sizes]

    def real(name: str, value: Any) -> Any:
        if torch.is_tensor(value):
            return torch.zeros(shape(value.shape), dtype=value.dtype, device="cpu")
        if isinstance(value, _SYMBOLIC):
            return 0
        return shape(value) if name == "size" else "cpu" if name == "device" else value

    names = (argument.name for argument in operation.operator._schema.arguments)
    with torch.utils._python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        try:
            operation.operator(
                *map(real, names, operation.args), **{k: real(k, v) for k, v in operation.kwargs.items()}
            )
        except (RuntimeError, IndexError, TypeError, ValueError):
            return False
    return True
