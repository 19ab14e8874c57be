"""Torch releases: which are tested, and which one a build gates as."""

from __future__ import annotations

import functools
from typing import NamedTuple

Release = tuple[int, int]

TESTED: tuple[Release, ...] = tuple((2, minor) for minor in range(5, 17))


class Build(NamedTuple):
    release: Release
    is_prerelease: bool


def name(release: Release) -> str:
    return f"{release[0]}.{release[1]}"


@functools.cache
def span(text: str) -> frozenset[Release]:
    """The releases in closed ranges such as `2.5-2.7, 2.11`."""
    order = {name(release): index for index, release in enumerate(TESTED)}
    found: set[Release] = set()
    for part in filter(None, text.replace(" ", "").split(",")):
        first, last = part.split("-") if "-" in part else (part, part)
        if first not in order or last not in order or order[first] > order[last]:
            raise ValueError(f"{part!r} is not a closed range of tested torch releases")
        found.update(TESTED[order[first] : order[last] + 1])
    return frozenset(found)


@functools.cache
def parse(version: str) -> Build:
    """`2.6.0.dev20241224+cpu` is a pre-release of 2.6. A pre-release of 2.6.1 already has 2.6's fixes."""
    from packaging.version import Version

    parsed = Version(version.partition("+")[0])
    return Build((parsed.major, parsed.minor), parsed.is_prerelease and parsed.micro == 0)


def installed() -> Build:
    import torch

    return parse(str(torch.__version__))


def current() -> Release:
    """The tested release that is closest to the installed one."""
    return min(max(installed().release, TESTED[0]), TESTED[-1])
