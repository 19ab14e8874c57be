"""`match.groupdict()`, `queue.rotate()` and `hex(n)` stop a trace: Dynamo models only part of each type.

Where stock torch gives up on a builtin, an operator or a method, the real one runs while Dynamo traces.
"""

from __future__ import annotations

import builtins
import collections
import enum
import fractions
import inspect
import math
import operator
import pathlib
import re
import types
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity, releases
from dynamo_polyfills.hooks import calls
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from ._mirror import Rules, evaluate, is_named_tuple, is_plain_enum
from ._objects import class_attribute
from ._tracing import after_failure, fall_back, is_a, kind_of

ID = "python.operations"


def _table(module: Any, names: str, rules: Rules) -> dict[int, Rules]:
    return {id(getattr(module, name)): rules for name in names.split()}


_FUNCTIONS = {
    **_table(builtins, "ascii repr str hash iter list tuple dict reversed sum range", Rules()),
    **_table(builtins, "abs bool complex divmod float int ord pow round", Rules()),
    **_table(builtins, "bin bytes chr hex oct", Rules(fixes_sizes=True)),
    **_table(builtins, "all any frozenset len max min set sorted", Rules(sets=True)),
    **_table(operator, "add and_ floordiv invert lshift mod mul neg or_ pos pow rshift", Rules(sets=True)),
    **_table(
        operator, "contains eq ge gt index is_ is_not le lt ne not_ sub truediv truth xor", Rules(sets=True)
    ),
    **_table(operator, "concat countOf getitem indexOf", Rules(proxies=True)),
}
_ON_TEXT = Rules(fixes_sizes=True, callbacks=True)
_IMMUTABLE = (str, bytes, int, float, complex, range, slice, re.Pattern, re.Match, fractions.Fraction)
_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque, collections.OrderedDict)
_READS = ("copy", "count", "difference", "index", "intersection", "symmetric_difference", "union")
_WRITES = (
    *("move_to_end", "popitem", "remove", "reverse", "rotate", "sort", "insert", "extendleft"),
    *("difference_update", "intersection_update", "symmetric_difference_update"),
)


def _rules_for(owner: type, name: str) -> Rules | None:
    if owner in _IMMUTABLE or (issubclass(owner, pathlib.PurePath) and _is_pure_path_method(owner, name)):
        return None if name in ("scanner", "__init__", "__new__") else _ON_TEXT
    is_set = owner in (set, frozenset)
    if owner in _CONTAINERS and (name in _READS + _WRITES or name.startswith("is")):
        # From 2.6, stock torch has already called a sort key by the time that it gives up.
        return Rules(proxies=True, callbacks=releases.current() < (2, 6), sets=is_set, writes=name in _WRITES)
    return Rules(proxies=True) if is_named_tuple(owner) and name in ("_asdict", "_replace") else None


def _is_pure_path_method(owner: type, name: str) -> bool:
    return getattr(owner, name, None) is getattr(pathlib.PurePath, name, False)


def _function(tx: Tracer, function: Any, args: Any, kwargs: Any) -> Variable | None:
    if (rules := _FUNCTIONS.get(id(function))) is None:
        return _descriptor(tx, function, args, kwargs)
    if function.__module__ == "_operator" and any(kind_of(arg.realize()) is str for arg in args[:1]):
        rules = Rules(fixes_sizes=True)
    return evaluate(tx, function, args, kwargs, rules)


def _descriptor(tx: Tracer, function: Any, args: Any, kwargs: Any) -> Variable | None:
    """A method that was looked up on its class, or that is bound to a real object."""
    if isinstance(function, types.MethodDescriptorType):
        rules = _rules_for(function.__objclass__, function.__name__)
    elif isinstance(function, types.BuiltinMethodType) and isinstance(function.__self__, _IMMUTABLE):
        owner = next(kind for kind in _IMMUTABLE if isinstance(function.__self__, kind))
        rules = _rules_for(owner, function.__name__)
    else:
        return None
    return rules and evaluate(tx, function, args, kwargs, rules)


def _method(tx: Tracer, receiver: Variable, name: str, args: Any, kwargs: Any) -> Variable | None:
    receiver = receiver.realize()
    if type(receiver).__name__.endswith("BuiltinVariable"):
        owner = receiver.as_python_constant()
    else:
        owner, args = kind_of(receiver), [receiver, *args]
    if is_a(receiver, "StringFormatVariable") or (is_plain_enum(owner) and issubclass(owner, str)):
        owner = str if class_attribute(owner or str, name) is class_attribute(str, name) else None
    if not isinstance(owner, type) or not hasattr(owner, name) or (rules := _rules_for(owner, name)) is None:
        return None
    if args and args[0] is receiver and not _takes_self(owner, name):
        args = args[1:]
    return evaluate(tx, getattr(owner, name), args, kwargs, rules)


def _takes_self(owner: type, name: str) -> bool:
    kinds = (types.FunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
    return isinstance(inspect.getattr_static(owner, name), kinds)


def _rescue(callee: Variable, tx: Tracer, args: Any, kwargs: Any) -> Variable | None:
    fields = vars(callee)
    descriptor = fields.get("descriptor")
    if "obj" in fields:
        name = fields.get("name") or fields.get("method_name") or getattr(descriptor, "__name__", "")
        result = _method(tx, callee.obj, name, args, kwargs)
    else:
        function = descriptor or fields.get("value") or callee.as_python_constant()
        result = _function(tx, function, args, kwargs)
    if result is not None:
        activity.fired(ID)
    return result


def _call(stock: Any, callee: Variable, args: Any, kwargs: Any) -> Variable:
    if len(args) != 3:
        return stock(*args, **kwargs)
    tx, given, options = args  # Stock torch pops from these.
    return after_failure(lambda: stock(tx, list(given), dict(options)), lambda: _rescue(callee, *args))


def _call_skipped(stock: Any, callee: Variable, args: Any, kwargs: Any) -> Variable:
    """Stock torch would warn before it gave up."""
    found = _rescue(callee, *args, **kwargs) if callable(callee.value) else None
    return stock(*args, **kwargs) if found is None else found


def _written_in_python(call: calls.Call) -> Variable | None:
    if not call.args:
        return None
    return _method(call.tx, call.args[0], call.function.__name__, call.args[1:], call.kwargs)


def _make(call: calls.Call) -> Variable | None:
    cls = call.args[0].as_python_constant()
    return evaluate(call.tx, cls._make, call.args[1:], call.kwargs, Rules(proxies=True))


def _enum_member(stock: Any, cls: Variable, args: Any, kwargs: Any) -> Variable:
    """Stock torch has no error for a value that is no member, and before 2.12 finds only the named ones."""
    if not isinstance(cls.value, enum.EnumMeta) or len(args) != 3 or len(args[1]) != 1 or args[2]:
        return stock(*args, **kwargs)
    known = is_plain_enum(cls.value)
    return after_failure(
        lambda: stock(*args), lambda: evaluate(args[0], cls.value, args[1], {}, Rules()) if known else None
    )


def _math(call: calls.Call) -> Variable | None:
    """Stock torch crashes on a domain error, where the program may have a handler."""
    return evaluate(call.tx, call.function, call.args, call.kwargs, Rules())


_CALLEES = (
    *("BuiltinVariable", "GetAttrVariable"),
    *("CallMethodVariable", "BoundBuiltinMethodVariable", "MethodDescriptorVariable"),
)


def apply() -> Iterator[Undo]:
    kinds = torch._dynamo.variables
    for kind in kinds.base.VariableTrackerMeta.all_subclasses:
        if kind.__name__.endswith(_CALLEES) and "call_function" in vars(kind):
            yield wrap(kind, "call_function", _call)
    yield wrap(kinds.SkipFunctionVariable, "call_function", _call_skipped)
    yield wrap(kinds.UserDefinedClassVariable, "call_function", _enum_member)
    sample = collections.namedtuple("sample", "")
    # Until 2.11, torch skips these methods, or traces them and crashes if the tuple leaves the graph.
    take = fall_back if releases.current() > (2, 11) else calls.intercept
    for method in (sample._asdict, sample._replace):
        yield take(method.__code__, _written_in_python)
    yield take(sample._make.__func__.__code__, _make)  # type: ignore[attr-defined]
    for name in ("acos", "asin", "exp", "factorial", "log", "log2", "log10", "pow", "sqrt"):
        yield fall_back(getattr(math, name), _math)


def probe() -> None:
    pattern = re.compile(r"(?P<kind>\w+)\.(?P<depth>\d+)")

    def fn(x: torch.Tensor, name: str) -> Any:
        return x + 1, pattern.match(name).groupdict()  # type: ignore[union-attr]

    assert_compiles(fn, (torch.ones(2), "blocks.3"))


PATCH = Patch(
    id=ID,
    summary="Builtins, operators and methods of strings, patterns and containers that Dynamo leaves out",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
