"""Runs the stretch of a frame between a marker and its `<join>`, as often as asked."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from ._graph import decline, notes
from ._region import VALUE, note_raise
from ._structure import Nothing

_POSITION = ("instruction_pointer", "current_instruction", "lineno")


class Span:
    """Made during the call of the opening marker. `keep` names the variables live at the end."""

    def __init__(self, tx: Tracer, number: int, keep: Collection[str] | None) -> None:
        self.tx, self.number, self.keep = tx, number, keep
        self.site: Hashable = (tx.f_code, number)
        self.start = self.end = position(self.tx)
        self.arrived: list[Variable] | None = None

    def run(self, answer: bool) -> None:
        """Trace on as if the opening marker had returned `answer`. The `<join>`'s value goes to `VALUE`."""
        tx, self.arrived = self.tx, None
        tx.push(variables.constant(answer))
        notes(tx).spans.append(self)
        try:
            with stopping_at(tx, innermost_handler(tx)):
                while self.arrived is None:
                    if not tx.step():
                        decline(
                            "a data-dependent branch or loop yields. Collect the values in a tensor instead."
                        )
        except torch._dynamo.exc.ObservedException as raised:
            note_raise(raised)
            self.rewind()
            raise
        finally:
            notes(tx).spans.pop()
        tx.pop()
        self.end = position(self.tx)
        self.rewind()
        if self.keep is not None:
            forget_all_but(tx, self.keep)
        if self.arrived:
            VALUE.write(tx, self.arrived[0])

    def rewind(self) -> None:
        move(self.tx, self.start)

    def skip(self) -> Variable:
        """Go on after the `<join>`. Returns what the opening marker must return in its place."""
        move(self.tx, self.end)
        return self.tx.symbolic_locals.pop(VALUE.name, None) or variables.constant(None)


def position(tx: Tracer) -> Any:
    return [getattr(tx, name) for name in _POSITION], list(tx.stack), list(tx.block_stack)


def move(tx: Tracer, to: Any) -> None:
    """Put a frame back at an earlier `position`."""
    values, tx.stack[:], tx.block_stack[:] = to
    for name, value in zip(_POSITION, values, strict=True):
        setattr(tx, name, value)
    tx.output.tracing_context.set_current_loc(tx.f_code.co_filename, tx.lineno, tx.f_code.co_name)


@contextlib.contextmanager
def stopping_at(tx: Tracer, handler: Any) -> Iterator[None]:
    """An exception that would reach this `innermost_handler` leaves `tx.step()` instead."""

    def exception_handler(raised: Exception) -> None:
        if innermost_handler(tx) is handler:
            raise raised
        type(tx).exception_handler(tx, raised)

    outer, tx.exception_handler = vars(tx).get("exception_handler"), exception_handler
    try:
        yield
    finally:
        del tx.exception_handler
        if outer is not None:
            tx.exception_handler = outer


def innermost_handler(tx: Tracer) -> Any:
    """Identifies that of the current instruction."""
    if sys.version_info < (3, 11):
        return tx.block_stack[-1] if tx.block_stack else None
    entry = tx.current_instruction.exn_tab_entry
    return entry and entry.target


def forget_all_but(tx: Tracer, keep: Collection[str]) -> None:
    """Mark the other variables as never read again. Cells and private names are not analysed."""
    code = tx.f_code
    for name in code.co_varnames:
        is_dead = name not in keep and name not in code.co_cellvars and "__" not in name
        if is_dead and name.isidentifier() and not isinstance(tx.symbolic_locals.get(name), Nothing):
            tx.symbolic_locals[name] = Nothing()
