"""Members of a dict that are chosen by a data-dependent number."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

pytestmark = pytest.mark.torch("2.7-2.16")

X = torch.tensor([1.0, -2.0])
ACTIVATIONS = {0: torch.relu, 2: torch.tanh, -1: torch.exp, "other": None}


def calls(*numbers):
    return [(X, torch.tensor(number)) for number in numbers]


def test_an_integer_key(agrees):
    agrees(lambda x, n: ACTIVATIONS[(n + 0).item()](x), *calls(0, 2, -1, 1))


def test_a_module_by_its_name(agrees):
    experts = nn.ModuleDict(
        {name: nn.Linear(2, 2) for name in ("expert_0", "shared", "expert_1", "expert_01")}
    )
    agrees(lambda x, n: experts[f"expert_{n}"](x), *calls(0, 1, 2))


def test_a_name_from_a_python_integer(agrees):
    scales = {"by_0": 2.0, "by_1": 3.0}
    agrees(lambda x, n: x * scales[f"by_{int(n > 0)}"], *calls(0, 5))


@pytest.mark.slow
@given(st.sets(st.integers(-3, 12), min_size=1, max_size=4), st.sampled_from(["", "d", "02d", "3"]))
def test_any_keys_and_width(agrees, numbers, spec):
    table = {f"a1{number:{spec}}7": X * number for number in numbers}
    agrees(lambda x, n: x + table[f"a1{n:{spec}}7"], *calls(*numbers, 13), backend="eager")
