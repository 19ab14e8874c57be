"""Runs one probe in a process of its own."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection

from .. import catalog, registry
from ..probing import NotApplicable

_SECONDS = 300
_context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
_SERVER = f"{__package__}.probe_server"


@dataclass(frozen=True)
class Outcome:
    result: str
    """`passes`, `fails` or `not applicable`."""
    detail: str = ""


def run_probe(patch_id: str, patched: bool) -> Outcome:
    _context.set_forkserver_preload([_SERVER, __name__])
    receiver, sender = _context.Pipe(duplex=False)
    process = _context.Process(target=_child, args=(patch_id, patched, sender))  # type: ignore[attr-defined]
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(_SECONDS) else Outcome("fails", f"no answer in {_SECONDS} s")
    except EOFError:
        process.join()
        return Outcome("fails", f"the process died with exit code {process.exitcode}")
    finally:
        process.join(5)  # A process that is killed on its way out leaves its semaphores behind.
        process.kill()
        process.join()


def _child(patch_id: str, patched: bool, sender: Connection) -> None:
    with open(os.devnull, "w") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
    try:
        importlib.import_module(_SERVER)
        patch = catalog.load(patch_id)
        for target in patch.targets:
            importlib.import_module(target)
        if patched:
            registry.apply()
        patch.probe()
    except NotApplicable as error:
        sender.send(Outcome("not applicable", str(error)))
    except Exception as error:
        sender.send(Outcome("fails", f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]))
    else:
        sender.send(Outcome("passes"))
