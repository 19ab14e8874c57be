"""Looks into a `functools.lru_cache` without counting as a use of it."""

from __future__ import annotations

import functools
import gc
import random
import weakref
from collections.abc import Callable
from typing import Any

import torch

MISSING: Any = object()

_filled: weakref.WeakKeyDictionary[Any, set[Any]] = weakref.WeakKeyDictionary()
"""The keys that were filled ahead of the call that they are for, which must not count again."""


class Cache:
    """CPython offers no look-up that does not fill the cache, but the garbage collector sees its table."""

    def __init__(self, wrapper: Any) -> None:
        parts = gc.get_referents(wrapper)[::-1]
        self.wrapper, self.filled = wrapper, _filled.setdefault(wrapper, set())
        self.table = next(part for part in parts if type(part) is dict and part is not vars(wrapper))
        self.mark = next(part for part in parts if type(part) is object)
        self.size, self.typed = (wrapper.cache_parameters()[name] for name in ("maxsize", "typed"))

    def key(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if not kwargs and not self.typed and len(args) == 1 and type(args[0]) in (int, str):
            return args[0]
        named = [self.mark, *(part for pair in kwargs.items() for part in pair)] if kwargs else []
        return (*args, *named, *(map(type, (*args, *kwargs.values())) if self.typed else ()))

    def use(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """Make eager mode's call of the wrapper, through `function`."""
        if self.filled and (key := self.key([*args], kwargs)) in self.filled:
            self.filled.discard(key)
        else:
            function(*args, **kwargs)

    def peek(self, key: Any) -> Any:
        if self.size is None or key not in self.table:
            return self.table.get(key, MISSING)
        # A bounded cache keeps opaque links. It reports its type, then each link's key, result and type.
        parts = gc.get_referents(self.wrapper)
        return parts[3 * parts[1::3].index(key) + 2]


def check_layout() -> None:
    """Raise if this Python keeps its caches differently."""
    for size in (None, 4):
        cache = Cache(functools.lru_cache(size)(lambda *args, **kwargs: len(args)))
        cache.wrapper(1), cache.wrapper(1, 2, third=3)
        found = [cache.peek(cache.key(*call)) for call in (([1], {}), ([1, 2], {"third": 3}), ([2], {}))]
        if found != [1, 2, MISSING]:
            raise RuntimeError("functools.lru_cache has an unknown layout")


class Uses:
    """Calls of cached functions that only fill their caches and count in them."""

    def __init__(self) -> None:
        self.calls: list[tuple[Cache, functools.partial[Any]]] = []

    def add(self, cache: Cache, args: list[Any], kwargs: dict[str, Any]) -> None:
        self.calls.append((cache, functools.partial(cache.wrapper, *args, **kwargs)))

    def make(self, run: Any) -> None:
        for cache, call in self.calls:
            if cache.filled:
                cache.use(cache.wrapper, *call.args, **call.keywords)
            else:
                call()


class Entry:
    """The source of one cached result."""

    def __init__(self, cache: Cache, args: list[Any], kwargs: dict[str, Any]) -> None:
        self.cache, self.key = cache, cache.key(args, kwargs)
        self.call = functools.partial(cache.wrapper, *args, **kwargs)
        self.generators: Any = None

    def value(self) -> Any:
        if (found := self.cache.peek(self.key)) is MISSING:
            found = self.call()
            self.cache.filled.add(self.key)
        return found

    def fill(self) -> None:
        """Get `value` while compiling. Dynamo then rewinds the random generators, which `use` undoes."""
        before = _generators()
        self.value()
        if (after := _generators()) != before:
            self.generators = after

    def use(self) -> None:
        """Count one call, as eager mode does."""
        if self.generators is not None:
            (python, *tensors), self.generators = self.generators, None
            random.setstate(python)
            for generator, state in zip(_torch_generators(), tensors, strict=False):
                generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
        self.cache.use(self.cache.wrapper, *self.call.args, **self.call.keywords)


def _torch_generators() -> list[torch.Generator]:
    return [torch.default_generator, *(torch.cuda.default_generators if torch.cuda.is_initialized() else ())]


def _generators() -> list[Any]:
    return [random.getstate(), *(generator.get_state().tolist() for generator in _torch_generators())]
