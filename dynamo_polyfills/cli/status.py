"""`dynamo-polyfills status`: the state that each patch has in a process that compiles."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import importlib
import json

from .. import catalog, registry
from ..registry import State, Status
from . import tables


def settled(patch_ids: list[str]) -> list[Status]:
    """Import what the patches wait for, so that each shows whether it really applies."""
    for status in registry.status():
        if status.state is State.WAITING and status.id in patch_ids:
            for target in catalog.load(status.id).targets:
                importlib.import_module(target)
    return [status for status in registry.status() if status.id in patch_ids]


def run(options: argparse.Namespace) -> int:
    statuses = settled(options.patches)
    if options.json:
        print(json.dumps({**tables.versions(), "patches": list(map(dataclasses.asdict, statuses))}, indent=2))
        return 0
    rows = [
        (s.id, s.state, s.summary + ("" if s.state is State.APPLIED else f" ({s.reason})")) for s in statuses
    ]
    counts = collections.Counter(status.state for status in statuses)
    out = tables.console()
    out.print(tables.heading(), tables.table(("patch", "state", "what it lets you do"), rows), sep="\n")
    out.print(", ".join(f"{count} {state}" for state, count in counts.items()))
    return 0
