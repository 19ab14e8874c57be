"""When stock torch fails to compile a frame whole, ask the registered remedies and compile it again.

Stock always runs first, so a program that it compiles never meets a remedy. Fixes accumulate: each attempt
runs under all that were offered so far, whichever patches offered them.
"""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import traceback
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from .. import activity
from ..patch import Undo
from . import tracing, variables
from .attributes import combine, put, shared, wrap

Changes = Callable[[], Iterator[Undo]]


class Frame(NamedTuple):
    """A function that Dynamo was tracing."""

    code: CodeType
    line: int
    opname: str
    tracer: Any


@dataclass(frozen=True)
class Fix:
    """A change to the remaining attempts at one frame."""

    key: Hashable
    """Each key is taken once, which is what ends the retries."""
    summary: str
    """Completes "Retried after ...", for the error message."""
    changes: Changes | None = None
    """Made afresh before each attempt, and undone after it."""
    code: tuple[CodeType, CodeType] | None = None
    """A code object, and another with the same arguments and cells to trace in its place."""
    withdraws: tuple[Hashable, ...] = ()
    """The keys of earlier fixes that this one replaces."""
    owner: str = ""
    """The id of the patch that offered it, which the driver fills in."""


@dataclass
class Failure:
    """A failed attempt, as the remedies see it."""

    error: Exception
    frames: list[Frame]
    """Innermost first."""
    export: bool
    tried: frozenset[Hashable]
    """The keys of the fixes taken so far."""
    fixes: tuple[Fix, ...] = ()
    """Those that this attempt ran under, oldest first."""
    notes: list[str] = field(default_factory=list)
    """A remedy that cannot help says why here. The user sees it if no other remedy helps."""

    def mentions(self, *phrases: str) -> bool:
        """Whether the name or text of the error, or of one that led to it, holds one of the phrases."""
        texts = [f"{type(error).__name__}: {error}" for error in chain(self.error)]
        return any(phrase in text for phrase in phrases for text in texts)

    def operator(self) -> torch.fx.Node | None:
        """The node of the graph that failed on fake tensors, if one did."""
        return next(filter(None, (step.f_locals.get("node") for step in self.calls_of("run_node"))), None)

    def calls_of(self, function: str) -> list[FrameType]:
        """The calls of one of torch's own functions that the error passed through."""
        steps = (frame for error in chain(self.error) for frame, _ in traceback.walk_tb(error.__traceback__))
        return [step for step in steps if step.f_code.co_name == function]

    def is_inside(self, file: str, *functions: str) -> bool:
        """Whether tracing stopped under one of these functions of a file such as `nn/init.py`."""
        codes = [frame.code for frame in self.frames if frame.code.co_name in functions]
        return any(code.co_filename.replace("\\", "/").endswith(f"/{file}") for code in codes)


Remedy = Callable[[Failure], "Fix | None"]

_remedies: dict[Remedy, tuple[int, str]] = {}
_whole_first: dict[Callable[[], bool], bool] = {}
_fixes: contextvars.ContextVar[tuple[Fix, ...]] = contextvars.ContextVar("fixes", default=())
_wishes: contextvars.ContextVar[list[Fix] | None] = contextvars.ContextVar("wishes", default=None)


def register(remedy: Remedy, rank: int = 0) -> Undo:
    """Ask `remedy` after each failed attempt. Lower ranks are asked first, and the first new fix is taken."""
    return combine([driver(), put(_remedies, remedy, (rank, activity.owner()))])


def try_whole_first(wanted: Callable[[], bool]) -> Undo:
    """While `wanted()`, compile each frame as under `fullgraph=True`, and with breaks only if that fails."""
    return combine([driver(), put(_whole_first, wanted, True)])


def in_force() -> tuple[Fix, ...]:
    """The fixes of the attempt that this thread is making. Stock's own attempt has none."""
    return _fixes.get()


def wish(fix: Fix) -> None:
    """If the attempt that this thread is making fails, take this fix before any remedy is asked."""
    if (wishes := _wishes.get()) is not None:
        wishes.append(fix)


def replacement(code: CodeType) -> CodeType:
    """What this attempt traces in place of `code`. The driver itself swaps only the outermost frame."""
    return next((fix.code[1] for fix in _fixes.get() if fix.code and fix.code[0] is code), code)


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """An error, and then the ones that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def annotate(error: BaseException, note: str) -> None:
    """Extend the message itself: Python 3.10 has no `add_note`, and `str(error)` would not show one."""
    if error.args and isinstance(error.args[0], str):
        error.args = (f"{error.args[0].rstrip()}\n\n{note}\n", *error.args[1:])
    if isinstance(getattr(error, "msg", None), str):
        vars(error)["msg"] = f"{vars(error).get('msg', '').rstrip()}\n\n{note}\n"


@shared
def driver() -> Iterator[Undo]:
    """What makes the attempts. `register` installs it, and a patch that only wishes has to yield it."""
    from torch._dynamo import convert_frame

    # From 2.9, export reaches compile_frame without passing through _compile.
    name = "compile_frame" if hasattr(convert_frame, "compile_frame") else "_compile"
    signature = inspect.signature(getattr(convert_frame, name))

    def compile_frame(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
        call = signature.bind_partial(*args, **kwargs)
        code, export = call.arguments["code"], bool(call.arguments.get("export"))

        def attempt(fixes: tuple[Fix, ...]) -> Any:
            with contextlib.ExitStack() as stack:
                stack.callback(_fixes.reset, _fixes.set(fixes))
                for fix in fixes:
                    if fix.changes:
                        with activity.applying(fix.owner):
                            stack.callback(combine(fix.changes()))
                call.arguments["code"] = replacement(code)
                return stock(*call.args, **call.kwargs)

        if call.arguments["one_graph"] or export:
            return _persist(attempt, code, export or variables.is_exporting())
        if any(wanted() for wanted in _whole_first):
            restore_counters, call.arguments["one_graph"] = _save_counters(), True
            with contextlib.suppress(Exception):  # Stock's own attempt follows, and reports what it finds.
                return _persist(attempt, code, False)
            restore_counters()
            call.arguments["one_graph"] = False
        return attempt(())

    def guard_the_real_frame(stock: Any, _: Any, args: Any, kwargs: Any) -> None:
        """These guards find a frame's variables by position, and the replacement has more of them."""
        originals = [fix.code[0] for fix in _fixes.get() if fix.code and args and fix.code[1] is args[0]]
        stock(*originals[:1], *args[len(originals[:1]) :], **kwargs)

    yield wrap(convert_frame, name, compile_frame)
    if name == "_compile":
        yield wrap(torch._dynamo.guards.CheckFunctionManager, "__init__", guard_the_real_frame)


def _save_counters() -> Callable[[], None]:
    """Returns a function that forgets the graph breaks counted since."""
    counters, kinds = torch._dynamo.utils.counters, ("graph_break", "unimplemented")
    counts = {kind: counters[kind].copy() for kind in kinds if kind in counters}

    def restore() -> None:
        for kind in kinds:
            counters.pop(kind, None)
        counters.update({kind: count.copy() for kind, count in counts.items()})

    return restore


@dataclass(frozen=True)
class _Plan:
    fixes: tuple[Fix, ...] = ()
    tried: frozenset[Hashable] = frozenset()
    owners: tuple[tuple[str, tuple[str, int]], ...] = ()

    def extended(self, fix: Fix, where: tuple[str, int]) -> _Plan:
        kept = [other for other in self.fixes if other.key not in fix.withdraws]
        return _Plan((*kept, fix), self.tried | {fix.key}, (*self.owners, (fix.owner, where)))


_plans: dict[Hashable, _Plan] = {}
"""What worked for the frames compiled last. A recompile starts there, and saves a trace for each fix."""
_PLANS_KEPT = 64


def _persist(attempt: Callable[[tuple[Fix, ...]], Any], code: CodeType, export: bool) -> Any:
    restore_counters = _save_counters()
    plan, failures, is_recalled = _Plan(), list[Failure](), False
    while True:
        token = _wishes.set(wishes := list[Fix]())
        try:
            result = attempt(plan.fixes)
            break
        except (torch._dynamo.exc.SkipFrame, torch._dynamo.exc.RestartAnalysis):
            raise
        except Exception as error:
            failures.append(failure := Failure(error, frames(error), export, plan.tried, plan.fixes))
        finally:
            _wishes.reset(token)
        if len(failures) == 1:
            key = (code, export, *(frame[:3] for frame in failure.frames))
        if len(failures) == 1 and key in _plans and _is_compiled(code):
            plan, is_recalled = _plans.pop(key), True
        elif offer := next((fix for fix in wishes if fix.key not in plan.tried), None) or _ask(failure):
            plan = plan.extended(offer, _where(failure))
            activity.log.debug("retrying `%s` after %s, for: %s", code.co_name, offer.summary, failure.error)
        elif is_recalled:
            plan, failures, is_recalled = _Plan(), [], False
        else:
            raise _explained(failures, list(plan.fixes))
        restore_counters()
    for owner, where in plan.owners:
        activity.fired(owner, where)
    if failures:
        _plans[key] = plan
        for oldest in list(_plans)[:-_PLANS_KEPT]:
            del _plans[oldest]
    return result


def _is_compiled(code: CodeType) -> bool:
    """False after `torch._dynamo.reset()` or a change of patches, which so also forget the plans."""
    return bool(torch._dynamo.eval_frame._debug_get_cache_entry_list(code))


def _ask(failure: Failure) -> Fix | None:
    for remedy, (_, owner) in sorted(_remedies.items(), key=lambda entry: entry[1]):
        if (fix := remedy(failure)) is not None and fix.key not in failure.tried:
            return replace(fix, owner=owner)
    return None


def frames(error: Exception) -> list[Frame]:
    """The functions being traced, innermost first. Read from the traceback, so that success costs nothing."""
    translator = torch._dynamo.symbolic_convert.InstructionTranslatorBase
    deepest: list[Frame] = []
    for link in chain(error):
        steps = [
            frame for frame, _ in traceback.walk_tb(link.__traceback__) if frame.f_code.co_name == "step"
        ]
        tracers = [tx for frame in steps if isinstance(tx := frame.f_locals.get("self"), translator)]
        stack = tracing.stack(tracers[-1] if tracers else None)
        found = [Frame(tx.f_code, tx.lineno, tx.current_instruction.opname, tx) for tx in stack]
        deepest = max(deepest, found, key=len)
    return deepest


def _where(failure: Failure) -> tuple[str, int]:
    return activity.user_line(
        traceback.FrameSummary(frame.code.co_filename, frame.line, frame.code.co_name, lookup_line=False)
        for frame in reversed(failure.frames)
    )


def _explained(failures: list[Failure], fixes: list[Fix]) -> Exception:
    """Stock's error, followed by what was tried and why that was not enough."""
    first, last = failures[0], failures[-1]
    lines = list(dict.fromkeys(last.notes))
    if last is not first:
        place = "at {}:{}".format(*_where(last)) if last.frames else "after tracing"
        cause = str(last.error).partition("\nfrom user code:")[0].strip()
        tried = "; ".join(fix.summary for fix in fixes)
        lines.insert(0, f"Retried after {tried}. That stopped {place}:\n{type(last.error).__name__}: {cause}")
    if lines:
        annotate(first.error, "dynamo-polyfills: " + "\n".join(lines))
    return first.error
