"""`math.isnan(loss.item())` and `math.exp(loss)` stop a trace, and `v != v` is folded to False.

Each becomes a part of the graph, so that one graph serves every value.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import calls, fixes, instructions, retry, tensors, tracing, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

_TESTS = ("isnan", "isinf", "isfinite")
_ROUNDINGS = ("ceil", "floor", "trunc")
_ANGLES = [f"{arc}{name}{h}" for arc in ("", "a") for name in ("sin", "cos", "tan") for h in ("", "h")]
_REAL = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "sqrt", "cbrt", "hypot", "atan2"),
    *("erf", "erfc", "gamma", "lgamma", "fabs", "fmod", "copysign", "isclose", *_ANGLES),
)
_SUMMARY = "computing `math` functions of tensor values in the graph"


def _is_unknown(value: Variable) -> bool:
    """Whether it is a number that only the graph knows, or a tensor that stands for one."""
    if isinstance(value, torch._dynamo.variables.SymNodeVariable):
        return bool(torch.fx.experimental.symbolic_shapes.free_unbacked_symbols(value.realize().sym_num))
    if not tensors.is_tensor(value):
        return False
    fake = variables.example(value)
    return all(type(size) is int and size == 1 for size in fake.shape) and not fake.is_complex()


def _is_float(value: Variable) -> bool:
    return _is_unknown(value) and value.python_type() is float


def _call(call: calls.Call) -> Variable | None:
    name, tx, given = call.function.__name__, call.tx, [*call.args, *call.kwargs.values()]
    if not any(_is_unknown(arg) for arg in given) or (variables.is_export(tx) and name in _REAL):
        return None
    if (name in _ROUNDINGS and not tensors.is_tensor(given[0])) or not fixes.once_stock_fails(_SUMMARY):
        return None
    from . import _math

    if name in _REAL:
        twin: Any = _math.checked if tracing.may_be_caught(tx) else _math.compute
    else:
        twin = _math.test if name in _TESTS else _math.rounded
    return variables.inline(tx, twin, [variables.constant(name), *call.args], call.kwargs)


def _numpy(stock: Any, _: Any, args: Any, kwargs: Any) -> Variable:
    """NumPy takes a lone Python float as a double, which Dynamo can hold as a tensor."""
    if len(args) == 3 and len(args[1]) == 1 and _is_float(args[1][0]) and fixes.once_stock_fails(_SUMMARY):
        from . import _math

        activity.fired(PATCH.id)
        args = (args[0], [variables.inline(args[0], _math.as_tensor, args[1])], args[2])
    return stock(*args, **kwargs)


def _compare(stock: Callable[[], None], tx: Tracer, instruction: Any) -> None:
    """Only NaN differs from itself, and torch's symbols know no NaN."""
    value = tx.stack[-1]
    if value is not tx.stack[-2] or instruction.argval not in ("==", "!=") or not _is_float(value):
        return stock()
    from . import _math

    activity.fired(PATCH.id)
    tx.popn(2)
    tx.push(variables.inline(tx, _math.is_itself, [value, variables.constant(instruction.argval == "==")]))


def apply() -> Iterator[Undo]:
    yield retry.driver()
    for name in (*_TESTS, *_ROUNDINGS, *_REAL):
        if hasattr(math, name):
            yield calls.intercept(getattr(math, name), _call, lazy=True)
    yield wrap(torch._dynamo.variables.NumpyVariable, "call_function", _numpy)
    yield instructions.handle(["COMPARE_OP"], _compare)


def probe() -> None:
    def program(x: torch.Tensor) -> Any:
        return x * math.log(x.sum()), math.exp(x.mean().item())

    assert_compiles(program, (torch.ones(2),), (torch.full((2,), 3.0),))


PATCH = Patch(
    id="torch_api.math_functions",
    summary="Give a tensor or its `.item()` to `math.isnan`, `exp`, `log` and the like",
    torch="2.6-2.16",
    apply=apply,
    probe=probe,
    mends="compiled",
)
