"""`json.loads(text)`, `re.findall(pattern, name)` and `heapq.heappush(queue, item)` reach C and stop a trace.

Their results depend on their arguments alone, so the real function runs while Dynamo traces.
"""

from __future__ import annotations

import functools
import importlib
import json
import re
import sys
from collections.abc import Iterator

import torch

from dynamo_polyfills.hooks import calls
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from ._mirror import Rules, evaluate

_ON_VALUES = Rules(fixes_sizes=True)
_WITH_CALLBACKS = Rules(fixes_sizes=True, callbacks=True)
_ON_ITEMS = Rules(proxies=True, callbacks=True)
_IN_PLACE = Rules(proxies=True, callbacks=True, writes=True)

_FUNCTIONS = (
    ("re", "compile escape findall finditer fullmatch match search split", _ON_VALUES),
    ("re", "sub subn", _WITH_CALLBACKS),
    ("json", "dumps loads", _WITH_CALLBACKS),
    ("ast", "literal_eval", _ON_VALUES),
    ("base64", "b16decode b16encode b64decode b64encode urlsafe_b64decode urlsafe_b64encode", _ON_VALUES),
    ("cmath", "cos exp isclose isfinite isinf isnan log log10 phase polar rect sin sqrt tan", _ON_VALUES),
    ("fnmatch", "filter fnmatch fnmatchcase translate", _ON_VALUES),
    ("fractions", "Fraction", Rules()),
    ("pathlib", "Path PurePath PurePosixPath", _ON_VALUES),
    ("os.path", "normpath splitroot" if sys.version_info >= (3, 12) else "normpath", _ON_VALUES),
    ("sys", "intern", _ON_VALUES),
    ("statistics", "fmean geometric_mean harmonic_mean mean median median_high median_low mode", _ON_VALUES),
    ("statistics", "pstdev pvariance quantiles stdev variance", _ON_VALUES),
    ("struct", "calcsize pack unpack", _ON_VALUES),
    ("textwrap", "dedent fill indent shorten wrap", _WITH_CALLBACKS),
    ("zlib", "adler32 crc32", _ON_VALUES),
    ("bisect", "bisect_left bisect_right", _ON_ITEMS),
    ("bisect", "insort_left insort_right", _IN_PLACE),
    ("heapq", "merge nlargest nsmallest", _ON_ITEMS),
    ("heapq", "heapify heappop heappush heappushpop heapreplace", _IN_PLACE),
)


def _fold(rules: Rules, call: calls.Call) -> Variable | None:
    return evaluate(call.tx, call.function, call.args, call.kwargs, rules)


def apply() -> Iterator[Undo]:
    for module, names, rules in _FUNCTIONS:
        for name in names.split():
            function = getattr(importlib.import_module(module), name)
            yield calls.intercept(function, functools.partial(_fold, rules), lazy=True)


def probe() -> None:
    def fn(x: torch.Tensor, text: str) -> torch.Tensor:
        return x * json.loads(text)["gain"] + len(re.findall(r"\w+", text))

    assert_compiles(fn, (torch.ones(2), '{"gain": 2}'), (torch.ones(2), '{"gain": 3}'))


PATCH = Patch(
    id="python.pure_functions",
    summary="`re`, `json`, `heapq`, `bisect`, `statistics` and other pure functions of the standard library",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
