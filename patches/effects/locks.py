"""`with lock:` stops a trace.

Dynamo reads Python state in its guards and writes it after the graph, so the compiled frame holds each of
its locks throughout: it takes them, checks its guards again, and releases them after the last write.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, effects, guards, methods, objects, tracing, variables, with_blocks
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario

from ._shared import known

_REENTRANT = type(threading.RLock())
_KINDS = (type(threading.Lock()), _REENTRANT)
_IN_BLOCKS = (*_KINDS, threading.Condition, threading.Semaphore, threading.BoundedSemaphore)
"""Outside a `with`, the others are used to signal between threads, which cannot be moved."""


def _depths(tx: Tracer) -> dict[int, int]:
    """How often the trace holds each lock at this point."""
    return effects.ledger(tx).notes.setdefault(_depths, {})


def _acquire(call: calls.Call) -> Variable | None:
    if variables.is_export(call.tx):
        return None
    if known(call, 1, "blocking", True) is not True or known(call, 2, "timeout", -1) != -1:
        variables.decline(
            "whether a lock is free is not known while tracing. Acquire it without a time limit."
        )
    return _take(call.tx, call.args[0])


def _take(tx: Tracer, variable: Variable) -> Variable:
    effects.require_place(tx, "taking a lock")
    lock = objects.behind(variable)
    depths, key = _depths(tx), id(lock)
    if depths.get(key) and type(getattr(lock, "_lock", lock)) is not _REENTRANT:
        variables.decline("this call already holds the lock and would wait for itself. Use an RLock.")
    depths[key] = depths.get(key, 0) + 1

    def releases() -> bool:
        if depths[key] > 1:
            variables.decline("the frame ends while holding a lock more than once. Release it in the frame.")
        return not depths[key]

    effects.ledger(tx).locks.append((variable, releases))
    return variables.constant(True)


def _release(call: calls.Call) -> Variable | None:
    return _give_back(call.tx, call.args[0])


def _give_back(tx: Tracer, variable: Variable) -> Variable:
    depths, key = _depths(tx), id(objects.behind(variable))
    if not depths.get(key):
        variables.decline("this lock was taken outside the compiled call. Release it there.")
    depths[key] -= 1
    return variables.constant(None)


def _locked(call: calls.Call) -> Variable | None:
    return variables.constant(True) if _depths(call.tx).get(id(objects.behind(call.args[0]))) else None


def _with(tx: Tracer, lock: Variable) -> tuple[with_blocks.Enter, with_blocks.Exit] | None:
    if type(objects.behind(lock)) not in _IN_BLOCKS or variables.is_export(tx):
        return None
    guards.install(lock.source, "TYPE_MATCH")
    return lambda tx: _take(tx, lock), lambda tx, _: _give_back(tx, lock)


def _unbound(tx: Tracer, kind: Variable, name: str, stock: Callable[[], Variable]) -> Variable | None:
    """`type(lock).__enter__(lock)`, as `ExitStack` calls it."""
    twin = {"__enter__": _enter, "__exit__": _exit}.get(name)
    if twin is None or objects.behind(kind) not in _KINDS:
        return None
    return variables.build(tx, twin, variables.pin(tx, twin))


def _enter(lock: Any) -> bool:
    return lock.acquire()


def _exit(lock: Any, *exception: Any) -> None:
    lock.release()


def _keep_guards(stock: Any, manager: Any, args: Any, kwargs: Any) -> None:
    stock(*args, **kwargs)
    for output in (*args, *kwargs.values()):
        if not isinstance(output, torch._dynamo.output_graph.OutputGraph):
            continue
        if (book := tracing.notes_if_any(output, effects.Ledger)) is not None and book.code is not None:
            book.code.guards[:] = [getattr(manager, "guard_manager", None) or manager.check_fn]


def apply() -> Iterator[Undo]:
    yield effects.install()
    yield methods.intercept(_KINDS, ("acquire", "__enter__"), _acquire)
    yield methods.intercept(_KINDS, ("release", "__exit__"), _release)
    yield methods.intercept(_KINDS, ("locked",), _locked)
    yield methods.attributes(type, _unbound)
    yield with_blocks.intercept(_with)
    yield wrap(torch._dynamo.guards.CheckFunctionManager, "__init__", _keep_guards)


def probe() -> None:
    def scenario(wrap: Any) -> Any:
        lock, results = threading.Lock(), []

        def step(x: torch.Tensor) -> None:
            with lock:
                results.append(x + 1)

        wrap(step)(torch.ones(2))
        return results, lock.locked()

    assert_scenario(scenario)


PATCH = Patch(
    id="effects.locks",
    summary="Hold a Lock or RLock over the reads, the graph and the writes that it protects",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
