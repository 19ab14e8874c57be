"""Finds the patch files, and the ones that an id or a glob names."""

from __future__ import annotations

import fnmatch
import functools
import importlib
import re
from pathlib import Path
from typing import TYPE_CHECKING

from .notices import nearest

if TYPE_CHECKING:
    from .patch import Patch

PACKAGE = f"{__package__}.patches"


def folder() -> Path:
    return Path(importlib.import_module(PACKAGE).__path__[0])


@functools.cache
def ids() -> tuple[str, ...]:
    """Every patch id. No patch file is imported."""
    return tuple(sorted(f"{path.parent.name}.{path.stem}" for path in folder().glob("[!_]*/[!_.]*.py")))


def load(patch_id: str) -> Patch:
    return importlib.import_module(f"{PACKAGE}.{patch_id}").PATCH


def split(text: str) -> list[str]:
    """The patterns in a list as people type it."""
    return re.findall(r"[^\s,;'\"]+", text)


def select(*texts: str) -> list[str]:
    """The ids that the given ids, globs or subjects (`sdpa` for `sdpa.*`) name."""
    chosen: set[str] = set()
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f"patch ids and globs are strings, not {type(text).__name__}: {text!r}")
        for typed in split(text) or [text]:
            pattern = typed.lower().replace("-", "_").replace("/", ".")
            matches = fnmatch.filter(ids(), pattern) or fnmatch.filter(ids(), f"{pattern}.*")
            if not matches:
                raise ValueError(f"no patch matches {typed!r}. Did you mean {nearest(pattern, ids())!r}?")
            chosen.update(matches)
    return sorted(chosen)
