"""`copy.deepcopy(config)` and `copy.copy(options)` stop a trace."""

from __future__ import annotations

import collections
import copy
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from . import _copier
from ._tracing import is_a, kind_of, no_crash, pack


def _copy(call: calls.Call) -> Variable | None:
    given = dict(zip(("x", "memo"), call.args, strict=False), **call.kwargs)
    if "x" not in given or is_a(given["x"], "TensorVariable"):
        return None
    with no_crash("this copy"):
        if call.function is copy.copy:
            return _copier.shallow(call.tx, given["x"])
        memo = given.get("memo")
        if memo is None or kind_of(memo) is type(None):
            memo = pack(call.tx, dict, [])
        return _copier.deep(call.tx, given["x"], memo)


def apply() -> Iterator[Undo]:
    yield calls.intercept(copy.deepcopy, _copy)
    yield calls.intercept(copy.copy, _copy)


def probe() -> None:
    point = collections.namedtuple("point", "x")

    @dataclasses.dataclass
    class Settings:
        gains: list[float]
        extras: tuple[Any, ...] = (torch.float16, point(1), re.IGNORECASE, {1})

    def fn(x: torch.Tensor, settings: Settings) -> torch.Tensor:
        mine = copy.deepcopy(settings)
        mine.gains.append(3.0)
        return x * len(mine.gains) + len(settings.gains)

    assert_compiles(fn, (torch.ones(2), Settings([2.0])))


PATCH = Patch(
    id="python.copies",
    summary="`copy.deepcopy` and `copy.copy` of containers and plain objects",
    torch="2.5-2.13",
    native="2.14-2.16",
    apply=apply,
    probe=probe,
)
