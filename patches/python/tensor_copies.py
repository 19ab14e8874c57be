"""`copy.deepcopy` and `copy.copy` stop a trace when they reach a tensor."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, guards, tensors, variables
from dynamo_polyfills.hooks.objects import stores
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from . import _copier
from ._tracing import is_a, kind_of, run


def _copy(call: calls.Call) -> Variable | None:
    given = dict(zip(("x", "memo"), call.args, strict=False), **call.kwargs)
    if "x" not in given or not is_a(given["x"], "TensorVariable"):
        return None
    tx, tensor, memo = call.tx, given["x"], given.get("memo")
    has_memo = memo is not None and kind_of(memo) is not type(None)
    if has_memo and (substitute := _copier.given_copy(tx, tensor, memo)) is not None:
        return substitute
    _require_plain(tx, tensor)
    if call.function is copy.copy:
        return run(tx, _alias, [tensor])
    made = _copier.made_under(memo) if has_memo else {}
    # An in-place operator gives a new variable for the same tensor.
    key = id(variables.example(tensor))
    if key not in made:
        _require_own_memory(tx, tensor, made.setdefault("tensors", []))
        made[key] = _deep_copy(tx, tensor)
    return made[key]


def _require_plain(tx: Tracer, tensor: Variable) -> None:
    fake = variables.example(tensor)
    if fake.requires_grad:
        variables.decline(
            "a copy of a tensor that requires grad is a new leaf, which a graph cannot make. "
            "Copy `tensor.detach()`, or use `tensor.clone()`."
        )
    unusual = fake.layout is not torch.strided or fake.is_nested or fake.is_conj() or fake.is_neg()
    extras = bool(stores(tx, tensor))
    if (argument := tensor.as_proxy().node.meta.get("grapharg")) is not None:
        real = argument.example
        extras |= real.grad is not None or any(not name.startswith("_dynamo") for name in vars(real))
    if kind_of(tensor) is not torch.Tensor or unusual or extras:
        variables.decline("only plain, dense tensors without attributes are copied. Use `tensor.clone()`.")


def _require_own_memory(tx: Tracer, tensor: Variable, earlier: list[Variable]) -> None:
    """One `deepcopy` keeps shared memory shared, and clones would not."""
    fake = variables.example(tensor)
    shared = any(torch._C._is_alias_of(fake, variables.example(other)) for other in earlier)
    if shared or torch._debug_has_internal_overlap(fake) == 1:
        variables.decline("the copied tensors share memory. Use `tensor.clone()` for each of them.")
    earlier.append(tensor)
    sources = [other.source for other in earlier if other.source is not None]
    if tensor.source is not None and len(sources) == 2:
        # Guards are built after the trace, when the list is complete.
        guards.custom(tensor.source, lambda builder, _: _guard_own_memory(builder, earlier))


def _guard_own_memory(builder: Any, copied: list[Variable]) -> None:
    names = [guards.name_of(tensor.source) for tensor in copied if tensor.source is not None]
    guards.add_last_check(builder, _have_own_memory, names, f"{', '.join(names)} share no memory")


def _have_own_memory(*copied: torch.Tensor) -> bool:
    return len({torch._C._storage_id(tensor) for tensor in copied}) == len(copied)


def _deep_copy(tx: Tracer, tensor: Variable) -> Variable:
    """A deep copy of a view copies all the memory behind it, which some tensor of the graph has to span."""
    fake = variables.example(tensor)
    for node in tensors.graph_inputs(tx):
        if tensors.share_storage(fake, node.meta["example_value"]):
            if not guards.answer(tx, _is_whole, node.meta["grapharg"].source):
                variables.decline("this input is a part of a larger tensor. Use `tensor.clone()`.")
    if _is_whole(fake):
        return run(tx, _clone, [tensor])
    for node in tx.output.graph.nodes:
        base = node.meta.get("example_value")
        if tensors.share_storage(fake, base) and base.dtype == fake.dtype and _is_whole(base):
            whole = tensors.variable(tx, tensors.append(tx, torch.detach, node))
            offset = fake.storage_offset()  # Later releases trace this call only if the offset is dynamic.
            layout = tuple(base.dim_order()), offset if type(offset) is int else None
            return run(tx, _clone_view, [tensor, whole, *map(variables.constant, layout)])
    variables.decline("the memory behind this view is not within reach. Use `tensor.clone()`.")


def _is_whole(tensor: torch.Tensor) -> bool:
    fills = tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()
    is_plain = not (tensor.is_conj() or tensor.is_neg())
    return bool(
        is_plain and fills and (tensor.is_contiguous() or tensor.permute(tensor.dim_order()).is_contiguous())
    )


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach()


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone()


def _clone_view(tensor: torch.Tensor, whole: torch.Tensor, order: Any, offset: int | None) -> torch.Tensor:
    memory = whole.permute(order).reshape(-1).clone()
    return memory.as_strided(
        tensor.shape, tensor.stride(), tensor.storage_offset() if offset is None else offset
    )


def apply() -> Iterator[Undo]:
    yield calls.intercept(copy.deepcopy, _copy)
    yield calls.intercept(copy.copy, _copy)


def probe() -> None:
    assert_compiles(lambda x: (copy.deepcopy(x).add_(1), copy.copy(x) * 2), (torch.ones(2),))


PATCH = Patch(
    id="python.tensor_copies",
    summary="`copy.deepcopy` and `copy.copy` of tensors, also inside containers",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
