"""Reading a clock stops a trace.

A compiled graph has no moments inside it, so a reading is taken before or after the graph, such that the
interval between two readings covers the work between them. Without `fullgraph=True` stock's break is better.
"""

from __future__ import annotations

import datetime
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import calls, effects, guards, methods, objects, recipes, tracing, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo

_COUNTERS = ("time", "perf_counter", "monotonic", "process_time", "thread_time", "clock_gettime")
_FINE: dict[str, type] = {
    **dict.fromkeys(_COUNTERS, float),
    **{f"{name}_ns": int for name in _COUNTERS},
    "sleep": type(None),
}
_COARSE: dict[str, type] = {
    "strftime": str,
    "ctime": str,
    "asctime": str,
    "localtime": time.struct_time,
    "gmtime": time.struct_time,
}


def _read(kind: type, is_fine: bool, call: calls.Call) -> Variable | None:
    tx = call.tx
    if variables.is_export(tx) or not tracing.forbids_breaks(tx):
        return None
    effects.require_place(tx, "reading a clock")
    reading = effects.record(
        tx, "reading a clock", recipes.of_call(tx, call.function, call.args, call.kwargs)
    )
    if is_fine:
        _keep_intervals(tx, reading)
    return variables.constant(None) if kind is type(None) else effects.later(tx, reading.result(), kind)


def _keep_intervals(tx: Tracer, reading: effects.Effect) -> None:
    """Readings that have work after them move before the graph. That is right for the first ones only."""
    readings = effects.ledger(tx).notes.setdefault(_keep_intervals, [])
    work = sum(not node.meta.get(recipes.SNAPSHOT) for node in effects.operators(tx))
    if earlier := [effect for effect, done in readings if done < work and not effect.early]:
        movable = all(
            effect in effects.ledger(tx).effects and effects.is_at_hand(effect.recipe) for effect in earlier
        )
        if not movable or len({done for _, done in readings if done < work}) > 1:
            variables.decline(
                "a graph cannot be timed in sections. Read the clock before and after the work only, or use "
                "torch.profiler."
            )
        for effect in earlier:
            effect.early = True
    readings.append((reading, work))


def _calendar(tx: Tracer, owner: Variable, name: str, stock: Callable[[], Variable]) -> Variable | None:
    """`datetime.now` is a new object at each lookup, so it is the lookup that is taken over."""
    from dynamo_polyfills.hooks.stand_ins import Method

    kind = objects.behind(owner)
    if (
        not (kind is datetime.datetime or kind is datetime.date)
        or name not in ("now", "utcnow", "today")
        or not hasattr(kind, name)
    ):
        return None
    if variables.is_export(tx) or not tracing.forbids_breaks(tx):
        return None
    guards.install(owner.source, "ID_MATCH")

    def call(tx: Tracer, args: list[Variable], kwargs: dict[str, Variable]) -> Variable:
        activity.fired(PATCH.id)
        return _read(
            kind, kind is datetime.datetime, calls.Call(tx, getattr(kind, name), args, kwargs, stock)
        )

    return Method(owner, name, call)


def apply() -> Iterator[Undo]:
    yield effects.install()
    for name, kind in {**_FINE, **_COARSE}.items():
        if hasattr(time, name):
            yield calls.intercept(
                getattr(time, name), functools.partial(_read, kind, name in _FINE), lazy=True
            )
    yield methods.attributes(type, _calendar)


def probe() -> None:
    step: Any = torch.compile(lambda x: (x + 1, time.monotonic()), fullgraph=True, backend="aot_eager")
    for _ in range(2):
        assert time.monotonic() <= step(torch.ones(2))[1] <= time.monotonic()


PATCH = Patch(
    id="effects.clocks",
    summary="Read the time and date on every call",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
