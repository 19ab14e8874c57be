"""Which patches hold in this process, the state of each and why; applying and reverting them."""

from __future__ import annotations

import contextlib
import enum
import importlib
import logging
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from . import activity, catalog, releases, settings
from .hooks import frames
from .hooks.attributes import combine
from .notices import warn
from .patch import Patch, Undo

log = logging.getLogger(__package__)


class State(str, enum.Enum):
    APPLIED = "applied"
    WAITING = "waiting"
    NATIVE = "native"
    DISABLED = "disabled"
    UNSUPPORTED = "unsupported"
    FAILED = "failed"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Status:
    id: str
    state: State
    reason: str
    summary: str


_lock = threading.RLock()
_imported: set[str] = set()
_reverted: set[str] = set()
_applied: dict[str, Undo] = {}
_refused: dict[str, tuple[State, str]] = {}
_warned: set[str] = set()
_services: dict[str, Undo] = {}
_busy = _stale = False


def status() -> list[Status]:
    """The state of every patch, and the reason for it."""
    return [_status(patch_id) for patch_id in catalog.ids()]


def apply(*patterns: str) -> None:
    """Apply the patches that the ids or globs name, or all. The environment's opt-outs still hold."""
    chosen = _choose(patterns)
    with _changing():
        _reverted.difference_update(chosen)
        for patch_id in chosen:
            _refused.pop(patch_id, None)


def revert(*patterns: str) -> None:
    """Undo the patches that the ids or globs name, or all, and keep them off until `apply`."""
    chosen = _choose(patterns)
    with _changing():
        _reverted.update(chosen)
        for patch_id in reversed(list(_applied)):
            if patch_id in chosen:
                _applied.pop(patch_id)()


def selected() -> list[str]:
    """The patches that are applied, or will be when their targets are imported."""
    return [i for i in catalog.ids() if _status(i).state in (State.APPLIED, State.WAITING)]


def imported(target: str) -> None:
    """Apply the patches that were waiting for this module."""
    global _stale
    importlib.import_module(target)  # Waits, if another thread is still executing it.
    _imported.add(target)
    _stale = True
    if _untested():
        if target == "torch._dynamo":
            frames.before_first_compile(lambda: print(f"dynamo-polyfills: {_untested()}", file=sys.stderr))
        return
    # The caller holds an import lock that the thread in our lock may need, so that thread does the work.
    if _lock.acquire(blocking=False):
        try:
            _settle()
        finally:
            _lock.release()
    if target == "torch._dynamo" and _applied:  # We may have been imported after a first compile.
        sys.modules[target].reset_code_caches()


def _choose(patterns: tuple[str, ...]) -> list[str]:
    return catalog.select(*patterns) if patterns else list(catalog.ids())


@contextlib.contextmanager
def _changing() -> Iterator[None]:
    """Change the selection between compiles, then drop the code that was compiled under the old one."""
    dynamo = sys.modules["torch._dynamo"] if "torch._dynamo" in _imported else None
    with dynamo.convert_frame.compile_lock if dynamo else contextlib.nullcontext(), _lock:
        before = set(_applied)
        try:
            yield
        finally:
            _settle()
            if dynamo and set(_applied) != before:
                dynamo.reset_code_caches()


def _settle() -> None:
    """Apply every patch that can be applied now. Applying one may import the target of another."""
    global _busy, _stale
    if _busy or not _imported:
        return
    _busy = _stale = True
    try:
        while _stale:
            _stale = False
            for patch_id in catalog.ids():
                if _status(patch_id).state is State.WAITING and not _missing(catalog.load(patch_id)):
                    _apply(catalog.load(patch_id))
            _settle_services()
    finally:
        _busy = False


def _settle_services() -> None:
    """Keep the on-disk caches apart for as long as any patch is applied."""
    from .hooks import cache_keys

    for target, service in cache_keys.SERVICES.items():
        if _applied and target in _imported and target not in _services:
            _services[target] = combine(service())
        elif not _applied and target in _services:
            _services.pop(target)()


def _apply(patch: Patch) -> None:
    try:
        with activity.applying(patch.id):
            _applied[patch.id] = combine(patch.apply())
    except Exception as error:
        if releases.current() in releases.span(patch.torch):
            _fail(patch.id, error)
        else:
            _refused[patch.id] = State.UNSUPPORTED, f"this pre-release no longer has what it needs: {error}"
    else:
        log.debug("applied %s", patch.id)


def _fail(patch_id: str, error: Exception) -> None:
    reason = f"{type(error).__name__}: {error}"
    _refused[patch_id] = State.FAILED, reason
    log.debug("%s failed", patch_id, exc_info=error)
    if patch_id not in _warned:
        _warned.add(patch_id)
        warn(f"patch {patch_id} failed and was rolled back: {reason}")


def _missing(patch: Patch) -> list[str]:
    return [target for target in patch.targets if target not in _imported]


def _untested() -> str:
    """Why nothing applies on this torch, if that is so."""
    release = releases.installed().release
    if release in releases.TESTED or settings.mode() == "force":
        return ""
    return (
        f"torch {releases.name(release)} is untested, so no patch is applied. "
        f"Set {settings.SWITCH}=force to apply them anyway."
    )


def _status(patch_id: str) -> Status:
    try:
        patch = catalog.load(patch_id)
    except Exception as error:
        if reason := _untested():
            return Status(patch_id, State.UNSUPPORTED, reason, summary="")
        _fail(patch_id, error)
        return Status(patch_id, *_refused[patch_id], summary="")
    return Status(patch_id, *_state(patch), summary=patch.summary)


def _state(patch: Patch) -> tuple[State, str]:
    if patch.id in _applied:
        return State.APPLIED, f"patches torch {patch.torch}"
    if settings.mode() == "off":
        return State.DISABLED, f"switched off by {settings.SWITCH}"
    if patch.id in settings.disabled():
        return State.DISABLED, f"switched off by {settings.DISABLE}"
    if reason := _untested():
        return State.UNSUPPORTED, reason
    major, minor = release = releases.current()
    gates = {release, (major, minor - 1)} if releases.installed() == (release, True) else {release}
    if not gates & releases.span(patch.torch):
        if release in releases.span(patch.native):
            return State.NATIVE, f"torch {releases.name(release)} does this itself"
        return State.UNSUPPORTED, f"patches torch {patch.torch} only"
    if patch.id in _reverted:
        return State.DISABLED, "switched off by revert()"
    return _refused.get(patch.id) or (State.WAITING, f"waits for the import of {', '.join(_missing(patch))}")
