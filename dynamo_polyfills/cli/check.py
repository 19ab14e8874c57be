"""`dynamo-polyfills check`: measures on the installed torch whether each patch is needed and holds."""

from __future__ import annotations

import argparse
import collections
import dataclasses
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from ..registry import State, Status
from . import tables
from .isolation import Outcome, run_probe
from .status import settled


@dataclasses.dataclass(frozen=True)
class Result:
    id: str
    state: State
    reason: str
    stock: Outcome
    patched: Outcome | None
    """None where the patch is off."""
    verdict: str


def _verdict(state: State, stock: Outcome, patched: Outcome | None) -> str:
    if state is State.FAILED or (patched and patched.result == "fails"):
        return "BROKEN"
    if stock.result != "fails":
        return "native" if stock.result == "passes" else stock.result
    return "patched" if patched else "not fixed"


def _measure(status: Status) -> Result:
    stock = run_probe(status.id, patched=False)
    patched = run_probe(status.id, patched=True) if status.state is State.APPLIED else None
    return Result(
        status.id, status.state, status.reason, stock, patched, _verdict(status.state, stock, patched)
    )


def run(options: argparse.Namespace) -> int:
    statuses, results = settled(options.patches), []
    with ThreadPoolExecutor(options.jobs or min(os.cpu_count() or 1, 8)) as pool:
        for result in pool.map(_measure, statuses):
            results.append(result)
            print(
                f"[{len(results)}/{len(statuses)}] {result.id}: {result.verdict}", file=sys.stderr, flush=True
            )
    broken = [result for result in results if result.verdict == "BROKEN"]
    if options.json:
        patches = list(map(dataclasses.asdict, results))
        print(json.dumps({**tables.versions(), "ok": not broken, "patches": patches}, indent=2))
    else:
        _show(results, broken)
    return 1 if broken else 0


def _show(results: list[Result], broken: list[Result]) -> None:
    rows = [
        (r.id, r.stock.result, r.patched.result if r.patched else f"({r.state})", r.verdict) for r in results
    ]
    out = tables.console()
    out.print(tables.heading(), tables.table(("patch", "stock", "with patches", "verdict"), rows), sep="\n")
    for result in broken:
        out.print(f"{result.id}: {result.patched.detail if result.patched else result.reason}")
        out.print(f"  Switch it off with DYNAMO_POLYFILLS_DISABLE={result.id}")
    counts = collections.Counter(result.verdict for result in results)
    out.print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    if not any(result.patched for result in results):
        out.print(f"No patch is applied: {results[0].reason}")
