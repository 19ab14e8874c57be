"""Compiled against eager: the one oracle for probes, tests and users."""

from __future__ import annotations

import dataclasses
import enum
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .observation import Observation, observe, private_copy, same_random_numbers

_SINGLETONS = (type, enum.Enum, torch.dtype, torch.layout, torch.memory_format)


@dataclasses.dataclass(frozen=True)
class Difference:
    call: int
    """Counts from 1."""
    where: str
    """Such as `result[0]` or `args[1]`."""
    what: str
    """`value`, `gradient`, `strides`, `aliases`, `exception` and so on."""
    detail: str

    def __str__(self) -> str:
        return f"call {self.call}, {self.where}, {self.what}: {self.detail}"


@dataclasses.dataclass(frozen=True)
class Report:
    """True when the compiled function behaved as the eager one did."""

    differences: tuple[Difference, ...]
    compile_error: Exception | None = None
    """Why the function did not compile, if it did not. This is also the last difference."""

    @property
    def ok(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(map(str, self.differences)) or "compiled and eager agree"

    def raise_if_different(self) -> None:
        if self.differences:
            raise AssertionError(f"compiled and eager differ:\n{self}") from self.compile_error


def cross_check(
    fn: Callable[..., Any],
    /,
    *args: Any,
    kwargs: dict[str, Any] | None = None,
    then: Sequence[tuple[Any, ...]] = (),
    rtol: float | None = None,
    atol: float | None = None,
    **options: Any,
) -> Report:
    """Compile `fn`, call it beside the eager `fn`, and report every difference.

    `then` holds the positional arguments of further calls of the same compiled function. `options` go to
    `torch.compile`, with `fullgraph=True` and `backend="aot_eager"` as defaults. Both runs get their own
    copies of the arguments, and of `fn` if it is a module or a method of one.
    """
    if not callable(fn):
        raise TypeError(f"cross_check needs a function or a module, not {type(fn).__name__}")
    if (rtol is None) != (atol is None):
        raise ValueError("give both rtol and atol, or neither")
    options = {"fullgraph": True, "backend": "aot_eager", **options}
    calls = [args, *then]
    wanted = _run(fn, lambda own: own, calls, kwargs or {})
    found = _run(fn, lambda own: torch.compile(with_own_cache(own), **options), calls, kwargs or {})

    differences: list[Difference] = []
    for number, (got, want) in enumerate(zip(found, wanted, strict=True), 1):
        if got.error and _is_compile_error(got.error):
            differences.append(Difference(number, "fn", "does not compile", _describe(got.error)))
            return Report(tuple(differences), got.error)
        differences += [Difference(number, *found) for found in _compare(got, want, rtol, atol)]
    return Report(tuple(differences))


def _run(
    fn: Any, prepare: Callable[[Any], Any], calls: list[Any], kwargs: dict[str, Any]
) -> list[Observation]:
    stateful = isinstance(getattr(fn, "__self__", fn), torch.nn.Module)
    fn = private_copy(fn) if stateful else fn
    call, owner = prepare(fn), getattr(fn, "__self__", fn) if stateful else None
    with same_random_numbers():
        return [observe(call, owner, args, kwargs) for args in calls]


def with_own_cache(fn: Any) -> Any:
    """Dynamo caches on the code object. A fresh one leaves the caller's cache and recompile budget alone."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    model = fn if type(fn) is types.FunctionType else call
    fresh = types.FunctionType(
        model.__code__.replace(), model.__globals__, model.__name__, model.__defaults__, model.__closure__
    )
    fresh.__kwdefaults__ = model.__kwdefaults__
    return fresh


def _is_compile_error(error: Exception) -> bool:
    return type(error).__module__.startswith(("torch._dynamo", "torch._inductor", "torch.fx"))


def _describe(error: Exception | None) -> str:
    return "no exception" if error is None else f"{type(error).__name__}: {error}"


def _compare(
    got: Observation, want: Observation, rtol: float | None, atol: float | None
) -> Iterator[tuple[str, str, str]]:
    if _describe(got.error) != _describe(want.error):
        yield "fn", "exception", f"compiled gave {_describe(got.error)}, eager gave {_describe(want.error)}"
        return
    for what, mine, theirs in (
        ("value", got.values, want.values),
        ("gradient", got.gradients, want.gradients),
    ):
        for path in {**theirs, **mine}:
            if path not in mine or path not in theirs:
                yield path, what, f"only {'eager' if path in theirs else 'compiled'} has one"
            elif detail := mismatch(mine[path], theirs[path], rtol, atol):
                yield path, what, detail
    for path, layout in want.layouts.items():
        for what, expected in layout.items():
            if (actual := got.layouts.get(path, layout).get(what)) != expected:
                yield path, what, f"compiled has {actual}, eager has {expected}"


def mismatch(got: Any, want: Any, rtol: float | None = None, atol: float | None = None) -> str:
    """How two leaves differ, or an empty string."""
    tensors = isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor)
    if not tensors and type(got) is not type(want):
        return f"compiled has {type(got).__name__} {got!r}, eager has {type(want).__name__} {want!r}"
    if tensors or type(want) in (float, complex) or type(want).__module__ == "numpy":
        if not tensors and rtol is None:
            rtol, atol = 1.3e-6, 1e-5  # A Python float is usually a float32 read with .item().
        try:
            torch.testing.assert_close(
                got, want, rtol=rtol, atol=atol, equal_nan=True, check_dtype=False, check_device=False
            )
        except AssertionError as error:
            return " ".join(str(error).split())
        return ""
    # Each run made its own copy of an object that compares by identity, unless the object is a singleton.
    comparable = type(want).__eq__ is not object.__eq__ or isinstance(want, _SINGLETONS)
    return f"compiled has {got!r}, eager has {want!r}" if comparable and got != want else ""
