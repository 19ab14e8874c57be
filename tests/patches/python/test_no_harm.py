import collections
import copy
import json
import math
import re

import pytest
import torch

from dynamo_polyfills.probing import assert_compiles
from tests.patches.python.programs import ROWS, X

Pair = collections.namedtuple("Pair", "low high")


def ordinary(x, options):
    pair = Pair(x.min(), x.max())
    names = {f"part{n}": x * n for n in range(2)}
    try:
        y = names["part1"] / math.sqrt(x.shape[0]) + len(str(options["gain"]))
    except KeyError:
        y = x
    return y * int(options["gain"]) + pair.high if x.shape[0] > 3 else y - pair.low


def test_a_program_that_stock_compiles_keeps_its_graphs(revert):
    def graphs():
        torch._dynamo.reset()
        found = []
        fn = torch.compile(
            ordinary, backend=lambda graph, _: found.append(graph.code) or graph, fullgraph=True
        )
        for (x,) in ROWS:
            fn(x, {"gain": 2})
        return found

    patched = graphs()
    revert("python")
    assert patched == graphs()


@pytest.mark.slow
def test_inductor():
    def fn(x, text):
        snapshot = copy.deepcopy({"view": (x * 2)[1:, 1], "all": x})
        x.add_(json.loads(text)[0] * len(re.findall(r"\d", text)))
        return snapshot, f"{x.shape[0]:03d}"

    assert_compiles(fn, *[(x * X[0], "[2]") for (x,) in ROWS], backend="inductor", dynamic=True)
