import os
import subprocess
import sys
import textwrap
import warnings
from unittest import mock

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

import hypothesis
import pytest
import torch
import torch._dynamo

import dynamo_polyfills
from dynamo_polyfills import releases

hypothesis.settings.register_profile(
    "quick",
    max_examples=12,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    for marker in item.iter_markers("torch"):
        if releases.current() not in releases.span(marker.args[0]):
            pytest.skip(f"needs torch {marker.args[0]}")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    torch.manual_seed(0)
    # Torch 2.5 wraps the backward compiler once more in each compile, until that overflows the stack.
    settings = getattr(torch._dynamo.lookup_backend("aot_eager"), "kwargs", {})
    # It also leaves this setting off after a compile with dynamic=True has failed.
    static = torch._dynamo.config.patch(assume_static_by_default=True)
    with warnings.catch_warnings(), mock.patch.dict(settings), static:
        yield
    if releases.current() == (2, 11):  # Exporting a compiled submodule leaves Dynamo skipping resumed frames.
        frames = torch._C._dynamo.eval_frame
        frames.set_eval_frame_override(frames._EvalFrameOverride.NONE)


@pytest.fixture
def revert():
    """`dynamo_polyfills.revert`, until the end of the test."""
    # A failed export on stock torch leaves a hook on every module in the process.
    with mock.patch.dict(torch.nn.modules.module._global_buffer_registration_hooks):
        yield dynamo_polyfills.revert
    dynamo_polyfills.apply()


@pytest.fixture
def python(tmp_path):
    """Runs a script, or else arguments, in a new interpreter with the given environment variables."""

    def run(script=None, *args, status=0, **variables):
        if script is not None:
            (tmp_path / "script.py").write_text(textwrap.dedent(script))
            args = ("script.py", *args)
        done = subprocess.run(
            [sys.executable, *args],
            cwd=tmp_path,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run
