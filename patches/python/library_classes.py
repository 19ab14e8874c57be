"""`Counter`, `ChainMap` and `UserDict` are plain Python, which Dynamo skips for the file that they are in."""

from __future__ import annotations

import collections
import collections.abc
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import rules, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from ._tracing import enter

_CLASSES = (
    *(collections.ChainMap, collections.Counter, collections.UserDict, collections.UserList),
    *(collections.abc.Mapping, collections.abc.MutableMapping),
)
_PREDICATES = (inspect.isclass, inspect.isfunction, inspect.ismethod, inspect.ismodule)


def _count(counts: dict[Any, int], items: Iterable[Any]) -> None:
    for item in items:
        counts[item] = counts.get(item, 0) + 1


def _keep_origin(stock: Any, mapping: Variable, args: Any, kwargs: Any) -> None:
    """Stock torch marks a new mapping as one from outside, and crashes when it writes the attributes."""
    stock(*args, **kwargs)
    if origin := kwargs.get("mutation_type"):
        mapping.mutation_type = origin


def _missing(stock: Any, mapping: Variable, args: Any, kwargs: Any) -> Variable:
    if len(args) == 4 and args[1] == "__getitem__" and type(mapping.value) is collections.Counter:
        return stock(args[0], "get", [*args[2], variables.constant(0)], {})
    return stock(*args, **kwargs)


def apply() -> Iterator[Undo]:
    kinds = torch._dynamo.variables.user_defined
    yield wrap(kinds.MutableMappingVariable, "__init__", _keep_origin)
    if hasattr(kinds, "UserDefinedDictVariable"):
        yield wrap(kinds.UserDefinedDictVariable, "call_method", _missing)
    methods = {method for cls in _CLASSES for method in vars(cls).values() if inspect.isfunction(method)}
    for function in (*methods, *_PREDICATES):
        yield enter(function)
    yield rules.substitute(vars(collections)["_count_elements"], _count)


def probe() -> None:
    assert_compiles(lambda x: x * collections.ChainMap({"a": 1}, {"gain": 2})["gain"], (torch.ones(2),))


PATCH = Patch(
    id="python.library_classes",
    summary="`Counter`, `ChainMap`, `UserDict` and `UserList`",
    torch="2.5-2.8",
    native="2.9-2.16",
    apply=apply,
    probe=probe,
)
