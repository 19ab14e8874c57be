"""Finds the Python state that a dispatch mode can use while it runs, from the names in its code."""

from __future__ import annotations

import collections
import functools
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import instructions
from dynamo_polyfills.hooks.frames import is_library

CONTAINERS = (list, dict, set, collections.deque)
CELL = "cell_contents"
_ANY = "*"
"""A name that is computed at run time."""
_READ_BY_NAME = {"getattr", "hasattr", "attrgetter", "methodcaller", "__getattribute__"}
_WRITE_BY_NAME = {"setattr", "delattr", "vars", "globals", "eval", "exec", "__dict__", "__setattr__"}


class Reach:
    """The state outside a region that the modes entered in it can get at."""

    def __init__(self) -> None:
        self.containers: dict[int, Any] = {}
        self.named: set[str] = set()
        """The globals, cells and attributes of other objects that a mode uses."""
        self.rebound: dict[str, list[Any]] = collections.defaultdict(list)
        """Those that it assigns to, with the values that they hold now."""
        self._seen: dict[int, Any] = {}
        self._holders: list[Any] = []
        self._used: set[str] = set()
        self._stored: set[str] = set()
        """Both may hold `_ANY`."""

    def covers(self, source: Any, value: Any) -> bool:
        """Whether a value that the trace loads may have changed by the time the program uses it."""
        return id(value) in self.containers or any(value is v for v in self.rebound.get(name_of(source), ()))

    def add(self, root: Any) -> None:
        self._visit(root)
        visited = -1
        while visited != len(self._seen):  # A holder's methods can name more attributes of earlier holders.
            visited = len(self._seen)
            for holder in list(self._holders):
                for name, value in _attributes(holder).items():
                    if name not in self._used and (_ANY not in self._used or name.startswith("__")):
                        continue
                    if not isinstance(holder, torch.utils._python_dispatch.TorchDispatchMode):
                        self._note(name, value, bool({name, _ANY} & self._stored))
                    self._visit(value)

    def _note(self, name: str, value: Any, is_stored: bool) -> None:
        self.named.add(name)
        if is_stored:
            self.rebound[name].append(value)

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, CONTAINERS):
            self.containers[id(value)] = value
        for part in list(self._parts(value)):
            self._visit(part)

    def _parts(self, value: Any) -> Iterator[Any]:
        if isinstance(value, (*CONTAINERS, tuple)):
            yield from value.values() if isinstance(value, dict) else value
        elif isinstance(value, (types.MethodType, types.BuiltinMethodType)):
            yield from (value.__self__, getattr(value, "__func__", None))
        elif isinstance(value, functools.partial):
            yield from (value.func, *value.args, *value.keywords.values())
        elif isinstance(value, (staticmethod, classmethod)):
            yield value.__func__
        elif isinstance(value, property):
            yield from (value.fget, value.fset, value.fdel)
        elif isinstance(value, types.ModuleType):
            if not is_library(value.__name__):
                self._holders.append(value)
        elif isinstance(value, types.FunctionType):
            yield vars(value).get("__wrapped__")
            if not is_library(value.__globals__.get("__name__")):
                yield from self._names_in(value)
        elif isinstance(value, type):
            if not is_library(value.__module__):
                self._holders.append(value)
                yield from value.__bases__
                yield from (method for name, method in vars(value).items() if _is_implicit(name, method))
        elif not isinstance(value, torch.Tensor):
            if isinstance(value, _TRANSPARENT) or not is_library(type(value).__module__):
                self._holders.append(value)
                yield type(value)

    def _names_in(self, function: types.FunctionType) -> Iterator[Any]:
        operands = collections.defaultdict(set)
        for instruction in instructions.of(function.__code__):
            if isinstance(instruction.argval, str):
                operands[instruction.opname].add(instruction.argval)
        stored = operands["STORE_ATTR"] | operands["DELETE_ATTR"]
        used = stored | operands["LOAD_ATTR"] | operands["LOAD_METHOD"]
        mentioned = used | operands["LOAD_GLOBAL"]
        self._stored |= stored | ({_ANY} if mentioned & _WRITE_BY_NAME else set())
        self._used |= used | ({_ANY} if mentioned & (_READ_BY_NAME | _WRITE_BY_NAME) else set())
        self._used |= operands["IMPORT_FROM"]
        yield from map(sys.modules.get, operands["IMPORT_NAME"])
        if mentioned & {"globals", "eval", "exec"}:
            operands["STORE_GLOBAL"] |= {name for name in function.__globals__ if not name.startswith("__")}
        for name in (operands["LOAD_GLOBAL"] | operands["STORE_GLOBAL"]) & function.__globals__.keys():
            self._note(name, function.__globals__[name], name in operands["STORE_GLOBAL"])
            yield function.__globals__[name]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            value = _content(cell)
            if name in operands["STORE_DEREF"]:
                self._note(name, value, True)
                self._note(CELL, value, True)
            yield value
        yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())


_TRANSPARENT = (types.SimpleNamespace, torch.nn.Module)


def _is_implicit(name: str, method: Any) -> bool:
    """Whether Python or torch may call it on an existing object although no code names it."""
    is_method = inspect.isfunction(getattr(method, "__func__", method))
    return is_method and name.startswith("__") and name not in ("__init__", "__new__", "__init_subclass__")


def _attributes(holder: Any) -> dict[str, Any]:
    slots = inspect.getmembers(type(holder), inspect.ismemberdescriptor)
    filled = {name: getattr(holder, name, None) for name, _ in slots if not name.startswith("__")}
    return filled | dict(getattr(holder, "__dict__", {}))


def name_of(source: Any) -> str:
    """The last name in one of Dynamo's sources."""
    names = (getattr(source, field, None) for field in ("member", "global_name", "local_name", "index"))
    return next((name for name in names if isinstance(name, str)), "")


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
