"""The attributes of an instance as the traced program sees them: the real ones, and the writes so far."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from dynamo_polyfills.hooks import variables
from dynamo_polyfills.hooks.objects import stores
from dynamo_polyfills.hooks.variables import Tracer, Variable

from ._tracing import entries, is_a, pinned

ABSENT = object()


def is_instance(variable: Variable) -> bool:
    return is_a(variable, "UserDefinedObjectVariable") and not is_a(variable, "UnspecializedNNModuleVariable")


def is_new(variable: Variable) -> bool:
    """Whether the traced code made the object. Its real value is then an empty stand-in."""
    origin = getattr(variable, "mutation_type", None) or getattr(variable, "mutable_local", None)
    return isinstance(origin, torch._dynamo.side_effects.AttributeMutationNew)


def is_deleted(variable: Variable) -> bool:
    return is_a(variable, "DeletedVariable")


def address(tx: Tracer, variable: Variable) -> int | None:
    """The `id` of a mutable object during this trace. Nothing guards it."""
    tracked = tx.output.side_effects.id_to_variable
    return next((number for number, other in tracked.items() if other is variable), None)


def class_attribute(cls: type, name: str) -> Any:
    """What an instance inherits, without running descriptors."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), ABSENT)


def has_own_getattribute(instance: Variable) -> bool:
    return inspect.isfunction(class_attribute(type(instance.value), "__getattribute__"))


def own_attributes(tx: Tracer, instance: Variable) -> dict[str, Variable]:
    """The contents of `__dict__`."""
    found = {}
    if not is_new(instance) and class_attribute(type(instance.value), "__dict__") is not ABSENT:
        if instance.source is None:
            variables.decline(f"the attributes of this {type(instance.value).__name__} cannot be guarded.")
        sources = torch._dynamo.source
        source = getattr(sources, "GenericAttrSource", sources.AttrSource)(instance.source, "__dict__")
        real = variables.build(tx, object.__getattribute__(instance.value, "__dict__"), source)
        found = {name.as_python_constant(): value for name, value in entries(tx, real)}
    found.update(stores(tx, instance))
    return {
        name: value
        for name, value in found.items()
        if not is_deleted(value) and not is_slot(type(instance.value), name)
    }


def is_slot(cls: type, name: str) -> bool:
    return inspect.ismemberdescriptor(class_attribute(cls, name))


def store(tx: Tracer, instance: Variable, name: str, value: Variable) -> None:
    """Write to `__dict__` or a slot, past `__setattr__` and properties."""
    cls = type(instance.value)
    if hasattr(instance, "get_dict_vt") and not is_slot(cls, name):
        instance.get_dict_vt(tx).call_method(tx, "__setitem__", [variables.constant(name), value], {})
        return
    options = {}
    if inspect.isdatadescriptor(class_attribute(cls, name)) and not is_slot(cls, name):
        if not hasattr(instance, "attrs_directly_modifed_on_dict"):
            variables.decline(f"{cls.__name__}.{name} is both a property and a key of __dict__. Rename one.")
        options["directly_update_dict"] = True
    instance.method_setattr_standard(tx, variables.constant(name), value, **options)


def blank(tx: Tracer, cls: type) -> Variable:
    """A new instance on which `__init__` has not run."""
    effects = tx.output.side_effects
    if cls.__new__ is object.__new__ and hasattr(effects, "track_object_new_from_user_defined_class"):
        if hasattr(cls, "__exit__"):
            manager = torch._dynamo.variables.ctx_manager.GenericContextWrappingVariable
            return effects.track_object_new(variables.pin(tx, cls), cls, manager, {})
        return effects.track_object_new_from_user_defined_class(pinned(tx, cls))
    return variables.inline(tx, _new, [pinned(tx, cls)])


def _new(cls: Any) -> Any:
    return cls.__new__(cls)
