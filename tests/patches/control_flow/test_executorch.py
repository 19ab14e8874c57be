"""The example goes through ExecuTorch's lowering and runtime, and matches eager on two trees."""

import runpy
from pathlib import Path

import pytest


@pytest.mark.slow
def test_draft_tree(capsys):
    pytest.importorskip("executorch.runtime")
    runpy.run_path(str(Path(__file__).parents[3] / "examples/draft_tree.py"), run_name="__main__")
    assert capsys.readouterr().out.count("tensor(") == 2
