"""The on-disk caches, across processes with different patches."""

import json

import pytest

INDUCTOR = """
import contextlib, json, sys, torch
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel

def plain(q):
    return q[0, 0] @ q[0, 0]

def attend(q):
    return torch.nn.functional.scaled_dot_product_attention(q, q, q)

def scoped(q):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return attend(q), torch.backends.cuda.math_sdp_enabled()

found = {}
for name in sys.argv[1:]:
    torch._dynamo.reset()
    counters.clear()
    with sdpa_kernel(SDPBackend.MATH) if name == "math" else contextlib.nullcontext():
        compiled = torch.compile(attend if name == "math" else globals()[name], fullgraph=True)
        compiled(torch.ones(1, 2, 8, 8))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            compiled(torch.ones(1, 2, 8, 8))
    found[name] = {
        "flash": any("flash" in event.name for event in profile.events()),
        "hit": counters["aot_autograd"]["autograd_cache_hit"] > 0,
    }
print(json.dumps(found))
"""


@pytest.mark.torch("2.7-2.16")
def test_aot_autograd_and_inductor_caches(python, tmp_path):
    def run(*names, **variables):
        return json.loads(python(INDUCTOR, *names, TORCHINDUCTOR_CACHE_DIR=str(tmp_path), **variables).stdout)

    assert run("plain", "attend", DYNAMO_POLYFILLS="0")["attend"]["flash"]
    first = run("plain", "attend", "math", "scoped")
    assert first["plain"]["hit"], "a program that no patch touches has stock's key"
    assert first["attend"]["flash"] and not first["math"]["flash"]
    assert run("scoped")["scoped"] == {"flash": True, "hit": True}
    assert not run("scoped", DYNAMO_POLYFILLS_DISABLE="sdpa.params")["scoped"]["hit"]


PRECOMPILE = """
import itertools, os, torch
from torch._dynamo.utils import counters
# Stock torch can reuse the name of a loaded global when it compiles again after a guard has failed.
torch._dynamo.bytecode_transformation._unique_id_counter = itertools.count(os.getpid() * 100)
torch._dynamo.config.caching_precompile = True
torch._C._can_use_flash_attention = lambda params, debug: torch.backends.cuda.flash_sdp_enabled()

def plain(x):
    return x @ x

def asks(q):
    params = torch.backends.cuda.SDPAParams(q, q, q, None, 0.0, False, False)
    return q @ q if torch.backends.cuda.can_use_flash_attention(params) else q.t()

x = torch.arange(4.0).view(2, 2)
torch.backends.cuda.enable_flash_sdp(os.environ["FLASH"] == "1")
assert torch.equal(torch.compile(plain)(x), plain(x))
hits = counters["dynamo_cache"]["dynamo_cache_hit"]
if "DYNAMO_POLYFILLS" not in os.environ:
    assert torch.equal(torch.compile(asks)(x), asks(x))
torch._dynamo.precompile_context.PrecompileContext.save_to_dynamo_cache()
print(hits)
"""


@pytest.mark.torch("2.10-2.16")
def test_precompile(python, tmp_path):
    def hits(**variables):
        return int(python(PRECOMPILE, TORCHINDUCTOR_CACHE_DIR=str(tmp_path), **variables).stdout)

    assert hits(FLASH="1", DYNAMO_POLYFILLS="0") == 0
    assert hits(FLASH="0") == 0
    assert hits(FLASH="1") == 1
