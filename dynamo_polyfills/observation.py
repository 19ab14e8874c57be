"""Runs a function on private copies of its inputs and records everything that a caller could see."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import enum
import random
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree


@dataclasses.dataclass
class Observation:
    error: Exception | None
    values: dict[str, Any]
    """Each leaf of the result, the inputs and the module's state after the call, by its path."""
    layouts: dict[str, dict[str, Any]]
    """The metadata of the tensors among them."""
    gradients: dict[str, torch.Tensor]


def leaves(path: str, value: Any, seen: frozenset[int] = frozenset()) -> Iterator[tuple[str, Any]]:
    """Walk containers and plain objects. Each container also yields its kind and size."""
    parts: list[tuple[str, Any]]
    if isinstance(value, torch.nn.Module):
        parts = [(f".{name}", t) for name, t in (*value.named_parameters(), *value.named_buffers())]
        parts += [(f".{k}", v) for k, v in vars(value).items() if not k.startswith("_") and not callable(v)]
    elif isinstance(value, dict):
        parts = [(f"[{key!r}]", item) for key, item in value.items()]
    elif isinstance(value, (list, tuple)):
        parts = [(f"[{index}]", item) for index, item in enumerate(value)]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [(f".{field.name}", getattr(value, field.name)) for field in dataclasses.fields(value)]
    elif type(value).__eq__ is object.__eq__ and hasattr(value, "__dict__") and not _is_opaque(value):
        parts = [(f".{name}", item) for name, item in vars(value).items()]
    elif isinstance(value, torch.Tensor) or pytree.tree_structure(value).is_leaf():
        yield path, value
        return
    else:
        parts = [(f"[{index}]", item) for index, item in enumerate(pytree.tree_leaves(value))]
    yield path, f"{type(value).__name__} of {len(parts)}"
    if id(value) not in seen:
        for step, part in parts:
            yield from leaves(path + step, part, seen | {id(value)})


def _is_opaque(value: Any) -> bool:
    return callable(value) or isinstance(value, (enum.Enum, types.ModuleType))


def private_copy(value: Any) -> Any:
    """A deep copy that keeps views and aliases, and cuts results of autograd off from their history."""
    memo: dict[int, Any] = {}
    for path, leaf in leaves("input", value):
        if isinstance(leaf, torch.Tensor) and not leaf.is_leaf and id(leaf) not in memo:
            source = copy.deepcopy(leaf.detach(), memo).requires_grad_()
            source.stands_for = path
            memo[id(leaf)] = source.clone()  # Autograd lets nothing write to a leaf.
    return copy.deepcopy(value, memo)


@contextlib.contextmanager
def same_random_numbers() -> Iterator[None]:
    """Give the block the current random streams, and rewind them afterwards."""
    state = random.getstate()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(devices=devices):
        try:
            yield
        finally:
            random.setstate(state)


def observe(call: Callable[..., Any], owner: Any, args: Any, kwargs: dict[str, Any]) -> Observation:
    """Call once. `owner` is the module whose state the call may change, if there is one."""
    args, kwargs = private_copy((args, kwargs))
    error, result = None, None
    try:
        result = call(*args, **kwargs)
    except Exception as raised:
        error = raised
    values = dict([*leaves("args", args), *leaves("kwargs", kwargs), *leaves("self", owner)])
    values.update(leaves("result", result))
    tensors = {path: value for path, value in values.items() if isinstance(value, torch.Tensor)}
    layouts = {path: _layout(tensor, tensors) for path, tensor in tensors.items()}
    values.update({path: tensor.detach().clone() for path, tensor in tensors.items()})
    try:
        gradients = _gradients(tensors)
    except Exception as raised:
        error, gradients = error or raised, {}
    return Observation(error, values, layouts, gradients)


def _layout(tensor: torch.Tensor, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    layout = {"dtype": tensor.dtype, "device": tensor.device, "requires_grad": tensor.requires_grad}
    if tensor.layout is torch.strided and not tensor.is_nested:
        # The stride of a dimension with one element addresses nothing.
        sizes = zip(tensor.shape, tensor.stride(), strict=True)
        layout["shape"] = tuple(tensor.shape)
        layout["strides"] = tuple(stride if size > 1 and tensor.numel() else None for size, stride in sizes)
        layout["storage offset"] = tensor.storage_offset() if tensor.numel() else None
        layout["aliases"] = [
            path for path, other in tensors.items() if tensor.numel() and torch._C._is_alias_of(tensor, other)
        ]
    return layout


def _gradients(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Differentiate a fixed, uneven weighting of the results. No `.grad` of the caller's is written."""
    outputs = [t for path, t in tensors.items() if path.startswith("result") and t.requires_grad]
    if not outputs:
        return {}
    names = {id(tensor): path for path, tensor in reversed(tensors.items())}
    sources = _autograd_leaves(outputs)
    weights = [
        torch.arange(1, t.numel() + 1, device=t.device).cos().view(t.shape).to(t.dtype) for t in outputs
    ]
    found = torch.autograd.grad(outputs, sources, weights, allow_unused=True)
    # A tensor that the function only closes over is the same object in both runs.
    paths = [
        names.get(id(t)) or getattr(t, "stands_for", f"captured tensor {list(t.shape)} at {id(t):#x}")
        for t in sources
    ]
    return {path: gradient for path, gradient in zip(paths, found, strict=True) if gradient is not None}


def _autograd_leaves(outputs: list[torch.Tensor]) -> list[torch.Tensor]:
    found = {id(tensor): tensor for tensor in outputs if tensor.is_leaf}
    pending, visited = [tensor.grad_fn for tensor in outputs], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in visited:
            visited.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
            if type(node).__name__ == "AccumulateGrad":
                found[id(node.variable)] = node.variable
    return list(found.values())
