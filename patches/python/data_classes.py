"""`dataclasses.fields(cls)` stops a trace. Before 2.7, so do `replace`, `asdict` and `astuple`."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import releases
from dynamo_polyfills.hooks import calls, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from ._mirror import is_named_tuple
from ._tracing import call, entries, fall_back, is_a, kind_of, no_crash, pack, pinned, unpack


def _class_of(variable: Variable) -> Any:
    return variable.value if is_a(variable, "UserDefinedClassVariable") else kind_of(variable)


def _fields(made: calls.Call) -> Variable | None:
    if len(made.args) != 1 or not dataclasses.is_dataclass(cls := _class_of(made.args[0].realize())):
        return None
    return pack(made.tx, tuple, [pinned(made.tx, field) for field in dataclasses.fields(cls)])


def _is_dataclass(made: calls.Call) -> Variable | None:
    cls = _class_of(made.args[0]) if len(made.args) == 1 else None
    return cls and variables.constant(dataclasses.is_dataclass(cls))


def _replace(made: calls.Call) -> Variable | None:
    cls: Any = kind_of(made.args[0]) if len(made.args) == 1 else None
    if not dataclasses.is_dataclass(cls):
        return None
    fields = dataclasses.fields(cls)
    everything: dict[str, Any] = cls.__dataclass_fields__
    needed = {name for name, field in everything.items() if "INITVAR" in repr(field._field_type)}
    if needed - set(made.kwargs) or any(not field.init and field.name in made.kwargs for field in fields):
        return None
    with no_crash("dataclasses.replace"):
        kept = [field.name for field in fields if field.init and field.name not in made.kwargs]
        values = {name: variables.attribute(made.tx, made.args[0], name) for name in kept}
        return pinned(made.tx, cls).call_function(made.tx, [], {**made.kwargs, **values})


def _flatten(made: calls.Call) -> Variable | None:
    if len(made.args) != 1 or made.kwargs or not dataclasses.is_dataclass(kind_of(made.args[0])):
        return None
    with no_crash(made.function.__name__):
        return _plain(made.tx, made.args[0], dict if made.function is dataclasses.asdict else tuple)


def _plain(tx: Tracer, value: Variable, form: type) -> Variable:
    value = value.realize()
    kind: Any = kind_of(value) or object
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        parts = [_plain(tx, variables.attribute(tx, value, name), form) for name in names]
        return pack(
            tx, form, list(zip(map(variables.constant, names), parts, strict=True)) if form is dict else parts
        )
    if is_named_tuple(kind):
        return call(tx, kind, *[_plain(tx, item, form) for item in unpack(tx, value)])
    if kind in (list, tuple):
        return pack(tx, kind, [_plain(tx, item, form) for item in unpack(tx, value)])
    if issubclass(kind, dict):
        return pack(tx, kind, [[_plain(tx, part, form) for part in pair] for pair in entries(tx, value)])
    return call(tx, copy.deepcopy, value)


def apply() -> Iterator[Undo]:
    # This is what Dynamo calls in place of `dataclasses.fields`.
    yield fall_back(torch._dynamo.variables.builder._dataclasses_fields_lambda, _fields)
    if releases.current() < (2, 7):
        yield calls.intercept(dataclasses.is_dataclass, _is_dataclass)
        yield calls.intercept(dataclasses.replace, _replace)
        yield calls.intercept(dataclasses.asdict, _flatten)
        yield calls.intercept(dataclasses.astuple, _flatten)


def probe() -> None:
    @dataclasses.dataclass
    class Batch:
        values: torch.Tensor
        step: int

    def fn(x: torch.Tensor) -> torch.Tensor:
        return dataclasses.replace(Batch(x, 1), values=x + 1).values * len(dataclasses.fields(Batch))

    assert_compiles(fn, (torch.ones(2),))


PATCH = Patch(
    id="python.data_classes",
    summary="The functions of `dataclasses`",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
