"""The `dynamo-polyfills` command."""

from __future__ import annotations

import argparse
import importlib
from collections.abc import Sequence

from .. import __version__, catalog


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "dynamo-polyfills", description="Patches that let PyTorch code compile whole."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.add_argument("--json", action="store_true", help="write JSON")
        return sub

    status = command("status", "show the state of each patch on the installed torch")
    check = command("check", "run each patch's probe without and with the patches")
    for sub in (status, check):
        sub.add_argument("patches", nargs="*", metavar="PATCH", help="ids or globs (default: all)")
    check.add_argument("--jobs", type=_positive, help="probes to run at once (default: up to 8)")
    explain = command("explain", "run a script, then list the patches that fired and the graph breaks left")
    explain.add_argument("--output", metavar="FILE", help="write the report here, not to standard error")
    explain.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module and its arguments")
    explain.add_argument("script", nargs=argparse.REMAINDER, help="a script and its arguments")

    options = parser.parse_args(argv)
    if "patches" in options:
        try:
            options.patches = catalog.select(*options.patches or ["*"])
        except ValueError as error:
            parser.error(str(error))
    elif not options.module and not options.script:
        explain.error("name a script, or a module after -m")
    return importlib.import_module(f"{__name__}.{options.command}").run(options)


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
