"""`flag is False`, where the graph computes the flag. Dynamo takes it for some other object than a bool."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..patch import Undo
from . import instructions, variables
from .attributes import shared
from .variables import Tracer, Variable


@shared
def install() -> Iterator[Undo]:
    yield instructions.handle(["IS_OP"], _is)


def _is(stock: Callable[[], None], tx: Tracer, instruction: Any) -> None:
    if (answer := identity(tx, *tx.stack[-2:], negate=bool(instruction.argval))) is None:
        return stock()
    tx.stack[-2:] = [answer]


def identity(tx: Tracer, first: Variable, second: Variable, *, negate: bool) -> Variable | None:
    """`first is second`, if both are bools and one depends on data."""
    kind = torch._dynamo.variables.SymNodeVariable
    symbolic = [each.sym_num for each in (first, second) if each.is_realized() and isinstance(each, kind)]
    if not any(isinstance(each, torch.SymBool) and each.node.hint is None for each in symbolic):
        return None
    pair = [first.realize(), second.realize()]
    if not all(_is_bool(value) for value in pair):
        return None
    # As tensors, since torch's symbols take `not s > 0` for `s <= 0`, which is wrong for NaN.
    options = {"dtype": variables.constant(torch.bool), "device": variables.constant("cpu")}
    flags = [variables.emit(tx, torch.scalar_tensor, [value], options) for value in pair]
    return variables.emit(tx, operator.ne if negate else operator.eq, flags).call_method(tx, "item", [], {})


def _is_bool(value: Variable) -> bool:
    return isinstance(vars(value).get("sym_num", vars(value).get("value")), (bool, torch.SymBool))
