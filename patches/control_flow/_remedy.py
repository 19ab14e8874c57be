"""Decides what to try next after a failed attempt."""

from __future__ import annotations

import itertools
import operator
import traceback
from collections.abc import Iterator
from types import CodeType, FunctionType

import torch

from dynamo_polyfills.hooks import calls, retry, tracing
from dynamo_polyfills.hooks.attributes import shared
from dynamo_polyfills.patch import Undo

_DEPENDS_ON_DATA = (
    "Data-dependent",
    "data-dependent",
    "data dependent",
    "Dynamic control flow",
    "GuardOnDataDependentSymNode",
    "generic_jump",
)
_TESTS_OR_ITERATES = ("POP_JUMP", "JUMP_IF", "FOR_ITER", "GET_ITER", "CONTAINS_OP", "UNARY_NOT", "TO_BOOL")


@shared
def follow_ups() -> Iterator[Undo]:
    yield retry.register(_follow_up, rank=-10)


def _follow_up(failure: retry.Failure) -> retry.Fix | None:
    """After an attempt with rewritten code: the plan that it asked for, or the reason that it stopped."""
    if not failure.tried:
        return None
    from ._graph import ALIGN_GRADIENTS, Notes, Replan

    for error in retry.chain(failure.error):
        if isinstance(error, Replan):
            return error.fix
    if failure.mentions("BackendCompilerFailed") and (
        failure.mentions("stride", "storage_offset")
        or failure.calls_of("_bound_stride")
        or failure.calls_of("_check_alias_and_mutation")
    ):
        if ALIGN_GRADIENTS not in failure.tried and any(fix.code for fix in failure.fixes):
            return retry.Fix(ALIGN_GRADIENTS, "giving the arms' gradients one layout")
    for frame in failure.frames[:1]:
        unbound = getattr(tracing.notes_if_any(frame.tracer, Notes), "unbound", {})
        name = "cell" if frame.opname == "LOAD_DEREF" else frame.tracer.current_instruction.argval
        if frame.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and name in unbound:
            failure.notes.append(
                f"It is read here, but {unbound[name]}. Give it one type and shape on every path."
            )
    return None


def convert(failure: retry.Failure) -> retry.Fix | None:
    is_declined = failure.mentions("dynamo-polyfills declined") and not failure.mentions(
        "data-dependent text"
    )
    if is_declined or not (suspects := _suspects(failure)):
        return None
    from . import _session, _source
    from ._graph import Notes
    from ._rewrite import Unconvertible

    if failure.mentions(*_DEPENDS_ON_DATA) and (function := _torch_function(failure)) is not None:
        return _trace_into(function)
    if _is_a_call_of_torch(failure):
        suspects = []  # No rewriting of the Python around an operator tells it more about its operands.
    for code in (code for code in suspects if not _source.is_converted(code)):
        name = f"`{code.co_name}` ({code.co_filename}:{code.co_firstlineno})"
        try:
            twin = _source.convert(code)
        except Unconvertible as reason:
            failure.notes.append(f"{name} is not converted because {reason}.")
            continue
        if twin is not None:
            return retry.Fix((code, code.co_filename), f"converting {name}", _session.changes, (code, twin))
    noted = tracing.notes_if_any(failure.frames[0].tracer, Notes)
    if noted and noted.has_conditions and failure.mentions("Could not guard"):
        from ._region import ISOLATE_ALL

        return retry.Fix(ISOLATE_ALL, "telling each branch what its condition implies")
    return None


def _is_a_call_of_torch(failure: retry.Failure) -> bool:
    if (node := failure.operator()) is None or not failure.frames[0].opname.startswith("CALL"):
        return False
    home = getattr(node.target, "__module__", None) or ""
    return not _feeds_a_loop(failure.frames[0]) and (node.op == "call_method" or home.startswith("torch"))


def _suspects(failure: retry.Failure) -> list[CodeType]:
    """The functions whose control flow may be what failed."""
    found: list[int] = []
    for depth, frame in enumerate(failure.frames):
        instruction = frame.tracer.current_instruction
        is_subscript = frame.opname == "BINARY_SUBSCR" or getattr(instruction, "argrepr", "") == "[]"
        into_modules = (
            depth and failure.frames[depth - 1].code.co_filename == torch.nn.modules.container.__file__
        )
        if is_subscript and into_modules:
            found.insert(0, depth)
        elif not depth and (
            failure.mentions(*_DEPENDS_ON_DATA) or frame.opname.startswith(_TESTS_OR_ITERATES)
        ):
            found.append(depth)
        elif not depth and (
            is_subscript
            or _feeds_a_loop(frame)
            or failure.mentions("bool(", ": bool", "`bool`", "builtin: bool")
        ):
            found.append(depth)
    # A comprehension has no definition of its own, and is rewritten with the function around it.
    named = [[f.code for f in failure.frames[depth:] if not _is_comprehension(f.code)] for depth in found]
    # The rewritten subscript calls `operator.getitem`, whose Python version later releases trace.
    return [codes[0] for codes in named if codes and codes[0].co_filename != operator.__file__]


def _is_comprehension(code: CodeType) -> bool:
    return code.co_name.startswith("<") and code.co_name != "<lambda>"


def _feeds_a_loop(frame: retry.Frame) -> bool:
    """Whether the failed call is the `range` or the like in a `for` statement."""
    following = frame.tracer.instructions[frame.tracer.indexof[frame.tracer.current_instruction] :]
    ends = (
        step.opname for step in following if step.opname.startswith(("GET_ITER", "STORE", "POP", "RETURN"))
    )
    return frame.opname.startswith("CALL") and next(ends, None) == "GET_ITER"


def _torch_function(failure: retry.Failure) -> FunctionType | None:
    """A function of torch's that Dynamo put into the graph whole, and whose own Python branches on data."""
    for error in retry.chain(failure.error):
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        for caller, callee in itertools.pairwise(frames):
            target = (
                getattr(caller.f_locals.get("node"), "target", None)
                if caller.f_code.co_name == "run_node"
                else None
            )
            if type(target) is FunctionType and target.__code__ is callee.f_code:
                if target.__module__.startswith("torch.nn.functional"):
                    return target
    return None


def _trace_into(function: FunctionType) -> retry.Fix:
    def changes() -> Iterator[Undo]:
        # Dynamo's rule for the function itself forbids tracing it.
        twin = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
        twin.__kwdefaults__ = function.__kwdefaults__
        yield calls.redirect(function, twin)

    return retry.Fix(function, f"tracing into `{function.__name__}`", changes)
