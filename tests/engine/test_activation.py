"""Loading, in new processes. The package must be installed, so that torch finds its entry point."""

import json

import pytest

COMPILES = """
def compiles():
    import torch

    def fn(x):
        return x + torch.backends.cuda.flash_sdp_enabled() + torch.cuda.device_count()

    try:
        torch.compile(fn, fullgraph=True, backend="eager")(torch.ones(1))
    except torch._dynamo.exc.Unsupported:
        return False
    return True
"""


def test_torch_alone_loads_the_patches_lazily_and_in_any_thread(python):
    script = """
import sys, torch
from concurrent.futures import ThreadPoolExecutor
assert "dynamo_polyfills" in sys.modules
assert not {"torch._dynamo", "dynamo_polyfills.registry", "rich"} & set(sys.modules)
import dynamo_polyfills
assert {s.id: s.state for s in dynamo_polyfills.status()}["sdpa.params"] == "waiting"
assert "torch._dynamo" not in sys.modules
pool = ThreadPoolExecutor(1)  # A CUDA build of 2.11 without a driver crashes once this thread has ended.
assert pool.submit(compiles).result()
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
torch._dynamo.reset()
assert compiles()
assert not [s for s in dynamo_polyfills.status() if s.state == "failed"]
"""
    python(COMPILES + script, GLOO_SOCKET_IFNAME="lo")


def test_import_before_torch_and_through_inductor(python):
    script = """
import sys, dynamo_polyfills
assert "torch" not in sys.modules
import torch._inductor.compile_fx
assert compiles()
assert not [s for s in dynamo_polyfills.status() if s.state == "failed"]
"""
    python(COMPILES + script, TORCH_DEVICE_BACKEND_AUTOLOAD="0")


def test_import_after_a_first_compile_drops_its_graph_breaks(python):
    script = """
import torch
graphs = []

@torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
def fn(x):
    return x.sin() * (torch.backends.cuda.flash_sdp_enabled() + torch.cuda.device_count())

fn(torch.ones(1))
assert len(graphs) == 2
import dynamo_polyfills
fn(torch.ones(1))
assert len(graphs) == 3
"""
    python(script, TORCH_DEVICE_BACKEND_AUTOLOAD="0")


def test_switched_off(python):
    script = """
import sys
assert not compiles()
assert "wrapt" not in sys.modules or "dynamo_polyfills.registry" not in sys.modules
import dynamo_polyfills
dynamo_polyfills.apply()
assert {s.state for s in dynamo_polyfills.status()} == {"disabled"} and not compiles()
"""
    python(COMPILES + script, DYNAMO_POLYFILLS=" Off ")


def test_typing_mistakes_warn_and_never_fail_the_import(python):
    done = python(
        None,
        *("-W", "error:dynamo-polyfills", "-m", "dynamo_polyfills", "status", "--json"),
        DYNAMO_POLYFILLS="froce",
        DYNAMO_POLYFILLS_DISABLE="Backends.* , sdpa.parms  sdpa.stale-kernel",
    )
    assert "'froce'" in done.stderr and "'force'" in done.stderr
    assert "'sdpa.parms'" in done.stderr and "'sdpa.params'" in done.stderr
    states = {patch["id"]: patch["state"] for patch in json.loads(done.stdout)["patches"]}
    assert states["backends.queries"] == states["sdpa.stale_kernel"] == "disabled"
    assert states["sdpa.params"] == "applied"


@pytest.mark.parametrize("switch, lines", [("", 1), ("force", 0)])
def test_an_untested_release(python, switch, lines):
    script = """
import torch, torch._dynamo
real, torch.__version__ = torch.__version__, "3.0.0"
import dynamo_polyfills
torch._dynamo.reset()
print({s.id: s.state for s in dynamo_polyfills.status()}["backends.queries"])
for shift in (1, 2):
    if not dynamo_polyfills.settings.mode() == "force":
        torch.compile(lambda x: x + shift, backend="eager")(torch.ones(1))
"""
    done = python(script, DYNAMO_POLYFILLS=switch, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    assert done.stdout.strip() == ("applied" if switch else "unsupported")
    assert done.stderr.count("DYNAMO_POLYFILLS=force") == lines


def test_data_loader_workers(python):
    script = """
import torch

class Checks(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        torch._dynamo.reset()
        return compiles()

if __name__ == "__main__":
    # A process that has started CUDA cannot use it after a fork.
    for start in ("spawn",) if torch.cuda.is_available() else ("fork", "spawn"):
        assert compiles()
        assert all(torch.utils.data.DataLoader(Checks(), num_workers=1, multiprocessing_context=start))
"""
    python(COMPILES + script)
