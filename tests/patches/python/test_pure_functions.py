import ast
import base64
import bisect
import cmath
import dataclasses
import fnmatch
import fractions
import heapq
import json
import pathlib
import re
import statistics
import struct
import textwrap
import zlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dynamo_polyfills.probing import assert_compiles, assert_exports, assert_scenario
from tests.patches.python.programs import ROWS, X, caught, expressions, whole

PATTERN = re.compile(r"(?P<kind>\w+)\.(\d+)")

test_re = expressions(
    lambda x, name: (re.sub(r"\d+", "N", name, count=1), re.subn("b", "c", name), re.escape(name)),
    lambda x, name: re.sub(r"\d+", lambda match: str(int(match.group()) + 1), name),
    lambda x, name: (
        re.split(r"\.", name),
        re.match(r"(\w+)\.(\d)", name).group(2),
        re.search(r"\d", name)[0],
    ),
    lambda x, name: (1 if re.fullmatch("B.*", name, re.I | re.S) else 2, re.search("z", name) is None),
    lambda x, name: [match.span() for match in re.finditer(r"\w+", name)],
    lambda x, name: (
        PATTERN.match(name).groupdict(),
        PATTERN.findall(name),
        PATTERN.sub(lambda m: m[2], name),
    ),
    lambda x, name: re.compile("B", flags=re.I).sub("x", name),
    call=["blocks.3.mlp"],
)

test_other_modules = expressions(
    lambda x, name: json.dumps({"b": name, "a": (1, None)}, sort_keys=True, indent=1),
    lambda x, name: json.loads('{"a": [1, 2.5]}', parse_float=lambda text: text + "!"),
    lambda x, name: (ast.literal_eval("(1, [2])"), cmath.exp(1j), statistics.mean([1, 2.0])),
    lambda x, name: (
        fnmatch.fnmatch(name, "b*"),
        fnmatch.filter([name, "a"], "a*"),
        textwrap.shorten(name, 20),
    ),
    lambda x, name: (zlib.crc32(name.encode()), base64.b64encode(b"a").decode(), struct.calcsize("f")),
    lambda x, name: (float(fractions.Fraction(1, 4)), fractions.Fraction("2/4").denominator),
    lambda x, name: (heapq.nlargest(2, [1, 5, 3]), list(heapq.merge([1, 3], [2])), bisect.bisect([1, 3], 3)),
    lambda x, name: heapq.nsmallest(1, [x, x.sum()], key=lambda part: part.ndim),
    lambda x, name: caught(lambda: heapq.heappop([]), IndexError),
    call=["blocks.3.mlp"],
)


@pytest.mark.torch("2.8-2.16")
@whole("blocks.3.mlp")
def test_paths(x, name):
    return x + 1, pathlib.Path(name).suffix, str(pathlib.PurePath(name) / "a")


@whole("blocks.3.mlp", "blocks.12.attn")
def test_a_new_argument_is_a_new_answer(x, name):
    return x * int(re.findall(r"\d+", name)[0]), re.sub(r"\d+", "N", name)


@whole('{"gains": [3.0]}', '{"gains": [3.0]}', '{"gains": [1.0, 2.0]}')
def test_each_call_gets_its_own_result(x, text):
    settings = json.loads(text)
    settings["gains"].append(1.0)
    return x * sum(settings["gains"]), settings


@pytest.mark.torch("2.7-2.16")
@whole("{}", "{")
def test_a_parse_error_can_be_caught(x, text):
    try:
        return x * len(json.loads(text))
    except json.JSONDecodeError as error:
        return x * error.pos


@whole([(0.4, 9, X * 5)], [])
def test_a_heap_may_hold_tensors(x, queue):
    for cost, index in ((0.7, 0), (0.2, 2), (0.5, 1)):
        heapq.heappush(queue, (cost, index, x * index))
    return heapq.heappop(queue)[2], heapq.heappushpop(queue, (0.6, 3, x))


@dataclasses.dataclass
class Beam:
    score: int

    def __lt__(self, other):
        return self.score > other.score


@whole()
def test_a_heap_of_objects(x):
    beams = [Beam(1), Beam(3), Beam(2)]
    heapq.heapify(beams)
    return x * heapq.heappop(beams).score * heapq.heappop(beams).score


def test_bisect_guards_the_bucket_and_not_the_size():
    def scenario(wrap):
        fn = wrap(lambda x: x * bisect.bisect_left([4, 64], x.shape[0]))
        return [fn(torch.ones(rows)) for rows in range(2, 20)]

    assert_scenario(scenario, dynamic=True)


@whole(*ROWS, dynamic=True)
def test_dynamic_sizes(x):
    return x + 1, json.dumps(list(x.shape))


@whole((X,), (-X,), fullgraph=False)
def test_an_order_that_tensors_decide_is_not_fixed(x):
    queue = [x[0]]
    heapq.heappush(queue, x[1])
    return queue[0] * 2


@pytest.mark.torch("2.11-2.16")
def test_changing_text_does_not_use_up_the_recompiles():
    fn = torch.compile(lambda x, row: (x + 1, bisect.bisect(row, "f")), backend="eager")
    assert [fn(X, [name])[1] for name in "abcdefghijkl"] == [1] * 6 + [0] * 6
    assert len(torch._dynamo.eval_frame._debug_get_cache_entry_list(fn.__wrapped__.__code__)) < 8


def test_export():
    assert_exports(lambda x: x * json.loads("[2]")[0], (X,), (-X,), strict=True)


@given(st.lists(st.integers(-9, 9), max_size=6))
def test_a_heap_has_the_same_layout(numbers):
    def fn(x, numbers):
        heap, ordered = [], []
        for number in numbers:
            heapq.heappush(heap, number)
            bisect.insort(ordered, number)
        return x + 1, heap, ordered

    torch._dynamo.reset()
    assert_compiles(fn, (X, numbers), backend="eager")
