"""Finds the Python state that a dispatch mode can use while it runs, from the names in its code."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import instructions
from dynamo_polyfills.hooks.frames import is_library

CONTAINERS = (list, dict, set, collections.deque)
CELL = "cell_contents"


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

    def covers(self, source: Any, value: Any) -> bool:
        """Whether a value that the trace loads may have changed by the time the program uses it."""
        return id(value) in self.containers or any(value is v for v in self.rebound.get(name_of(source), ()))

    def add(self, root: Any) -> None:
        self._visit(root)
        visited = -1
        while visited != len(self._seen):  # A holder's methods can name more attributes of earlier holders.
            visited = len(self._seen)
            for holder in list(self._holders):
                for name in self._used & vars(holder).keys():
                    if not isinstance(holder, torch.utils._python_dispatch.TorchDispatchMode):
                        self._note(name, vars(holder)[name], name in self._stored)
                    self._visit(vars(holder)[name])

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
        elif isinstance(value, types.FunctionType):
            yield vars(value).get("__wrapped__")
            if not is_library(value.__globals__.get("__name__")):
                yield from self._names_in(value)
        elif isinstance(value, type):
            if not is_library(value.__module__):
                self._holders.append(value)
                yield from (*value.__bases__, *map(vars(value).get, _ENTRY_POINTS))
        elif hasattr(value, "__dict__") and not isinstance(value, (torch.Tensor, types.ModuleType)):
            if isinstance(value, _TRANSPARENT) or not is_library(type(value).__module__):
                self._holders.append(value)
                yield type(value)

    def _names_in(self, function: types.FunctionType) -> Iterator[Any]:
        operands = collections.defaultdict(set)
        for instruction in instructions.of(function.__code__):
            if isinstance(instruction.argval, str):
                operands[instruction.opname].add(instruction.argval)
        self._stored |= operands["STORE_ATTR"]
        self._used |= operands["STORE_ATTR"] | operands["LOAD_ATTR"] | operands["LOAD_METHOD"]
        for name in (operands["LOAD_GLOBAL"] | operands["STORE_GLOBAL"]) & function.__globals__.keys():
            self._note(name, function.__globals__[name], name in operands["STORE_GLOBAL"])
            yield function.__globals__[name]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            value = _content(cell)
            if name in operands["STORE_DEREF"]:
                self._note(name, value, True)
                self._note(CELL, value, True)
            yield value
        yield from function.__defaults__ or ()


_ENTRY_POINTS = ("__torch_dispatch__", "__enter__", "__exit__", "__call__")
_TRANSPARENT = (types.SimpleNamespace, torch.nn.Module)


def name_of(source: Any) -> str:
    """The last name in one of Dynamo's sources."""
    names = (getattr(source, field, None) for field in ("member", "global_name", "local_name", "index"))
    return next((name for name in names if isinstance(name, str)), "")


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None
