"""Takes an exception that leaves an arm through the `finally` and `except` clauses around the branch.

They are traced as the end of that arm, so what they restore or log counts. None of them may stop it.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import NoReturn

from torch._dynamo import variables as kinds
from torch._dynamo.exc import ObservedException

from dynamo_polyfills import releases
from dynamo_polyfills.hooks import tracing, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from ._graph import decline, line
from ._region import note_raise
from ._span import move, position, stopping_at


def handling_frames(tx: Tracer) -> list[Tracer]:
    """Those in which code of the user's would see an exception from here, innermost first."""
    return [
        frame
        for frame in reversed(tx.output._current_tx)
        if len(tracing.handlers(frame)) > sum(map(_is_torchs_exit, frame.stack))
    ]


def _is_torchs_exit(value: Variable) -> bool:
    is_exit = type(value).__name__ == "WithExitFunctionVariable"
    return is_exit and not isinstance(value.ctx, kinds.UserDefinedObjectVariable)


def unwind(tx: Tracer, raised: ObservedException) -> ObservedException:
    """The exception that would leave the compiled function."""
    where = note_raise(raised) or (tx.f_code.co_filename, tx.lineno, tx.f_code.co_name)
    for frame in handling_frames(tx):
        if not _can_be_rewound(frame):
            _refuse(frame, where)
        with _visit(frame):
            try:
                frame.exception_handler(raised)
                while not _ends_handling(frame) and frame.step():
                    pass
            except ObservedException as leaving:
                raised = leaving
            else:
                _refuse(frame, where)
    vars(raised)["raised_at"] = where
    return raised


def _can_be_rewound(frame: Tracer) -> bool:
    """Dynamo's record of a generator, a user's context manager or an exception being handled cannot."""
    has_own_block = tracing.handlers(frame).count("with") > sum(map(_is_torchs_exit, frame.stack))
    is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
    return releases.current() >= (2, 7) and not (has_own_block or is_generator or len(frame.exn_vt_stack))


def _ends_handling(frame: Tracer) -> bool:
    """Whether the next instruction drops the exception, and not just to raise it again."""
    following = [step.opname for step in frame.instructions[frame.instruction_pointer :][:2]]
    return following[0] == "POP_EXCEPT" and following[1] != "RERAISE"


def _refuse(frame: Tracer, where: tuple[str, int, str]) -> NoReturn:
    decline(
        f"the `raise` at {where[0]}:{where[1]} depends on tensor values, and the `try` or `with` around "
        f"{line(frame)} would have to handle it while the graph runs. Move the check out of that block."
    )


@contextlib.contextmanager
def _visit(frame: Tracer) -> Iterator[None]:
    """Make a frame the innermost one, whose exception ends its trace, and then put it back as it was."""
    frames = frame.output._current_tx
    stack, start, names = list(frames), position(frame), dict(frame.symbolic_locals)
    del frames[frames.index(frame) + 1 :]
    # Torch's own blocks stay open for the other arm. The compiled function closes them when it raises.
    stay_open = kinds.LambdaVariable(lambda *_: variables.constant(None))
    frame.stack[:] = [stay_open if _is_torchs_exit(value) else value for value in frame.stack]
    try:
        with stopping_at(frame, None):
            yield
    finally:
        move(frame, start)
        frame.symbolic_locals.clear()
        frame.symbolic_locals.update(names)
        frames[:] = stack
