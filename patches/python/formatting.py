"""`f"{rows:03d}"` crashes on a dynamic size, `repr(x.shape)` stops the trace, and `format` ignores its spec.

Such text is put together after the graph has run, so it costs no recompile unless the program reads it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import calls, instructions, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from . import _texts
from ._mirror import SCALARS, Rules, evaluate
from ._tracing import entries, fall_back, is_a, kind_of, pack, unpack

ID = "python.formatting"
_WITH_SPEC = "{:{}}"
_CONVERSIONS = {str: "{!s}", repr: "{!r}", ascii: "{!a}"}


def _text(template: str, *parts: Variable) -> Variable:
    return torch._dynamo.variables.StringFormatVariable(template, list(parts), {})


def _snapshot(tx: Tracer, value: Variable) -> Variable | None:
    """A private copy of nested sizes and constants, since the program may go on to change the original."""
    value = value.realize()
    kind = kind_of(value)
    if is_a(value, "SymNodeVariable", "SizeVariable", "StringFormatVariable") or kind in SCALARS:
        return value
    if kind is dict:
        pairs = [(_snapshot(tx, key), _snapshot(tx, item)) for key, item in entries(tx, value)]
        return None if any(part is None for pair in pairs for part in pair) else pack(tx, dict, pairs)
    if kind in (list, tuple):
        items = [_snapshot(tx, item) for item in unpack(tx, value)]
        return None if any(item is None for item in items) else pack(tx, kind, items)
    return None


def _convert(made: calls.Call) -> Variable | None:
    value = _snapshot(made.tx, made.args[0]) if len(made.args) == 1 and not made.kwargs else None
    return None if value is None else _text(_CONVERSIONS[made.function], value)


def _format(made: calls.Call) -> Variable | None:
    """Stock torch takes the value for a template and the spec for its argument."""
    if made.kwargs or not 1 <= len(made.args) <= 2:
        return None
    if (folded := evaluate(made.tx, format, made.args, {}, Rules())) is not None:
        return folded
    value, spec = (*made.args, variables.constant(""))[:2]
    if not is_a(value, "SymNodeVariable"):
        variables.decline("`format` is traced for constants and sizes only. Use an f-string.")
    return _text(_WITH_SPEC, value, spec)


def _percent(made: calls.Call) -> Variable | None:
    """Stock torch takes `"%d" % size` for arithmetic."""
    if len(made.args) != 2:
        return None
    template, values = made.args[0], made.args[1].unwrap()
    parts = values.items if is_a(values, "TupleVariable") else [values]
    if any(is_a(part.unwrap(), "SymNodeVariable") for part in parts) and kind_of(template.realize()) is str:
        return evaluate(made.tx, operator.mod, made.args, {}, Rules(fixes_sizes=True))
    return None


def _stock_is_right(size: Variable, spec: str) -> bool:
    """Stock torch fixes the size and formats its digits as a string."""
    node = getattr(size.sym_num, "node", None)
    if node is not None and not node.has_hint():
        return False
    hint = size.sym_num if node is None else node.hint
    try:
        return format(str(hint), spec) == format(hint, spec)
    except ValueError:
        return False


def _format_instruction(stock: Callable[[], None], tx: Tracer, instruction: Any) -> None:
    has_spec, converts = instructions.format_flags(instruction)
    value = tx.stack[-2 if has_spec else -1]
    if converts or not isinstance(value, torch._dynamo.variables.SymNodeVariable):
        return stock()
    value = value.realize()
    spec = tx.stack[-1].realize() if has_spec else variables.constant("")
    if not spec.is_python_constant() or _stock_is_right(value, spec.as_python_constant()):
        return stock()
    activity.fired(ID)
    tx.popn(2 if has_spec else 1)
    tx.push(_text(_WITH_SPEC, value, spec))


def apply() -> Iterator[Undo]:
    for conversion in _CONVERSIONS:
        yield fall_back(conversion, _convert)
    yield calls.intercept(format, _format)
    yield calls.intercept(operator.mod, _percent, lazy=True)
    yield from _texts.protect()
    yield instructions.handle(instructions.FORMATS, _format_instruction)


def probe() -> None:
    inputs = [(torch.ones(rows),) for rows in (3, 5)]
    assert_compiles(
        lambda x: (x + 1, f"{x.shape[0]:03d} {x.shape=}", format(0.25, ".1f")), *inputs, dynamic=True
    )


PATCH = Patch(
    id=ID,
    summary="Format specs, `repr` and `str` on dynamic sizes, and the `format` builtin",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
    mends="compiled",
)
