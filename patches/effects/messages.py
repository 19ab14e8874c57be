"""`"loss %.2f" % loss`, `str(x)` and arithmetic on a clock's readings stop a trace.

Their results are needed only by effects and callers, so they are computed after the graph, where used.
"""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, effects, objects, recipes, variables
from dynamo_polyfills.hooks.attributes import put, wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_FUNCTIONS = (
    *(getattr(operator, name) for name in (*_ARITHMETIC, *_COMPARISONS.values(), "neg", "getitem")),
    *(getattr(operator, f"i{name}") for name in _ARITHMETIC),
    *(str, repr, format, int, float, round, abs, min, max, divmod),
)


def _compute(call: calls.Call) -> Variable | None:
    from dynamo_polyfills.hooks.later import Later

    if any(type(arg) is Later for arg in call.args):
        kinds = [recipes.kind_of(arg) for arg in call.args]
        if any(issubclass(kind, (torch.Tensor, list)) for kind in kinds[: 1 if kinds[0] is str else None]):
            return None
        kind = _result(call, kinds)
    elif _is_message(call) and not variables.is_export(call.tx):
        kind = str
    else:
        return None
    return effects.later(call.tx, recipes.of_call(call.tx, call.function, call.args, call.kwargs), kind)


def _result(call: calls.Call, kinds: list[type]) -> type | None:
    if call.function in (str, repr, format) or (kinds[0] is str and call.function in _JOINERS):
        return str
    if call.function in (int, float):
        return call.function
    is_arithmetic = call.function.__name__.removeprefix("i") in _ARITHMETIC[:-1]
    return float if is_arithmetic and float in kinds and {*kinds} <= {int, float} else None


_JOINERS = (operator.add, operator.iadd, operator.mod, operator.imod)


def _is_message(call: calls.Call) -> bool:
    """Whether the call makes text of a tensor's values."""
    kinds = torch._dynamo.variables
    if not call.args or call.function not in (str, repr, format, *_JOINERS):
        return False
    first, last = call.args[0], call.args[-1]
    if call.function in (operator.add, operator.iadd):
        return any(type(arg) is kinds.misc.StringFormatVariable and _has_values(arg) for arg in call.args)
    if call.function in _JOINERS:
        return recipes.kind_of(first) is str and _has_values(last)
    return _has_values(first)


def _has_values(variable: Variable) -> bool:
    from dynamo_polyfills.hooks.later import Later

    kinds = torch._dynamo.variables
    if objects.is_lazy(variable):
        return isinstance(objects.behind(variable), torch.Tensor)
    if (number := recipes.field_of(variable)) is not None:
        return _has_values(number[1])
    variable = variable.realize()
    if isinstance(variable, kinds.SymNodeVariable):
        return bool(torch.fx.experimental.symbolic_shapes.free_unbacked_symbols(variable.sym_num))
    if isinstance(variable, kinds.misc.StringFormatVariable):
        return any(map(_has_values, (*variable.sym_args, *variable.sym_kwargs.values())))
    if type(variable) in (kinds.TupleVariable, kinds.ListVariable):
        return any(map(_has_values, variable.items))
    if type(variable) is kinds.ConstDictVariable:
        return any(map(_has_values, variable.items.values()))
    return isinstance(variable, (kinds.TensorVariable, Later))


def _attribute(stock: Any, tx: Tracer, args: Any, kwargs: Any) -> None:
    """The methods of such a text, and `join` on any."""
    from dynamo_polyfills.hooks.stand_ins import Method

    kinds, owner, name = torch._dynamo.variables, tx.stack[-1], getattr(args[0], "argval", args[0])
    if type(owner) is kinds.misc.StringFormatVariable and _has_values(owner) and not variables.is_export(tx):
        tx.stack[-1] = effects.later(tx, recipes.snapshot(tx, owner), str)
    stock(*args, **kwargs)
    if name == "join" and issubclass(type(owner), kinds.ConstantVariable) and not variables.is_export(tx):
        tx.stack[-1] = Method(owner, name, functools.partial(_join, owner, tx.stack[-1]))


def _join(glue: Variable, stock: Variable, tx: Tracer, args: list[Variable], kwargs: Any) -> Variable:
    if len(args) == 1 and not kwargs and type(glue.value) is str:
        args = [variables.build(tx, list).call_function(tx, args, {})]
        if _has_values(args[0]):
            return effects.later(tx, recipes.of_call(tx, glue.value.join, args), str)
    return stock.call_function(tx, args, kwargs)


def apply() -> Iterator[Undo]:
    yield effects.install()
    for function in _FUNCTIONS:
        yield calls.intercept(function, _compute, lazy=True)
    yield wrap(torch._dynamo.symbolic_convert.InstructionTranslatorBase, "_load_attr", _attribute)
    # This table holds methods that were bound at import, before `intercept` wrapped them.
    table = torch._dynamo.symbolic_convert.compare_op_handlers
    for sign in _COMPARISONS:
        if type(table[sign]) is types.MethodType:
            yield put(table, sign, table[sign].__self__.call_function)


def probe() -> None:
    assert_compiles(lambda x: (x + 1, "sum " + str(x.sum())), (torch.ones(2),), (torch.zeros(2),))


PATCH = Patch(
    id="effects.messages",
    summary="Build text from tensors, and compute with the results of effects",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
