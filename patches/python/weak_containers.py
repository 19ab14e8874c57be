"""A lookup in a `WeakKeyDictionary` keeps its first answer, or stops the trace."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, guards, variables
from dynamo_polyfills.hooks.objects import read
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario

from . import _objects
from ._tracing import is_a

_KINDS = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)


def _asker(container: Any, key: Any, question: Callable[[Any, Any], Any]) -> Callable[[], Any]:
    """A question that guards ask again on every call. It keeps neither the container nor the key alive."""
    weak_container = weakref.ref(container)
    weak_key = (lambda: key) if type(key) in (str, int, type(None)) else weakref.ref(key)
    return functools.partial(_ask, weak_container, weak_key, question)


def _ask(container: Callable[[], Any], key: Callable[[], Any], question: Callable[[Any, Any], Any]) -> Any:
    return None if container() is None else question(container(), key())


def _value(container: Any, key: Any) -> Any:
    return container.get(key) if key in container else None


def _real(call: calls.Call, variable: Variable) -> Any:
    """The object from outside the region behind a variable, guarded by identity, or `ABSENT`."""
    if is_a(variable, "ConstantVariable") and type(variable.value) in (str, int):
        return variable.value
    if variable.source is None or _objects.is_new(variable):
        return _objects.ABSENT
    if is_a(variable, "NNModuleVariable"):
        return call.tx.output.get_submodule(variable.module_key)
    if is_a(variable, "UserDefinedObjectVariable") and type(variable.value).__weakrefoffset__:
        guards.install(variable.source, "ID_MATCH")
        return variable.value
    return _objects.ABSENT


def _read(call: calls.Call) -> Variable | None:
    tx, name = call.tx, call.function.__name__
    container = _real(call, call.args[0])
    if type(container) not in _KINDS or set(call.kwargs) - {"default"}:
        return None
    effects = tx.output.side_effects
    if container.data in effects and effects.is_modified(effects[container.data]):
        return None
    key = None if name == "__len__" else _real(call, call.args[1]) if len(call.args) > 1 else _objects.ABSENT
    if key is _objects.ABSENT:
        return None
    if name == "__len__":
        return read(tx, _asker(container, key, lambda container, _: len(container)))
    present = read(tx, _asker(container, key, operator.contains))
    if name == "__contains__":
        return present
    if present.as_python_constant():
        return read(tx, _asker(container, key, _value))
    if name == "get":
        return next(iter([*call.args[2:], *call.kwargs.values()]), variables.constant(None))
    variables.throw(tx, KeyError)


def apply() -> Iterator[Undo]:
    for kind in _KINDS:
        for name in {"get", "__getitem__", "__contains__", "__len__"} & set(vars(kind)):
            yield calls.intercept(vars(kind)[name], _read)


def probe() -> None:
    def scenario(wrap: Any) -> Any:
        layer = torch.nn.Tanh()
        gains: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()
        fn = wrap(lambda x: x * gains.get(layer, 1.0))
        first = fn(torch.ones(2))
        gains[layer] = 4.0
        return first, fn(torch.ones(2))

    assert_scenario(scenario)


PATCH = Patch(
    id="python.weak_containers",
    summary="Lookups in weak dictionaries and sets see their current contents",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
    mends="compiled",
)
