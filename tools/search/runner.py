"""The command line of a search: which items, a line for each, and a summary."""

from __future__ import annotations

import argparse
import collections
import gc
import logging
import os
import signal
import textwrap
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .verdicts import DECLINED, FAILURES, INTERNAL, OUTCOMES, RIGHT, SKIPPED, STOCK, TIMEOUT, Verdict


class Item(NamedTuple):
    number: int
    name: str
    groups: tuple[str, ...]
    """The rows of the summary that it counts in."""
    check: Callable[[], Verdict]
    source: str = ""


class _OutOfTime(BaseException):
    """Not an `Exception`, which Dynamo would catch."""


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    add = options.add_argument
    add("--range", type=_numbers, metavar="N|START:STOP", help="only the items with these numbers")
    add("--shard", type=_shard, default=(1, 1), metavar="I/N", help="every Nth item from the Ith, from 1")
    add("--match", default="", metavar="REGEX", help="only the items whose name holds this")
    add("--backend", choices=["eager", "aot_eager", "inductor"], help="default: a mix of the first two")
    add("--limit", type=int, default=90, metavar="SECONDS", help="for each item (default: 90)")
    add("-v", "--verbose", action="store_true", help="show every source, difference and traceback in full")
    return options


def _numbers(text: str) -> range:
    start, _, stop = text.partition(":")
    return range(int(start), int(stop or int(start) + 1))


def _shard(text: str) -> tuple[int, int]:
    index, count = map(int, text.split("/"))
    if not 1 <= index <= count:
        raise argparse.ArgumentTypeError("I must be from 1 to N")
    return index, count


def run(items: Sequence[Item], options: argparse.Namespace) -> int:
    """Returns the exit status."""
    if not options.verbose:
        warnings.simplefilter("ignore")
        torch._logging.set_logs(all=logging.CRITICAL)
    gc.freeze()
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    failed, start, (index, shards) = [], _processor_time(), options.shard
    for item in (items := items[index - 1 :: shards]):
        before = _processor_time()
        verdict = _within(options.limit, item.check)
        line = f"{item.number:5} {verdict.outcome:8} {_processor_time() - before:4.1f}s {item.name}"
        if options.verbose:
            line += _indented(item.source, verdict.detail, verdict.trace)
        elif verdict.outcome in FAILURES:
            line += _indented(item.source, textwrap.shorten(verdict.detail, 700))
        elif verdict.detail:
            line += f"  # {textwrap.shorten(verdict.detail, 260)}"
        print(line, flush=True)
        failed += [item.number] * (verdict.outcome in FAILURES)
        for group in (*item.groups, "total"):
            counts[group][verdict.outcome] += 1
    gc.unfreeze()
    _summarise(counts)
    print(f"{len(items)} items, {_processor_time() - start:.0f} s of processor time")
    if failed:
        print("Failed:", *failed, "\nTo see one in full: --range NUMBER -v")
    return int(bool(failed) or not items)


def _processor_time() -> float:
    """With that of the C++ compiler."""
    return sum(os.times()[:4])


def _indented(*texts: str) -> str:
    return "".join("\n" + textwrap.indent(text.rstrip(), " " * 8) for text in texts if text)


def _within(seconds: int, check: Callable[[], Verdict]) -> Verdict:
    def stop(*_: object) -> None:
        raise _OutOfTime

    signal.signal(signal.SIGALRM, stop)
    signal.alarm(seconds)
    try:
        return check()
    except _OutOfTime:
        return Verdict(TIMEOUT, f"not done after {seconds} s", trace=traceback.format_exc())
    except Exception as error:
        return Verdict(INTERNAL, f"the check itself raised {error!r}", trace=traceback.format_exc())
    finally:
        signal.alarm(0)


def _summarise(counts: dict[str, collections.Counter[str]]) -> None:
    print(f"\n{'':24}", *(f"{title:>8}" for title in (*OUTCOMES, "share")))
    for group, found in sorted(counts.items(), key=lambda row: (row[0] == "total", row[0])):
        share = found[RIGHT] / max(found.total() - found[STOCK] - found[SKIPPED], 1)
        print(f"{group:24}", *(f"{found[outcome]:8}" for outcome in OUTCOMES), f"{share:8.0%}")
    print(f"The share is of {RIGHT} items among those that are {RIGHT}, {DECLINED} or failures.")
