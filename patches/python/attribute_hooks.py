"""A class with its own `__getattribute__`, as config classes have, finds a copy made in the trace empty."""

from __future__ import annotations

import copy
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.objects import stores
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from . import _objects
from ._tracing import call, pinned

ID = "python.attribute_hooks"


def _super_method(stock: Any, proxy: Variable, args: Any, kwargs: Any) -> Variable:
    """Stock torch answers `super().__getattribute__` from the real object, which has none of the writes."""
    instance = proxy.objvar and proxy.objvar.unwrap()
    if len(args) == 4 and args[1] == "__getattribute__" and instance and _objects.is_instance(instance):
        tx = args[0]
        if _objects.is_new(instance) or stores(tx, instance):
            if proxy._resolved_getattr_and_source(tx, args[1])[0] is object.__getattribute__:
                if (found := _look_up(tx, instance, args[2][0].as_python_constant())) is not None:
                    activity.fired(ID)
                    return found
    return stock(*args, **kwargs)


def _attribute(stock: Any, instance: Variable, args: Any, kwargs: Any) -> Variable:
    """Before 2.11, a custom `__getattribute__` crashes Dynamo on an object that the traced code made."""
    if instance.source is None and _objects.is_new(instance) and _objects.has_own_getattribute(instance):
        cls = type(instance.value)
        if len(args) == 2 and not hasattr(cls, "__getattr__"):
            method = torch._dynamo.variables.UserMethodVariable(cls.__getattribute__, instance)
            return method.call_function(args[0], [variables.constant(args[1])], {})
    return stock(*args, **kwargs)


def _look_up(tx: Tracer, instance: Variable, name: str) -> Variable | None:
    """`object.__getattribute__`, for the attributes that depend on the object's state."""
    kinds = torch._dynamo.variables
    cls = type(instance.value)
    inherited = _objects.class_attribute(cls, name)
    if name == "__dict__":
        return (
            instance.get_dict_vt(tx)
            if hasattr(instance, "get_dict_vt")
            else kinds.GetAttrVariable(instance, name)
        )
    if isinstance(inherited, property) and inspect.isfunction(inherited.fget):
        return pinned(tx, inherited.fget).call_function(tx, [instance], {})
    written = stores(tx, instance).get(name)
    if not _objects.is_new(instance) or (written is not None and not _objects.is_deleted(written)):
        return None
    if name == "__class__":
        return pinned(tx, cls)
    if isinstance(inherited, types.FunctionType):
        return kinds.UserMethodVariable(inherited, instance)
    if inherited is _objects.ABSENT or (
        hasattr(type(inherited), "__get__") and not _is_bound_to_class(inherited)
    ):
        return None
    return call(tx, getattr, pinned(tx, cls), variables.constant(name))


def _is_bound_to_class(attribute: Any) -> bool:
    return isinstance(attribute, (classmethod, staticmethod))


def _real_dict(stock: Any, instance: Variable, args: Any, kwargs: Any) -> Any:
    """Behind a custom `__getattribute__`, torch 2.12 finds the descriptor of `__dict__` and crashes."""
    found = stock(*args, **kwargs)
    return (
        found.__get__(instance.value)
        if args == ("__dict__",) and inspect.isgetsetdescriptor(found)
        else found
    )


def apply() -> Iterator[Undo]:
    instance = torch._dynamo.variables.UserDefinedObjectVariable
    yield wrap(torch._dynamo.variables.SuperVariable, "call_method", _super_method)
    yield wrap(instance, "var_getattr", _attribute)
    if hasattr(instance, "get_dict_vt"):
        yield wrap(instance, "_getattr_static", _real_dict)


def probe() -> None:
    class Config:
        def __init__(self) -> None:
            self.width = 2

        def __getattribute__(self, name: str) -> Any:
            return super().__getattribute__("width" if name == "d_model" else name)

    def fn(x: torch.Tensor, config: Config) -> Any:
        mine = copy.deepcopy(config)
        return x * mine.d_model, list(mine.__dict__)

    assert_compiles(fn, (torch.ones(2), Config()))


PATCH = Patch(
    id=ID,
    summary="Use a copy of an object that has its own `__getattribute__`",
    torch="2.7-2.12",
    native="2.13-2.16",
    apply=apply,
    probe=probe,
)
