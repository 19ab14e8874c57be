"""`vars(obj)` cannot be listed or updated."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import calls, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from . import _objects
from ._tracing import call, entries, is_a, no_crash, pack, unpack

ID = "python.instance_dicts"
_LOOKUPS = ("get", "__getitem__", "__contains__")
_READS = (*_LOOKUPS, "keys", "values", "items", "copy", "__len__", "__iter__")
_WRITES = ("update", "pop", "setdefault", "__setitem__", "__delitem__", "clear")


def _owner(variable: Variable) -> Variable | None:
    is_dict = is_a(variable, "GetAttrVariable") and variable.name == "__dict__"
    return variable.obj if is_dict and _objects.is_instance(variable.obj) else None


def _snapshot(tx: Tracer, fields: dict[str, Variable]) -> Variable:
    return pack(tx, dict, [(variables.constant(name), value) for name, value in fields.items()])


def _dict_method(stock: Any, variable: Variable, args: Any, kwargs: Any) -> Variable:
    """Run the method on a dict with the same contents, and write back what it changed."""
    if (owner := _owner(variable)) is None or len(args) != 4 or args[1] not in _READS + _WRITES:
        return stock(*args, **kwargs)
    tx, name, given, options = args
    if name in (*_LOOKUPS, "__setitem__") and not _objects.has_own_getattribute(owner):
        try:
            return stock(*args, **kwargs)
        except torch._dynamo.exc.Unsupported as error:
            error.remove_from_stats()
    activity.fired(ID)
    with no_crash(f"__dict__.{name}"):
        before = _objects.own_attributes(tx, owner)
        if name in _LOOKUPS and given and given[0].is_python_constant():
            before = {key: value for key, value in before.items() if key == given[0].as_python_constant()}
        contents = _snapshot(tx, before)
        if name == "update" and options:  # Torch 2.5 takes no keywords here.
            given, options = [call(tx, dict, *given, **options)], {}
        result = contents.call_method(tx, name, given, options)
        if name in _WRITES:
            after = {key.as_python_constant(): value for key, value in entries(tx, contents)}
            for key in {**before, **after}:
                if key not in after or key not in before or after[key].unwrap() is not before[key].unwrap():
                    _objects.store(
                        tx, owner, key, after.get(key) or torch._dynamo.variables.DeletedVariable()
                    )
        return result


def _iterate(stock: Any, variable: Variable, args: Any, kwargs: Any) -> list[Variable]:
    if (owner := _owner(variable)) is None:
        return stock(*args, **kwargs)
    return unpack(args[0], _snapshot(args[0], _objects.own_attributes(args[0], owner)))


def _has_attribute(stock: Any, variable: Variable, args: Any, kwargs: Any) -> Variable:
    return stock(*args, **kwargs) if _owner(variable) is None else variables.constant(hasattr({}, args[1]))


def _as_argument(stock: Any, receiver: Variable, args: Any, kwargs: Any) -> Variable:
    """`update(vars(obj))`, which is also how `**vars(obj)` is traced."""
    if len(args) == 4 and args[1] == "update" and args[2] and (owner := _owner(args[2][0])) is not None:
        tx, name, given, options = args
        return stock(tx, name, [_snapshot(tx, _objects.own_attributes(tx, owner)), *given[1:]], options)
    return stock(*args, **kwargs)


def _to_dict(made: calls.Call) -> Variable | None:
    if len(made.args) != 1 or (owner := _owner(made.args[0])) is None:
        return None
    return _snapshot(made.tx, {**_objects.own_attributes(made.tx, owner), **made.kwargs})


def _vars(made: calls.Call) -> Variable | None:
    if len(made.args) != 1:
        return None
    (owner,) = made.args
    if (_objects.is_instance(owner) or is_a(owner, "UserDefinedClassVariable")) and hasattr(
        owner.value, "__dict__"
    ):
        return variables.attribute(made.tx, owner, "__dict__")
    return None


def _type(stock: Any, variable: Variable, args: Any, kwargs: Any) -> type:
    return stock() if _owner(variable) is None else dict


def apply() -> Iterator[Undo]:
    misc = torch._dynamo.variables.misc
    yield wrap(misc.GetAttrVariable, "call_method", _dict_method)
    yield wrap(misc.GetAttrVariable, "unpack_var_sequence", _iterate)
    if hasattr(misc.GetAttrVariable, "call_obj_hasattr"):
        yield wrap(misc.GetAttrVariable, "call_obj_hasattr", _has_attribute)
    yield wrap(misc.GetAttrVariable, "python_type", _type)
    yield wrap(torch._dynamo.variables.ConstDictVariable, "call_method", _as_argument)
    yield calls.intercept(dict, _to_dict, lazy=True)
    yield calls.intercept(vars, _vars)


def probe() -> None:
    class Settings:
        pass

    def fn(x: torch.Tensor) -> Any:
        settings = Settings()
        settings.__dict__.update(gain=2, shift=1)
        return x * settings.__dict__.pop("gain"), list(settings.__dict__.items())

    assert_compiles(fn, (torch.ones(2),))


PATCH = Patch(
    id=ID,
    summary="Read and update an object's `__dict__`",
    torch="2.5-2.11",
    native="2.12-2.16",
    apply=apply,
    probe=probe,
)
