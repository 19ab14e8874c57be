"""The Python state that a model can get at, so that a second trace can start where the first one did."""

from __future__ import annotations

import collections
import contextlib
import gc
import logging
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from dynamo_polyfills.hooks import frames

_ABSENT = object()
_LEAVES = (str, bytes, int, float, type(None), types.CodeType, types.FrameType, torch.Tensor, logging.Logger)
_METHODS = (types.FunctionType, classmethod, staticmethod, property)
_SETS_UP = ("__init__", "__init_subclass__")
_MOST = 200_000
"""The search goes breadth first, and stops before it has copied a data set that the model refers to."""
_BY_NAME = {"getattr", "vars", "__dict__", "__getattribute__", "attrgetter", "methodcaller", "eval", "exec"}


class Snapshot:
    """Of containers, instances, classes, cells, NumPy arrays, and the globals that the model's code names."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._contents: dict[int, tuple[Any, Any]] = {}
        self._names: dict[tuple[int, str], tuple[Any, Any]] = {}
        self._seen: dict[int, Any] = {}
        self._used = {"forward", *vars(torch.nn.Module())}
        self._methods: dict[str, list[Any]] = collections.defaultdict(list)
        """Those whose name no code has used so far. Most of a library's methods are never reached."""
        self._attributes: dict[str, list[Any]] = collections.defaultdict(list)
        """Likewise. What the model only holds, such as a trainer, may be at work in another thread."""
        self._room = 10 * _MOST
        """How many more elements may be copied."""
        pending = collections.deque[Any]([model])
        while pending and len(self._seen) < _MOST:
            if id(item := pending.popleft()) not in self._seen:
                self._seen[id(item)] = item
                # An export that needs no second trace must not fail here. `holds` tells what is missing.
                with contextlib.suppress(Exception):
                    pending.extend(part for part in self._visit(item) if not issubclass(type(part), _LEAVES))

    def _visit(self, item: Any) -> list[Any]:
        """Copy what can change in one object, and return the objects that it leads to."""
        kind = type(item)
        if kind is types.FunctionType:
            held = [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__, vars(item)]
            if frames.is_library(item.__globals__.get("__name__")):
                return held[:-3] + [vars(item).get("__wrapped__")]  # A decorator leads to the user's code.
            names = set(_names_in(item.__code__))
            imported = [sys.modules[name] for name in names if name in sys.modules]
            self._used |= names
            held += [method for name in names for method in self._methods.pop(name, ())]
            reached = [*self._attributes] if names & _BY_NAME else names
            held += [value for name in reached for value in self._attributes.pop(name, ())]
            return held + self._named([item.__globals__, *imported], names)
        if issubclass(kind, types.ModuleType) or (
            issubclass(kind, type) and frames.is_library(item.__module__)
        ):
            return []
        if (size := _size(item)) > min(self._room, _MOST):
            return []
        if (content := _content(item)) is not None:
            self._contents[id(item)], self._room = (item, content), self._room - size
        if issubclass(kind, type):
            return [*item.__bases__, *self._members(item)]
        with contextlib.suppress(AttributeError):
            own = object.__getattribute__(item, "__dict__")
            return [
                *self._within(own, kind),
                kind,
                *(part for part in gc.get_referents(item) if part is not own),
            ]
        return gc.get_referents(item)

    def _within(self, own: dict[str, Any], kind: type) -> Iterator[Any]:
        """An instance's attributes. All count if its class inherits code that the search does not read."""
        bases = [base for base in kind.__mro__ if base not in (object, torch.nn.Module)]
        is_read = bases and not any(frames.is_library(base.__module__) for base in bases)
        if self._used & _BY_NAME or not is_read or type(own) is not dict:
            yield own
            return
        self._contents[id(own)] = own, (content := dict(own))
        for name, value in content.items():
            if name in self._used:
                yield value
            else:
                self._attributes[name].append(value)

    def _members(self, kind: type) -> Iterator[Any]:
        for name, member in list(vars(kind).items()):
            is_implicit = name.startswith("__") and not (
                name in _SETS_UP and issubclass(kind, torch.nn.Module)
            )
            if is_implicit or (name in self._used and name not in _SETS_UP) or type(member) not in _METHODS:
                yield member
            elif name not in _SETS_UP:
                self._methods[name].append(member)

    def _named(self, scopes: list[Any], names: set[str]) -> list[Any]:
        """The globals with these names, also those in the modules among them."""
        found, done = [], set()
        for scope in scopes:
            if issubclass(type(scope), types.ModuleType):  # A plain read would run a lazy import.
                scope = types.ModuleType.__getattribute__(scope, "__dict__")
            if type(scope) is not dict:
                continue
            if id(scope) not in done and not frames.is_library(scope.get("__name__")):
                done.add(id(scope))
                self._names.update({(id(scope), name): (scope, scope.get(name, _ABSENT)) for name in names})
                values = [scope[name] for name in names if name in scope]
                scopes += [value for value in values if issubclass(type(value), types.ModuleType)]
                found += values
        return found

    def holds(self, item: Any) -> bool:
        """Whether all of an object's state is in the snapshot."""
        if id(item) in self._contents:
            return True
        is_plain = type(item).__basicsize__ <= _Plain.__basicsize__ and hasattr(item, "__dict__")
        return is_plain and id(vars(item)) in self._contents and not any(_slots(type(item)))

    def holds_global(self, scope: dict[str, Any], name: str) -> bool:
        return (id(scope), name) in self._names

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Only what has changed is touched, since other threads may be using the rest."""
        with contextlib.ExitStack() as undos:
            for (_, name), (scope, value) in self._names.items():
                if (now := scope.get(name, _ABSENT)) is not value:
                    undos.callback(_put, scope, name, now)
                    _put(scope, name, value)
            for item, content in self._contents.values():
                if not _is_same(now := _content(item), content):
                    undos.callback(_change, item, content, now)
                    _change(item, now, content)
            yield


class _Plain:
    pass


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
        elif type(constant) is str and constant.isidentifier():  # For `getattr`.
            yield constant


def _slots(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
    ]


def _is_array(item: Any) -> bool:
    return type(item) is getattr(sys.modules.get("numpy"), "ndarray", None)


def _size(item: Any) -> int:
    is_container = issubclass(type(item), (dict, list, collections.deque, set, tuple))
    return int(item.size if _is_array(item) else _base(item).__len__(item) if is_container else 0)


def _content(item: Any) -> Any:
    """A copy, or None for what is not copied."""
    kind = type(item)
    if issubclass(kind, dict):
        return dict(_base(item).items(item))
    if issubclass(kind, (list, collections.deque, set)):
        return list(_base(item).__iter__(item))
    if issubclass(kind, type):
        return dict(vars(item))
    if kind is types.CellType:
        return dict(zip(["cell_contents"], gc.get_referents(item), strict=False))
    return item.copy() if _is_array(item) and item.flags.writeable else None


def _base(item: Any) -> Any:
    """The built-in class, whose methods run no code of the user's."""
    kinds = (collections.OrderedDict, dict, list, collections.deque, set, tuple)
    return next(kind for kind in kinds if issubclass(type(item), kind))


def _is_same(first: Any, second: Any) -> bool:
    if _is_array(first):
        return bool(first.tobytes() == second.tobytes())
    if type(first) is dict:
        first, second = [*first, *first.values()], [*second, *second.values()]
    return list(map(id, first)) == list(map(id, second))


def _put(table: Any, key: Any, value: Any) -> None:
    is_dict = issubclass(type(table), dict)
    store: Callable[..., Any] = _base(table).__setitem__ if is_dict else setattr
    remove: Callable[..., Any] = _base(table).__delitem__ if is_dict else delattr
    with contextlib.suppress(KeyError):
        remove(table, key) if value is _ABSENT else store(table, key, value)


def _change(item: Any, old: Any, new: Any) -> None:
    """Turn one content into another, and keep what another thread has added meanwhile."""
    if _is_array(item):
        item[...] = new
    elif isinstance(new, Mapping):
        kept = [key for key in old if key in new]
        if issubclass(type(item), dict) and kept != [*new][: len(kept)]:  # The order differs.
            _change(item, old, old := {})
        for key in {**new, **old}:
            if old.get(key, _ABSENT) is not new.get(key, _ABSENT):
                _put(item, key, new.get(key, _ABSENT))
    elif issubclass(type(item), set):
        set.difference_update(item, old)
        set.update(item, new)
    else:
        added = _content(item)[len(old) :]
        _base(item).clear(item)
        _base(item).extend(item, [*new, *added])
