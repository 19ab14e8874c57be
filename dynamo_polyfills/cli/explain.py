"""`dynamo-polyfills explain`: runs a script as Python would, then reports on its compiles."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import linecache
import os
import runpy
import sys
from typing import IO, Any

from ..explanation import Explanation, recording
from . import tables


def run(options: argparse.Namespace) -> Any:
    is_module = bool(options.module)
    argv = [*options.module, *options.script] if is_module else options.script[options.script[0] == "--" :]
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(argv[0]))
    if not (importlib.util.find_spec(argv[0].partition(".")[0]) if is_module else os.path.exists(argv[0])):
        return _refuse(f"there is no {'module' if is_module else 'script'} {argv[0]!r}")
    report = options.output and os.path.abspath(options.output)  # The script may change directory.
    if report and (os.path.isdir(report) or not os.access(os.path.dirname(report), os.W_OK)):
        return _refuse(f"cannot write the report to {options.output!r}")
    if report and os.path.realpath(report) == os.path.realpath(argv[0]):
        return _refuse("the report would overwrite the script")

    stderr = sys.stderr
    with recording() as found:
        status = _execute(argv, is_module)
    sys.stdout.flush()
    with open(report, "w", encoding="utf-8") if report else contextlib.nullcontext(stderr) as out:
        if options.json:
            print(json.dumps({**tables.versions(), **dataclasses.asdict(found)}), file=out)
        else:
            _show(found, out)
    return status


def _refuse(reason: str) -> int:
    print(f"dynamo-polyfills explain: error: {reason}", file=sys.stderr)
    return 2


def _execute(argv: list[str], is_module: bool) -> Any:
    """The value for `sys.exit`."""
    sys.argv = argv
    try:
        if is_module:
            runpy.run_module(argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(argv[0], run_name="__main__")
    except SystemExit as request:
        return request.code
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _show(found: Explanation, file: IO[str]) -> None:
    out = tables.console(file)
    out.print(f"\n{tables.heading()}")
    sections = (
        ("Patches that fired", [(item, [item.patch]) for item in found.fired]),
        (
            "Graph breaks that remain",
            [(b, [b.reason, f"What to do: {b.advice}"]) for b in found.graph_breaks],
        ),
    )
    for title, entries in sections:
        out.print(f"\n{title}: {len(entries) or 'none'}", style="bold")
        for item, lines in entries:
            out.print(f"  {item.file}:{item.line}  {lines[0]}", soft_wrap=True)
            for line in filter(None, [linecache.getline(item.file, item.line).strip(), *lines[1:]]):
                out.print(f"      {line}", style="dim", soft_wrap=True)
