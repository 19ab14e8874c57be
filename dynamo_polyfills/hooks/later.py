"""The variable for the result of an effect. Importing this module imports Dynamo."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Any, NoReturn

from torch._dynamo import symbolic_convert
from torch._dynamo.variables import ConstDictVariable, VariableTracker, misc
from torch.utils._pytree import tree_leaves

from ..patch import Undo
from . import calls, effects, instructions, recipes, variables
from .attributes import put, wrap
from .variables import Tracer, Variable


class Later(VariableTracker):
    """An immutable value that exists only once the effects have run, such as the time.

    It can be returned, stored, formatted, computed with and passed to effects. The trace cannot look at it.
    """

    _nonvar_fields = {"recipe", "kind", *VariableTracker._nonvar_fields}

    def __init__(self, recipe: recipes.Recipe, kind: type | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.recipe, self.kind = recipe, kind

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        variables.decline(
            "this value comes from a side effect, such as reading a clock, and is known only after the graph "
            "has run. Return it, or get it before the call and pass it in."
        )

    # Later releases answer `bool`, `len` and `hash` from the type alone, so the type is withheld as well.
    python_type = as_proxy = unpack_var_sequence = call_hasattr = call_obj_hasattr = refuse
    nb_bool_impl = hash_impl = tp_hash_impl = refuse

    def reconstruct(self, codegen: Any) -> None:
        effects.ledger(codegen.tx).load(codegen, self.recipe)

    def attribute(self, tx: Tracer, name: str) -> Variable:
        return Later(recipes.call(operator.attrgetter(name), self.recipe))

    def call_function(self, tx: Tracer, args: Any, kwargs: Any) -> Variable:
        return Later(recipes.of_call(tx, lambda method, /, *a, **k: method(*a, **k), [self, *args], kwargs))

    var_getattr = tp_getattro_impl = attribute


def _is_instance(call: calls.Call) -> Variable | None:
    if len(call.args) != 2 or type(call.args[0]) is not Later or not call.args[1].is_python_constant():
        return None
    value, kinds = call.args[0], call.args[1].as_python_constant()
    if value.kind is not None:
        return variables.constant(issubclass(value.kind, kinds))
    # `Module.__setattr__` asks this, and a result that has no known type is still a plain value.
    is_torchs = all(kind.__module__.startswith("torch") for kind in tree_leaves(kinds))
    return variables.constant(False) if is_torchs else value.refuse()


def _identity(stock: Any, tx: Tracer, args: list[Variable], kwargs: Any) -> Variable:
    for value in args:
        if type(value) is Later and value.kind is None:
            value.refuse()
    return stock(tx, args, kwargs)


def _key(stock: Any, _: Any, args: Any, kwargs: Any) -> Variable:
    if len(args) > 2 and args[2] and type(args[2][0]) is Later:
        args[2][0].refuse()
    return stock(*args, **kwargs)


def _field(stock: Any, tx: Tracer, args: Any, kwargs: Any) -> None:
    if type(tx.stack[-1]) is not Later:
        return stock(*args, **kwargs)
    spec, flags = args
    field = instructions.format_field(spec, flags)
    tx.stack[-1] = misc.StringFormatVariable(field, [tx.stack[-1]], {})


def protect() -> Iterator[Undo]:
    """Where Dynamo would take an unknown value to be unlike any other, make it ask the `Later`."""
    yield calls.intercept(isinstance, _is_instance, lazy=True)
    yield wrap(ConstDictVariable, "call_method", _key)
    table = symbolic_convert.compare_op_handlers
    for name in ("is", "is not"):
        yield put(table, name, functools.partial(_identity, table[name]))
    if hasattr(symbolic_convert.InstructionTranslatorBase, "_format_value"):
        yield wrap(symbolic_convert.InstructionTranslatorBase, "_format_value", _field)
