"""Reading a clock stops a trace.

A compiled graph has no moments inside it, so a reading has to precede all its operators or follow them all,
and is taken before or after the graph. Without `fullgraph=True` stock's break is better.
"""

from __future__ import annotations

import datetime
import functools
import operator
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
    recipe = recipes.of_call(tx, call.function, call.args, call.kwargs)
    if is_fine:
        _repeat_waits(tx)
    reading = effects.record(tx, "reading a clock", recipe)
    if is_fine and call.function is not time.sleep:
        _place(tx, reading, len(_computing(tx)))
    elif is_fine and not _computing(tx):
        _move_ahead(tx, reading)
    return variables.constant(None) if kind is type(None) else effects.later(tx, reading.result(), kind)


def _computing(tx: Tracer) -> list[torch.fx.Node]:
    return [node for node in effects.work(tx) if not _waits_for_a_device(node)]


def _move_ahead(tx: Tracer, effect: effects.Effect) -> None:
    """Run it before the graph, unless it would overtake another effect."""
    if effects.pending(tx) == [effect] and not effects.nesting(tx) and effects.is_at_hand(effect.recipe):
        effect.early = True


def _place(tx: Tracer, effect: effects.Effect, done: int) -> None:
    """Keep an effect that comes after `done` operators on the same side of each operator as in eager mode."""
    if not done:
        _move_ahead(tx, effect)

    def check() -> None:
        if not effect.early and (len(_computing(tx)) != done or is_nested):
            variables.decline(
                "a graph cannot be timed in sections. Read the clock before its first operator and after "
                "its last, or use torch.profiler."
            )

    is_nested = effects.nesting(tx)
    effects.ledger(tx).checks.append(check)


def _repeat_waits(tx: Tracer) -> None:
    """A backend may drop or move `torch.cuda.synchronize()`, so it is called again beside the reading."""
    repeated, done = effects.ledger(tx).notes.setdefault(_repeat_waits, set()), 0
    for node in effects.work(tx):
        if not _waits_for_a_device(node):
            done += 1
            if _uses_a_stream(node):
                variables.decline(
                    "a clock cannot be ordered with streams and events. Use torch.cuda.synchronize()."
                )
        elif node not in repeated:
            repeated.add(node)
            wait = recipes.call(functools.partial(node.target, *node.args, **node.kwargs))
            _place(tx, effects.record(tx, "waiting for a device", wait), done)
    # `loss.item()` waits too, and is dropped if nothing uses the number.
    if done and (device := _fetches_from(_computing(tx)[-1])):
        stream = recipes.call(torch.get_device_module(device).current_stream, recipes.fixed(device))
        effects.record(tx, "waiting for a device", recipes.call(operator.methodcaller("synchronize"), stream))


def _waits_for_a_device(node: torch.fx.Node) -> bool:
    homes = (getattr(torch, name, None) for name in ("accelerator", "cpu", "cuda", "mps", "mtia", "xpu"))
    is_wait = str(node.target) == "streams.synchronize_device" or any(
        node.target is getattr(home, "synchronize", None) for home in homes
    )
    return is_wait and not node.all_input_nodes


def _uses_a_stream(node: torch.fx.Node) -> bool:
    values = (each.meta.get("example_value") for each in (node, *node.all_input_nodes))
    return str(node.target).startswith("streams.") or any(
        isinstance(value, (torch.Stream, torch.Event, torch.cuda.Event)) for value in values
    )


def _fetches_from(node: torch.fx.Node) -> torch.device | None:
    """The device whose tensor this node brings to the host."""
    result, *given = (each.meta.get("example_value") for each in (node, *node.all_input_nodes))
    on_host = result.is_cpu if isinstance(result, torch.Tensor) else node.target == "item"
    devices = (value.device for value in given if isinstance(value, torch.Tensor))
    blocks = on_host and not node.kwargs.get("non_blocking")
    return next((device for device in devices if blocks and device.type in ("cuda", "xpu")), None)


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
