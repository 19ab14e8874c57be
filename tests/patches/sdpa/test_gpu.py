"""Eligibility answers and the kernel that runs, on real hardware."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from dynamo_polyfills.probing import assert_compiles

pytestmark = pytest.mark.gpu
BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def answers(q, kv, mask, causal):
    params = cuda.SDPAParams(q, kv, kv, mask, 0.0, causal, q.shape[1] != kv.shape[1])
    checks = cuda.can_use_flash_attention, cuda.can_use_efficient_attention, cuda.can_use_cudnn_attention
    return q + 1, [check(params) for check in checks]


def kernels(fn, *args):
    fn(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fn(*args)
    names = {event.name for event in profile.events()}
    return {
        kind
        for kind in ("flash", "efficient", "cudnn")
        if f"aten::_scaled_dot_product_{kind}_attention" in names
    }


def make(*shape, dtype=torch.float16):
    return torch.randn(*shape, device="cuda", dtype=dtype)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_answers_match_eager(dynamic, dtype):
    calls = [
        (make(2, 4, 64, dim, dtype=dtype), make(2, heads, length, dim, dtype=dtype), None, True)
        for dim, heads, length in itertools.product((64, 20, 512), (4, 2), (64, 96))
    ]
    calls.append((*calls[0][:2], make(2, 4, 64, 64, dtype=dtype), False))
    assert len({tuple(answers(*args)[1]) for args in calls}) > 1
    with torch._dynamo.config.patch(cache_size_limit=32):
        assert_compiles(answers, *calls, dynamic=dynamic)


def test_answers_and_kernel_follow_the_caller():
    ask = torch.compile(answers, fullgraph=True)
    attend = torch.compile(lambda q: F.scaled_dot_product_attention(q, q, q), fullgraph=True)
    q, seen = make(2, 4, 128, 64), []
    for backend in BACKENDS:
        with sdpa_kernel(backend):
            assert ask(q, q, None, True)[1] == answers(q, q, None, True)[1]
            seen.append(kernels(attend, q))
    assert seen == [{"cudnn"}, {"flash"}, {"efficient"}]


@pytest.mark.torch("2.6-2.16")
@pytest.mark.parametrize("first", range(3))
def test_priority_picks_the_kernel(first):
    def attend(q):
        with sdpa_kernel(BACKENDS[first:] + BACKENDS[:first], set_priority=True):
            return F.scaled_dot_product_attention(q, q, q)

    q = make(2, 4, 128, 64)
    wanted = kernels(attend, q)
    assert len(wanted) == 1 and kernels(torch.compile(attend, fullgraph=True), q) == wanted


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_causal_bias(dtype):
    from torch.nn.attention.bias import causal_lower_right

    def attend(q, kv):
        return F.scaled_dot_product_attention(q, kv, kv, causal_lower_right(q.shape[2], kv.shape[2]))

    assert_compiles(attend, (make(2, 4, 16, 64, dtype=dtype), make(2, 4, 64, 64, dtype=dtype)))
