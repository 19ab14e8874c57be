"""Random operators as pure functions of a generator's state. Imported at first use.

With the state as an operand, no compiler pass can reorder, merge or drop a draw, and every backend uses
eager's kernels and so gets eager's numbers.
"""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dynamo_polyfills.hooks.operators import define
from dynamo_polyfills.hooks.schemas import Operation, draws

_KNOWN_NAMESPACES = ("aten", "prim", "prims", "profiler", "inductor", "dynamo_polyfills", "_c10d_functional")


def _by_name(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    names = [argument.name for argument in operator._schema.arguments]
    return dict(zip(names, args, strict=False)) | kwargs


def returns_tensors(operator: Any) -> bool:
    return all(isinstance(result.type, torch.TensorType) for result in operator._schema.returns)


def may_draw(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if not isinstance(operator, torch._ops.OpOverload):
        return False
    if operator.namespace not in _KNOWN_NAMESPACES:  # Third parties seldom tag their random operators.
        return bool(operator._schema.returns) and returns_tensors(operator)
    return draws(Operation(operator, args, kwargs))


def device_of(operator: Any, args: Any, kwargs: dict[str, Any]) -> torch.device:
    tensors = (leaf for leaf in torch.utils._pytree.tree_leaves((args, kwargs)) if torch.is_tensor(leaf))
    return indexed(kwargs.get("device") or next((tensor.device for tensor in tensors), "cpu"))


def indexed(device: Any) -> torch.device:
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.index is None and device.type != "meta":
        current = getattr(torch.get_device_module(device.type), "current_device", int)
        return torch.device(device.type, current())
    return device


def default_state(device: str) -> torch.Tensor:
    if device == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(torch.device(device)).get_rng_state(device)


def set_default_state(device: str, state: torch.Tensor) -> None:
    if device == "cpu":
        torch.set_rng_state(_at_the_start(state))
    else:
        torch.get_device_module(torch.device(device)).set_rng_state(_at_the_start(state), device)


def revive(device: str, state: torch.Tensor) -> torch.Generator:
    return torch.Generator(device).set_state(_at_the_start(state))


def _at_the_start(state: torch.Tensor) -> torch.Tensor:
    """A state with a storage offset, as a loop's backward pass hands over, crashes the process."""
    return state.clone() if state.storage_offset() else state


def _encode(value: Any, tensors: list[torch.Tensor], numbers: list[Any]) -> Any:
    if isinstance(value, (list, tuple)):
        return [_encode(item, tensors, numbers) for item in value]
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return {"tensor": len(tensors) - 1}
    if isinstance(value, torch.SymInt):
        numbers.append(value)
        return {"number": len(numbers) - 1}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return {"torch": str(value).removeprefix("torch.")}
    return float(value) if isinstance(value, torch.SymFloat) else value


def _decode(value: Any, tensors: list[torch.Tensor], numbers: list[Any]) -> Any:
    if isinstance(value, list):
        return [_decode(item, tensors, numbers) for item in value]
    if not isinstance(value, dict):
        return value
    ((kind, key),) = value.items()
    if kind in ("tensor", "number"):
        return (tensors if kind == "tensor" else numbers)[key]
    return torch.device(key) if kind == "device" else getattr(torch, key)


def _written(operator: Any) -> list[str]:
    return [a.name for a in operator._schema.arguments if a.alias_info is not None and a.alias_info.is_write]


class _Recipe:
    """An encoded call. Reading an operator's schema takes longer than a small draw, so it is done once."""

    def __init__(self, text: str) -> None:
        name, encoded = json.loads(text)
        self.operator: Any = functools.reduce(getattr, name.split("."), torch.ops)
        self.encoded, schema = encoded, self.operator._schema
        self.positional = [(a.name, a.default_value) for a in schema.arguments if not a.kwarg_only]
        self.keywords = [a.name for a in schema.arguments if a.kwarg_only and a.name in encoded]
        self.written = _written(self.operator)
        self.is_new = [about.alias_info is None for about in schema.returns]

    def call(self, tensors: list[torch.Tensor], numbers: list[Any], run: Callable[..., Any]) -> list[Any]:
        """The operator's new results, and then copies of the arguments that it writes to."""
        given = {key: _decode(value, tensors, numbers) for key, value in self.encoded.items()}
        for key in self.written:
            # Which number goes where depends on the strides.
            old = given[key]
            given[key] = old.new_empty_strided(old.shape, old.stride()).copy_(old)
        args = [given.get(name, default) for name, default in self.positional]
        result = run(self.operator, args, {name: given[name] for name in self.keywords})
        new = itertools.compress(result if isinstance(result, tuple) else (result,), self.is_new)
        return [*new, *(given[key] for key in self.written)]


_recipe = functools.lru_cache(maxsize=4096)(_Recipe)


@functools.cache
def _with_generator(operator: Any) -> Any:
    """The overload that differs by a `generator` keyword at most, if there is one."""

    def others(overload: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in overload._schema.arguments if a.name != "generator"]

    for overload in (getattr(operator.overloadpacket, name) for name in operator.overloadpacket.overloads()):
        keywords = [a.name for a in overload._schema.arguments if a.kwarg_only]
        if "generator" in keywords and others(overload) == others(operator):
            return overload
    return None


def _draw(state: torch.Tensor, device: str, recipe: str, tensors: Any, numbers: Any) -> list[torch.Tensor]:
    def run(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        nonlocal state
        if overload := _with_generator(operator):
            generator = revive(device, state)
            result = overload(*args, **{**kwargs, "generator": generator})
            state = generator.get_state()
            return result
        kept = default_state(device)
        set_default_state(device, state)
        try:
            result = operator(*args, **kwargs)
            state = default_state(device)
        finally:
            set_default_state(device, kept)
        return result

    return [*_recipe(recipe).call(tensors, numbers, run), state]


def _fake_draw(state: Any, device: str, recipe: str, tensors: Any, numbers: Any) -> list[torch.Tensor]:
    return [
        *_recipe(recipe).call(tensors, numbers, lambda op, args, kwargs: op(*args, **kwargs)),
        state.clone(),
    ]


draw = define(
    "draw(Tensor state, str device, str recipe, Tensor[] tensors, SymInt[] numbers) -> Tensor[]",
    _draw,
    _fake_draw,
    pure=True,
)
seeded = define(
    "seeded(str device, SymInt seed, int size) -> Tensor",
    lambda device, seed, size: torch.Generator(device).manual_seed(seed).get_state(),
    lambda device, seed, size: torch.empty(size, dtype=torch.uint8, device="cpu"),
    pure=True,
)


class _Rerouted(TorchDispatchMode):
    """Sits below autograd, so the random operators keep their own derivatives."""

    def __init__(self, device: str, state: torch.Tensor) -> None:
        super().__init__()
        self.device, self.state = device, state

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_composite(operator):  # These reach a mode whole in inference mode.
            with self:
                if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if not may_draw(operator, args, kwargs):
            return operator(*args, **kwargs)
        given = _by_name(operator, args, kwargs)
        tensors: list[torch.Tensor] = []
        numbers: list[Any] = []
        recipe = json.dumps([str(operator), {key: _encode(v, tensors, numbers) for key, v in given.items()}])
        *drawn, self.state = draw(self.state, self.device, recipe, tensors, numbers)
        for key in reversed(_written(operator)):
            given[key].copy_(drawn.pop())
        results = tuple(_results(operator, given, iter(drawn)))
        return results if len(results) > 1 else next(iter(results), None)


def _is_composite(operator: Any) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return operator.namespace == "aten" and operator.has_kernel_for_dispatch_key(key)


def _results(operator: Any, given: dict[str, Any], new: Iterator[torch.Tensor]) -> Iterator[torch.Tensor]:
    written = iter(_written(operator))
    for about in operator._schema.returns:
        yield next(new) if about.alias_info is None else given[next(written)]


def threaded(target: Any, device: str) -> Callable[..., Any]:
    """A node's target as a function that takes a state first, and returns its result and the new state."""

    def with_state(state: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[Any, torch.Tensor]:
        function, args = (getattr(args[0], target), args[1:]) if isinstance(target, str) else (target, args)
        with _Rerouted(device, state) as mode:
            result = function(*args, **kwargs)
        return result, mode.state

    with_state.__name__ = with_state.__qualname__ = f"{getattr(target, '__name__', target)}_with_state"
    return with_state
