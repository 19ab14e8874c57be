"""The `copy` module's protocol, on Dynamo's symbolic values."""

from __future__ import annotations

import collections
import copy
import copyreg
import enum
import re
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from dynamo_polyfills import releases
from dynamo_polyfills.hooks import guards, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _objects
from ._mirror import is_named_tuple
from ._tracing import call, entries, is_a, kind_of, pack, unpack

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_SHARED = (*_SCALARS, range, type(...), re.Pattern, types.FunctionType, types.BuiltinFunctionType)
_SHARED_WITH_SUBCLASSES = (type, enum.Enum, torch.dtype, torch.device, torch.layout, torch.Size)

_made: weakref.WeakKeyDictionary[Variable, dict[Any, Any]] = weakref.WeakKeyDictionary()


def made_under(memo: Variable) -> dict[Any, Any]:
    """The copies that belong to a memo. Keying the memo itself by `id` would tie a graph to its inputs."""
    return _made.setdefault(memo, {})


def deep(tx: Tracer, value: Variable, memo: Variable) -> Variable:
    if is_a(value, "LazyVariableTracker") and not value.is_realized():
        if type(value._cache.value) in _SCALARS and getattr(value._cache, "source", None):
            # Reading the value would recompile whenever a field changes that the program never uses.
            guards.install(value._cache.source, "TYPE_MATCH")
            return value
    value = value.realize()
    if _is_shared(value):
        return value
    if is_a(value, "TensorVariable"):
        return call(tx, copy.deepcopy, value, memo)
    made = made_under(memo)
    if value not in made:
        given = given_copy(tx, value, memo)
        made[value] = given or _copy(tx, value, lambda part: deep(tx, part, memo), made, memo)
    return made[value]


def shallow(tx: Tracer, value: Variable) -> Variable:
    if _is_shared(value) or kind_of(value) in (tuple, frozenset):
        return value
    return _copy(tx, value, lambda part: part, {}, None)


def _is_shared(value: Variable) -> bool:
    kind = kind_of(value) or object
    if kind in _SHARED or issubclass(kind, _SHARED_WITH_SUBCLASSES):
        return True
    return is_a(value, "SymNodeVariable", "NestedUserFunctionVariable", "StringFormatVariable")


def given_copy(tx: Tracer, value: Variable, memo: Variable) -> Variable | None:
    """What the program itself has put into the memo for a value."""
    given = {key.as_python_constant(): item for key, item in entries(tx, memo) if key.is_python_constant()}
    return given.get(_objects.address(tx, value)) if given else None


def _copy(
    tx: Tracer, value: Variable, part: Callable[[Variable], Variable], made: dict[Any, Any], memo: Variable
) -> Variable:
    """A mutable copy enters `made` before it is filled, so that cycles close."""
    kind = kind_of(value) or object
    if is_a(value, "GetAttrVariable") and value.name == "__dict__" and _objects.is_instance(value.obj):
        fields = _objects.own_attributes(tx, value.obj)
        return pack(tx, dict, [(variables.constant(name), part(item)) for name, item in fields.items()])
    if kind is list:
        made[value] = new = pack(tx, list, [])
        new.call_method(tx, "extend", [pack(tx, tuple, [part(item) for item in unpack(tx, value)])], {})
        return new
    if kind in (dict, collections.OrderedDict, collections.defaultdict):
        factory = [value.default_factory] if kind is collections.defaultdict else []
        made[value] = new = call(tx, kind, *factory)
        for key, item in entries(tx, value):
            new.call_method(tx, "__setitem__", [part(key), part(item)], {})
        return new
    if kind in (tuple, set, frozenset):
        return pack(tx, kind, [part(item) for item in unpack(tx, value)])
    if kind is collections.deque and hasattr(value, "maxlen"):
        return call(tx, kind, pack(tx, tuple, [part(item) for item in unpack(tx, value)]), value.maxlen)
    if is_named_tuple(kind):
        return call(tx, kind, *map(part, unpack(tx, value)))
    if _objects.is_instance(value) and _overrides(kind, "__deepcopy__" if memo else "__copy__"):
        return _method(tx, value, "__deepcopy__", memo) if memo else _method(tx, value, "__copy__")
    if _objects.is_instance(value) and _is_rebuilt_from_state(kind):
        return _copy_instance(tx, value, part, made)
    if releases.current() < (2, 12):
        variables.decline(f"this torch cannot copy a {kind.__name__}. Copy it outside the compiled code.")
    return (
        variables.inline(tx, copy.deepcopy, [value, memo])
        if memo
        else variables.inline(tx, copy.copy, [value])
    )


def _is_rebuilt_from_state(cls: type) -> bool:
    built_in = {base for base in cls.__mro__ if _is_written_in_c(base)} - {object, dict, list}
    custom = ("__reduce__", "__reduce_ex__", "__getnewargs__", "__getnewargs_ex__")
    return not (built_in or cls in copyreg.dispatch_table or any(_overrides(cls, name) for name in custom))


def _copy_instance(
    tx: Tracer, value: Variable, part: Callable[[Variable], Variable], made: dict[Any, Any]
) -> Variable:
    cls = type(value.value)
    made[value] = new = _objects.blank(tx, cls)
    if _overrides(cls, "__getstate__") or _overrides(cls, "__setstate__"):
        _transfer_state(tx, value, new, part)
    else:
        for name, item in _objects.own_attributes(tx, value).items():
            _objects.store(tx, new, name, part(item))
        for name in _slots(cls):
            if call(tx, hasattr, value, variables.constant(name)).as_python_constant():
                call(tx, setattr, new, variables.constant(name), part(variables.attribute(tx, value, name)))
    if issubclass(cls, list):
        for item in unpack(tx, value):
            _method(tx, new, "append", part(item))
    if issubclass(cls, dict):
        for key, item in entries(tx, value):
            _method(tx, new, "__setitem__", part(key), part(item))
    return new


def _transfer_state(tx: Tracer, value: Variable, new: Variable, part: Callable[[Variable], Variable]) -> None:
    cls = type(value.value)
    if _overrides(cls, "__getstate__"):
        state = _method(tx, value, "__getstate__").realize()
    elif _slots(cls):
        variables.decline(f"{cls.__name__} has slots and __setstate__. Give it a __getstate__ as well.")
    else:
        fields = [(variables.constant(k), item) for k, item in _objects.own_attributes(tx, value).items()]
        state = pack(tx, dict, fields) if fields else variables.constant(None)
    if kind_of(state) is type(None):
        return
    state = part(state)
    if _overrides(cls, "__setstate__"):
        _method(tx, new, "__setstate__", state)
    else:
        for name, item in entries(tx, state):
            _objects.store(tx, new, name.as_python_constant(), item)


def _is_written_in_c(cls: type) -> bool:
    heap_type = 1 << 9
    return not cls.__flags__ & heap_type or isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def _overrides(cls: type, name: str) -> bool:
    return _objects.class_attribute(cls, name) is not _objects.class_attribute(object, name)


def _slots(cls: type) -> list[str]:
    return [name for base in cls.__mro__ for name in vars(base) if _objects.is_slot(cls, name)]


def _method(tx: Tracer, value: Variable, name: str, *args: Variable) -> Variable:
    return variables.attribute(tx, value, name).call_function(tx, list(args), {})
