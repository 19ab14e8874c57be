"""Runs real Python code at trace time, on real copies of Dynamo's symbolic values.

What is known becomes a real value, under the guards that made it known. What is not, such as a tensor in a
list, becomes a `Proxy`, which the real code can move around and whose comparisons and calls are traced.
"""

from __future__ import annotations

import collections
import enum
import fractions
import functools
import inspect
import operator
import pathlib
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from dynamo_polyfills.hooks import guards, tracing, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _objects
from ._tracing import call, entries, is_a, kind_of, no_crash, pack, pinned, throw, unpack

SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, type(...))
_FROZEN = (
    *(re.Pattern, re.Match, fractions.Fraction, inspect.Signature),
    *(pathlib.PurePosixPath, pathlib.PureWindowsPath, pathlib.PosixPath, pathlib.WindowsPath),
)


class Unknown(BaseException):
    """The real code needs a value that only the running graph has. Its own handlers must not catch this."""


@dataclass(frozen=True)
class Rules:
    """What a function tolerates."""

    proxies: bool = False
    """It only moves, compares or calls the items that it gets."""
    callbacks: bool = False
    fixes_sizes: bool = False
    """It is worth a guard on a dynamic size, if the alternative is an error."""
    in_text: bool = False
    """The values are parts of a text that the program reads. Stock torch fixes those sizes too."""
    sets: bool = False
    """Its result does not depend on the order of a set."""
    writes: bool = False
    """It may change its first argument."""


def evaluate(
    tx: Tracer, function: Any, args: Sequence[Variable], kwargs: Mapping[str, Variable], rules: Rules
) -> Variable | None:
    """The result of the real call, or None if that cannot be known."""
    if _keeps_recompiling(tx):
        return None
    mirror = Mirror(tx, rules)
    try:
        given = [mirror.argument(arg) for arg in args]
        options = {name: mirror.argument(arg) for name, arg in kwargs.items()}
        result = _outcome(function, given, options)
        if rules.writes and given:
            mirror.write_back(given[0], args[0])
        if isinstance(result, _Raised):
            if not all(type(arg) in SCALARS for arg in result.error.args):
                raise Unknown
            throw(tx, result.error)
        return mirror.variable(result)
    except Unknown:
        if mirror.has_called:  # Stock torch would trace the callback's side effects a second time.
            variables.decline(f"a callback of {function.__name__} gives a value that only the graph knows.")
        return None


@dataclass
class _Raised:
    error: Exception


def _outcome(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    try:
        result = function(*args, **kwargs)
        return iter(list(result)) if isinstance(result, Iterator) else result
    except torch._dynamo.exc.TorchDynamoException:
        raise
    except Exception as error:
        if any(cls.__name__ in str(error) for cls in (Proxy, Callback)):
            raise Unknown from None
        return _Raised(error)


def _keeps_recompiling(tx: Tracer) -> bool:
    """Each folded value is a guard. If they keep changing, a graph break is better than the limit."""
    return not tracing.forbids_breaks(tx) and tracing.earlier_compiles() >= 4


def is_plain_enum(cls: Any) -> bool:
    """Whether only the standard library's code runs when its members are looked up, combined or printed."""
    if not isinstance(cls, enum.EnumMeta):
        return False
    hooks = [value for base in cls.__mro__ for name, value in vars(base).items() if name.endswith("_")]
    functions = [getattr(hook, "__func__", hook) for hook in hooks]
    return all(each.__module__ in ("enum", "re") for each in functions if inspect.isfunction(each))


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_make") and not cls.__dictoffset__


class Mirror:
    def __init__(self, tx: Tracer, rules: Rules) -> None:
        self.tx, self.rules, self.has_called = tx, rules, False
        self._values: dict[Variable, Any] = {}
        self._variables: dict[int, Variable] = {}

    def argument(self, variable: Variable) -> Any:
        variable = variable.realize()
        if self.rules.callbacks and _is_function(variable):
            return Callback(self, variable)
        return self.value(variable)

    def value(self, variable: Variable) -> Any:
        variable = variable.realize()
        if variable not in self._values:
            try:
                self._values[variable] = found = self._read(variable)
            except Unknown:
                if not self.rules.proxies:
                    raise
                self._values[variable] = found = Proxy(self, variable)
            if type(found) not in SCALARS:
                self._variables[id(found)] = variable
        return self._values[variable]

    def _read(self, variable: Variable) -> Any:
        kind = kind_of(variable) or object
        if is_a(variable, "SymNodeVariable"):
            return self._size(variable)
        if is_a(variable, "StringFormatVariable"):
            parts = Mirror(self.tx, Rules(in_text=True))
            options = {name: parts.value(part) for name, part in variable.sym_kwargs.items()}
            return variable.format_string.format(*map(parts.value, variable.sym_args), **options)
        if kind in (*SCALARS, range, slice) and variable.is_python_constant():
            return variable.as_python_constant()
        if kind is torch.Size:
            return kind(map(self._read, unpack(self.tx, variable)))
        if kind in (list, tuple):
            return kind(map(self.value, unpack(self.tx, variable)))
        if kind in (set, frozenset) and self.rules.sets:
            return kind(map(self.value, unpack(self.tx, variable)))
        if kind is collections.deque:
            limit = self.value(variable.maxlen) if hasattr(variable, "maxlen") else None
            return kind(map(self.value, unpack(self.tx, variable)), limit)
        if kind in (dict, collections.OrderedDict):
            return kind(self._entries(variable))
        if "dv_dict" in vars(variable) and hasattr(variable, "kv"):
            return getattr(dict(self._entries(variable.dv_dict)), variable.kv)()
        if is_named_tuple(kind):
            return tuple.__new__(kind, map(self.value, unpack(self.tx, variable)))
        return self._frozen(variable)

    def _entries(self, mapping: Variable) -> list[tuple[Any, Any]]:
        return [(self.value(key), self.value(item)) for key, item in entries(self.tx, mapping)]

    def _size(self, variable: Variable) -> Any:
        node = getattr(variable.sym_num, "node", None)
        wanted = self.rules.in_text or (self.rules.fixes_sizes and tracing.forbids_breaks(self.tx))
        if not wanted or not (node is None or node.has_hint()):
            raise Unknown
        return variables.known(variable)

    def _frozen(self, variable: Variable) -> Any:
        value = vars(variable).get("value")
        is_frozen = type(value) in _FROZEN or is_plain_enum(type(value)) or is_plain_enum(value)
        if not is_frozen or _objects.is_new(variable):
            raise Unknown
        if _objects.is_instance(variable) and variable.source is not None:
            variables.pin(self.tx, value)  # While it lives, no other object can take its id.
            guards.install(variable.source, "ID_MATCH")
        return value

    def variable(self, value: Any) -> Variable:
        kind = type(value)
        if isinstance(value, Proxy):
            return value._variable
        if id(value) in self._variables:
            return self._variables[id(value)]
        if kind in SCALARS:
            return variables.constant(value)
        if kind in (list, tuple, set, frozenset):
            return pack(self.tx, kind, [self.variable(item) for item in value])
        if kind in (dict, collections.OrderedDict):
            return pack(self.tx, kind, [tuple(map(self.variable, pair)) for pair in value.items()])
        if is_named_tuple(kind):
            return call(self.tx, kind, *map(self.variable, value))
        if kind is type(iter([])):
            return call(self.tx, iter, self.variable(list(value)))
        if kind is range:
            return call(self.tx, range, *map(variables.constant, (value.start, value.stop, value.step)))
        if kind is re.Match:
            misc = torch._dynamo.variables.misc
            constant = getattr(misc, "ConstantRegexMatchVariable", misc.ConstantLikeVariable)
            return constant(value, source=variables.pin(self.tx, value))
        if kind in _FROZEN or isinstance(value, enum.Enum):
            return pinned(self.tx, value)
        raise Unknown

    def write_back(self, value: Any, target: Variable) -> None:
        """Make a container in the trace hold what its real copy holds now."""
        if type(value) in (list, collections.deque):
            method, contents = "extend", self.variable(tuple(value))
        elif type(value) in (set, dict, collections.OrderedDict):
            method, contents = "update", self.variable(value.copy())
        else:
            return
        with no_crash(f"a change of this {type(value).__name__}"):
            target.call_method(self.tx, "clear", [], {})
            target.call_method(self.tx, method, [contents], {})

    def trace(self, function: Variable, *args: Any, **kwargs: Any) -> Variable:
        with no_crash("a callback"):
            options = {name: self.variable(arg) for name, arg in kwargs.items()}
            return function.call_function(self.tx, [self.variable(arg) for arg in args], options).realize()

    def truth(self, variable: Variable) -> bool:
        if is_a(variable, "TensorVariable"):
            raise Unknown
        if not is_a(variable, "SymNodeVariable"):
            variable = call(self.tx, bool, variable)
        if is_a(variable, "SymNodeVariable") and variable.sym_num.node.has_hint():
            return bool(variable.sym_num)  # A guard on the comparison, not on the sizes.
        if not variable.is_python_constant():
            raise Unknown
        return bool(variable.as_python_constant())


def _is_function(variable: Variable) -> bool:
    kind = kind_of(variable) or object
    known = ("BaseUserFunctionVariable", "FunctoolsPartialVariable", "PolyfilledFunctionVariable")
    if is_a(variable, *known) or type(variable).__name__.endswith("BuiltinVariable"):
        return True
    return kind in (types.MethodType, types.BuiltinFunctionType, functools.partial)


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[[Proxy, Any], bool]:
    def method(self: Proxy, other: Any) -> bool:
        mirror = self._mirror
        return mirror.truth(mirror.trace(variables.build(mirror.tx, compare), self, other))

    return method


def _unknown(*args: Any) -> Any:
    raise Unknown


class Proxy:
    def __init__(self, mirror: Mirror, variable: Variable) -> None:
        self._mirror, self._variable = mirror, variable

    def __bool__(self) -> bool:
        return self._mirror.truth(self._variable)

    __eq__: Any = _comparison(operator.eq)
    __ne__: Any = _comparison(operator.ne)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))
    __hash__ = __repr__ = __iter__ = __len__ = __index__ = __getitem__ = __getattr__ = _unknown


class Callback(Proxy):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._mirror.has_called = True
        return self._mirror.value(self._mirror.trace(self._variable, *args, **kwargs))

    def __bool__(self) -> bool:
        return True
