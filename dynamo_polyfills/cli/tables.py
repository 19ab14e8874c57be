"""Terminal output. No text is read as markup."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import IO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .. import __version__

_COLOURS = {"applied": "green", "patched": "green", "passes": "green", "failed": "red", "BROKEN": "bold red"}


def console(file: IO[str] | None = None) -> Console:
    found = Console(file=file, markup=False, highlight=False, emoji=False)
    if not found.is_terminal:
        found.width = 200
    return found


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, title in enumerate(header):
        result.add_column(title, overflow="fold", no_wrap=index == 0 and title == "patch")
    for row in rows:
        result.add_row(*(Text(str(cell), _COLOURS.get(str(cell), "")) for cell in row))
    return result


def versions() -> dict[str, str]:
    import torch

    return {"dynamo_polyfills": __version__, "torch": str(torch.__version__)}


def heading() -> str:
    return "dynamo-polyfills {dynamo_polyfills} on torch {torch}".format(**versions())
