"""Dynamo's handlers for single instructions."""

from __future__ import annotations

import dis
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks.attributes import combine
from dynamo_polyfills.hooks.variables import Tracer
from dynamo_polyfills.patch import Undo

Handler = Callable[[Callable[[], None], Tracer, Any], None]
"""Takes stock's handling of the instruction, the tracer and the instruction."""


def handle(names: list[str], handler: Handler) -> Undo:
    """Take over those of the named instructions that this Python has."""

    def steps() -> Iterator[Undo]:
        pending = [torch._dynamo.symbolic_convert.InstructionTranslatorBase]
        while pending:
            tracer = pending.pop()
            pending += tracer.__subclasses__()
            for name in names:
                if dis.opmap.get(name, 256) < 256:
                    yield _replace(tracer.dispatch_table, dis.opmap[name], handler)

    return combine(steps())


def _replace(table: list[Any], opcode: int, handler: Handler) -> Undo:
    stock, active = table[opcode], True

    def entry(tx: Tracer, instruction: Any) -> None:
        if active:
            handler(lambda: stock(tx, instruction), tx, instruction)
        else:
            stock(tx, instruction)

    def undo() -> None:
        nonlocal active
        active = False
        if table[opcode] is entry:
            table[opcode] = stock

    table[opcode] = entry
    return undo
