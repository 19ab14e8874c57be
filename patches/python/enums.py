"""`Extras.SCALE in extras`, a loop over an enum and a call of a member's method stop a trace."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from ._mirror import Rules, evaluate, is_plain_enum
from ._objects import class_attribute
from ._tracing import after_failure, pinned, run

ID = "python.enums"


def _invoke(tx: Tracer, receiver: Variable, name: str, args: Any, kwargs: Any) -> Variable | None:
    method = class_attribute(type(receiver.value), name)
    if inspect.isfunction(method) and method.__module__ != "enum":
        result = run(tx, method, [receiver, *args], kwargs)
    else:
        result = evaluate(tx, method, [receiver, *args], kwargs, Rules()) if callable(method) else None
    if result is not None:
        activity.fired(ID)
    return result


def _member_method(stock: Any, member: Variable, args: Any, kwargs: Any) -> Variable:
    return after_failure(
        lambda: stock(*args, **kwargs), lambda: _invoke(args[0], member, *args[1:], **kwargs)
    )


def _member_attribute(stock: Any, member: Variable, args: Any, kwargs: Any) -> Variable:
    if not args[1].startswith("__") and inspect.isfunction(class_attribute(type(member.value), args[1])):
        return torch._dynamo.variables.GetAttrVariable(member, args[1])
    return stock(*args, **kwargs)


def _class_method(stock: Any, cls: Variable, args: Any, kwargs: Any) -> Variable:
    if is_plain_enum(cls.value) and len(args) == 4 and args[1] in ("__contains__", "__iter__", "__len__"):
        if (result := _invoke(args[0], cls, *args[1:])) is not None:
            return result
    return stock(*args, **kwargs)


def _members(stock: Any, variable: Variable, args: Any, kwargs: Any) -> list[Variable]:
    value = variable.value
    if is_plain_enum(value) or (
        is_plain_enum(type(value)) and hasattr(enum.Flag, "__iter__") and isinstance(value, enum.Flag)
    ):
        return [pinned(args[0], member) for member in value]
    return stock(*args, **kwargs)


def _has_attribute(stock: Any, member: Variable, args: Any, kwargs: Any) -> Variable:
    return variables.constant(hasattr(member.value, args[1]))


def apply() -> Iterator[Undo]:
    member, cls = torch._dynamo.variables.EnumVariable, torch._dynamo.variables.UserDefinedClassVariable
    yield wrap(member, "call_method", _member_method)
    yield wrap(member, "var_getattr", _member_attribute)
    yield wrap(
        member, "call_obj_hasattr" if hasattr(member, "call_obj_hasattr") else "call_hasattr", _has_attribute
    )
    yield wrap(member, "unpack_var_sequence", _members)
    yield wrap(cls, "unpack_var_sequence", _members)
    yield wrap(cls, "call_method", _class_method)


def probe() -> None:
    class Extras(enum.Flag):
        SCALE = 1
        SHIFT = 2

    def fn(x: torch.Tensor, extras: Extras) -> torch.Tensor:
        return x * 2 if Extras.SCALE in extras else x + 1

    assert_compiles(fn, (torch.ones(2), Extras.SCALE | Extras.SHIFT), (torch.ones(2), Extras.SHIFT))


PATCH = Patch(
    id=ID,
    summary="Flag membership, loops over enums and methods of their members",
    torch="2.5-2.11",
    native="2.12-2.16",
    apply=apply,
    probe=probe,
)
