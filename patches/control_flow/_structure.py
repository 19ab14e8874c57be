"""Takes containers apart into leaves and puts them together again, so that joins deal in leaves only."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch._dynamo import variables as kinds
from torch._dynamo.variables.base import ValueMutationNew

from dynamo_polyfills.hooks import variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from ._graph import fake, is_tensor, line, notes, number_type

Path = tuple[Hashable, ...]
IsNew = Callable[[Variable], bool]


class Unjoinable(Exception):
    """Says how the values on two paths differ."""


class Nothing(kinds.VariableTracker):
    """The value of a variable on a path that never reads it again."""


def same(first: Any, second: Any) -> bool:
    """Whether two variables are certainly the same value."""
    if isinstance(first, (list, dict)) or isinstance(second, (list, dict)):
        return first is second
    if first.unwrap() is second.unwrap():
        return True
    first, second = first.realize(), second.realize()
    if is_tensor(first) or is_tensor(second):
        return is_tensor(first) and is_tensor(second) and fake(first) is fake(second)
    if isinstance(first, kinds.SymNodeVariable) and isinstance(second, kinds.SymNodeVariable):
        return first.as_proxy() is second.as_proxy()
    if isinstance(first, Nothing) or isinstance(second, Nothing):
        return type(first) is type(second)
    if (
        is_mutable(first)
        or is_mutable(second)
        or not (first.is_python_constant() and second.is_python_constant())
    ):
        return False
    one, other = first.as_python_constant(), second.as_python_constant()
    plain = (int, float, bool, str, bytes, torch.device)
    return one is other or (type(one) is type(other) and type(one) in plain and repr(one) == repr(other))


def describe(value: Any) -> str:
    if isinstance(value, (list, dict)):
        return f"{len(value)} items"
    if is_tensor(value):
        return f"a {fake(value).dtype} tensor of shape {list(fake(value).shape)} on {fake(value).device}"
    if number_type(value) or value.is_python_constant():
        shown = fake(value) if number_type(value) else value.as_python_constant()
        return f"the {type_of(value).__name__} {shown}" if number_type(value) else repr(shown)
    if isinstance(value, kinds.DeletedVariable):
        return "undefined"
    size = f" of {len(value.items)} items" if isinstance(getattr(value, "items", None), (list, dict)) else ""
    return f"a {type_of(value).__name__}{size}"


def mismatch(first: Any, second: Any) -> Unjoinable:
    return Unjoinable(f"is {describe(first)} on one path and {describe(second)} on the other")


def check_pair(first: Variable, second: Variable) -> None:
    """Raises unless one tensor or number can stand for both leaves."""
    if isinstance(first, Nothing) or isinstance(second, Nothing):
        return
    if number_type(first) is number_type(second) is not None:
        return
    if type(first) is type(second) is kinds.TensorVariable:
        if len({(fake(leaf).dtype, fake(leaf).device, fake(leaf).dim()) for leaf in (first, second)}) == 1:
            return
    raise mismatch(first, second)


def differences(
    tx: Tracer, first: Any, second: Any, is_new: IsNew, partners: dict[int, Variable] | None = None
) -> dict[Path, tuple[Variable, Variable]]:
    """The pairs of leaves that differ. Objects are taken apart only if `is_new`: nobody else holds those.

    `partners` remembers which of them were joined with which, since several variables may hold one.
    """
    if same(first, second):
        return {}
    first, second = (v if isinstance(v, (list, dict)) else v.realize() for v in (first, second))
    mine, theirs = _parts(tx, first, is_new), _parts(tx, second, is_new)
    old_lists = [value for value in (first, second) if is_mutable(value) and not is_new(value)]
    if old_lists and (isinstance(first, Nothing) or isinstance(second, Nothing)):
        return {(): (first, second)}
    if isinstance(first, Nothing) and theirs:
        mine = dict.fromkeys(theirs, first)
    elif isinstance(second, Nothing) and mine:
        theirs = dict.fromkeys(mine, second)
    elif (mine is None and theirs is None) or isinstance(first, Nothing) or isinstance(second, Nothing):
        return {(): (first, second)}
    elif (
        mine is None or theirs is None or type_of(first) is not type_of(second) or list(mine) != list(theirs)
    ):
        raise mismatch(first, second)
    for container in old_lists:
        freeze(tx, container)
    if any(container.source for container in old_lists) or {id(first), id(second)} & notes(tx).chosen:
        freeze(tx, first)
        notes(tx).chosen.add(id(first))
    if partners is not None:
        _pair_up(tx, first, second, partners)
    return {
        (key, *path): pair
        for key in mine
        for path, pair in differences(tx, mine[key], theirs[key], is_new, partners).items()
    }


def _pair_up(tx: Tracer, first: Any, second: Any, partners: dict[int, Variable]) -> None:
    for one, other in ((first, second), (second, first)):
        if is_mutable(one) and id(one) in partners:  # Each variable will get a copy of its own.
            for container in (one, other, partners[id(one)]):
                freeze(tx, container)
        elif is_mutable(one) or (_is_record(one) and not isinstance(other, Nothing)):
            if partners.setdefault(id(one), other) is not other:
                raise Unjoinable("is the same object as another variable on one path only")


def leaves(tx: Tracer, value: Any, is_new: IsNew = lambda _: False) -> dict[Path, Variable]:
    if not isinstance(value, (list, dict)) and not value.is_realized():
        return {}  # Untouched inputs hold nothing that the trace has computed.
    parts = _parts(tx, value if isinstance(value, (list, dict)) else value.realize(), is_new)
    if parts is None:
        return {(): value.realize()}
    return {
        (key, *path): leaf for key, part in parts.items() for path, leaf in leaves(tx, part, is_new).items()
    }


def rebuild(tx: Tracer, value: Any, changes: dict[Path, Variable], other: Any = None) -> Any:
    """`value` with other leaves. `other`, which it was compared with, lends its structure to `Nothing`."""
    if not changes or () in changes:
        return changes.get((), value)
    value, other = (v.realize() if isinstance(v, kinds.VariableTracker) else v for v in (value, other))
    value = other if isinstance(value, Nothing) else value
    parts = _parts(tx, value, lambda _: True) or {}
    others = (other is not None and _parts(tx, other, lambda _: True)) or {}
    for key in dict.fromkeys(path[0] for path in changes):
        inner = {path[1:]: leaf for path, leaf in changes.items() if path[0] == key}
        parts[key] = rebuild(tx, parts[key], inner, others.get(key))
    built = _build(tx, value, parts)
    if is_mutable(built) and {id(value), id(other)} & notes(tx).frozen.keys():
        freeze(tx, built)
        notes(tx).chosen.update([id(built)] if id(value) in notes(tx).chosen else [])
    return built


def freeze(tx: Tracer, container: Variable) -> None:
    if is_mutable(container):
        notes(tx).frozen[id(container)] = (container, line(tx))


def type_of(value: Any) -> Any:
    try:
        return type(value) if isinstance(value, (list, dict)) else value.python_type()
    except NotImplementedError:
        return type(value)


def is_mutable(value: Any) -> bool:
    return type(value) in (kinds.ListVariable, kinds.ConstDictVariable)


def _is_record(value: Variable) -> bool:
    """An instance that is wholly described by its attributes and, if it is a dict, its items."""
    names = (
        "UserDefinedObject",
        "FrozenDataClass",
        "UserDefinedDict",
        "UserDefinedOrderedDict",
        "SimpleNamespace",
    )
    return type(value).__name__.removesuffix("Variable") in names


def _items(record: Variable) -> dict[Any, Variable]:
    """Releases differ in where a dict's subclass keeps its items."""
    holder = vars(record).get("_dict_vt") or vars(record).get("_base_vt") or record
    return vars(holder).get("items", {})


def _parts(tx: Tracer, value: Any, is_new: IsNew) -> dict[Any, Variable] | None:
    if isinstance(value, (list, dict)):
        return dict(enumerate(value) if isinstance(value, list) else value)
    if type(value) is kinds.ConstDictVariable and type_of(value) is dict:
        return dict(value.items)
    if type(value) in (kinds.ListVariable, kinds.TupleVariable, kinds.lists.SizeVariable):
        return dict(enumerate(value.items))
    if type(value) is kinds.ConstantVariable and type(value.value) is tuple:
        return dict(enumerate(map(variables.constant, value.value)))
    if issubclass(type_of(value), tuple) and hasattr(type_of(value), "_fields"):
        return {
            index: variables.attribute(tx, value, name) for index, name in enumerate(type_of(value)._fields)
        }
    if _is_record(value) and is_new(value):
        attributes = tx.output.side_effects.store_attr_mutations.get(value, {})
        return {**dict(sorted(attributes.items())), **_items(value)}
    return None


def _build(tx: Tracer, like: Any, parts: dict[Any, Variable]) -> Any:
    if isinstance(like, (list, dict)):
        return list(parts.values()) if isinstance(like, list) else parts
    if _is_record(like):  # It was made on one arm, which is over, so it can be reused.
        for key, part in parts.items():
            homes = (
                tx.output.side_effects.store_attr_mutations.get(like, {}),
                vars(like).get("fields") or {},
            )
            for home in homes if isinstance(key, str) else (_items(like),):
                if key in home:
                    home[key] = part
        if like.python_type().__new__ in (object.__new__, dict.__new__):
            like.init_args = []  # Dynamo would hand the arm's tensors to `__new__`, which ignores them.
        return like
    if is_mutable(like):
        items = parts if type_of(like) is dict else list(parts.values())
        return type(like)(items, mutation_type=ValueMutationNew())
    if type_of(like) in (tuple, torch.Size):
        return (kinds.TupleVariable if type_of(like) is tuple else type(like))(list(parts.values()))
    named = variables.build(tx, type_of(like), variables.pin(tx, type_of(like)))
    return named.call_function(tx, list(parts.values()), {})
