"""Reading bytecode, and taking over Dynamo's handlers for single instructions."""

from __future__ import annotations

import dis
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..patch import Undo
from .attributes import combine
from .variables import Tracer, Variable

Handler = Callable[[Callable[[], None], Tracer, Any], None]
"""Takes stock's handling of the instruction, the tracer and the instruction."""


FORMATS = ["FORMAT_VALUE", "FORMAT_SIMPLE", "FORMAT_WITH_SPEC"]


def of(code: types.CodeType) -> Iterator[dis.Instruction]:
    """The instructions of a function and of those defined in it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from of(constant)


def format_flags(instruction: Any) -> tuple[bool, bool]:
    """For one of `FORMATS`: whether a spec lies on top of the value, and whether the value is converted."""
    flags = instruction.arg or 4 * (instruction.opname == "FORMAT_WITH_SPEC")
    return bool(flags & 4), bool(flags & 3)


def format_field(spec: Variable, flags: int) -> str:
    """The field of a format string that does what Dynamo's `_format_value(spec, flags)` is asked to."""
    return "{" + ("", "!s", "!r", "!a")[flags & 3] + ":" + spec.as_python_constant() + "}"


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
