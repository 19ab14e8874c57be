"""A seeded sample of `python -m tools.search.sweep`.

It has a process of its own, because importing torch's tables freezes the flags in `torch.backends`.
"""

import collections
import re

import pytest

pytestmark = pytest.mark.torch("2.6-2.16")

SCRIPT = """
    from tools.search.sweep import main

    main(["--match", "^foreach_inplace:.* (arm|value) plain", "--sample", "6"])
    main(["--match", "^(inplace|fused|out):.* plain", "--sample", "10"])
    main(["--sample", "16"])
    main(["--match", "^foreach_inplace:_foreach_mul (arm|value) plain", "--backend", "inductor"])
"""


def test_a_sample_of_torchs_tables(python, pytestconfig):
    output = python(SCRIPT, PYTHONPATH=str(pytestconfig.rootpath)).stdout
    outcomes = collections.Counter(re.findall(r"^ *\d+ ([a-z]+) +[\d.]+s ", output, re.MULTILINE))
    assert outcomes.total() == 34, output
    assert set(outcomes) <= {"right", "declined", "stock", "skipped"}, output
    assert outcomes["right"] > 2 * outcomes["declined"] + outcomes["stock"] + outcomes["skipped"], output
