import functools
import sys

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention as flex

from dynamo_polyfills import releases
from dynamo_polyfills.probing import assert_compiles, assert_same


def causal(b, h, q, kv):
    return q >= kv


def documents(length, size, device="cpu"):
    ids = torch.arange(length, device=device) // size
    return lambda b, h, q, kv: (ids[q] == ids[kv]) & (q >= kv)


def compiled(backend="aot_eager", **options):
    return torch.compile(flex.create_block_mask, fullgraph=True, backend=backend, **options)


def fields(mask):
    return {name: value for name, value in vars(mask).items() if name != "mask_mod"}


def assert_like_eager(build, mask_mod, *sizes, **options):
    mask = build(mask_mod, *sizes, device="cpu", **options)
    assert type(mask) is flex.BlockMask and mask.mask_mod is mask_mod
    assert_same(fields(mask), fields(flex.create_block_mask(mask_mod, *sizes, device="cpu", **options)))
    return mask


def touched_blocks(mask_mod, length, block=128):
    positions = torch.arange(length)
    dense = F.pad(mask_mod(0, 0, positions[:, None], positions), (0, -length % block) * 2)
    return dense.unflatten(0, (-1, block)).unflatten(2, (-1, block)).any(3).any(1)


@pytest.mark.parametrize("length", [512, 1023])
def test_document_masks(length):
    mask_mod = documents(length, 127)
    mask = assert_like_eager(compiled(), mask_mod, None, None, length, length)
    assert_same(mask.to_dense()[0, 0].bool(), touched_blocks(mask_mod, length))


@pytest.mark.slow
def test_combined_masks_and_other_block_sizes():
    mask_mod = flex.and_masks(documents(330, 90), lambda b, h, q, kv: q - kv < 50 + h)
    assert_like_eager(compiled(), mask_mod, 2, 2, 200, 330, BLOCK_SIZE=(64, 32))


def test_a_short_query():
    assert_like_eager(compiled(), documents(256, 90), 1, 1, 5, 256)


@pytest.mark.slow
def test_inductor():
    assert_like_eager(compiled("inductor"), documents(300, 70), None, None, 300, 300)


@pytest.mark.parametrize(
    "lengths", [(256, 512, 768), pytest.param((300, 512, 1023), marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize("indexes", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_three_sizes_take_two_graphs(lengths, indexes):
    counter = CompileCounterWithBackend("aot_eager")
    build = compiled(counter)
    for step, length in enumerate(lengths):
        mask_mod = documents(length, 100) if indexes else causal
        assert_like_eager(build, mask_mod, 2 + step, 5 + step, length, length)
    assert counter.frame_count <= 2


POINTS = torch.arange(16.0).view(8, 2) % 3
DYNAMIC_MODS = {
    "pointwise": flex.and_masks(causal, lambda b, h, q, kv: (POINTS[q, h] - kv).abs().int() < 2 + b),
    "reduction": lambda b, h, q, kv: (POINTS[q] - POINTS[kv]).abs().sum() < 2,
    "constant": flex.noop_mask,
    "score": lambda score, b, h, q, kv: torch.where(q > kv, score, -torch.inf),
}


@pytest.mark.parametrize("mod", DYNAMIC_MODS.values(), ids=DYNAMIC_MODS)
def test_create_mask_with_dynamic_sizes(mod):
    def program(x):
        return x * flex.create_mask(mod, 3, 2, x.size(0), x.size(1), device="cpu")

    x = torch.ones(5, 7)
    torch._dynamo.maybe_mark_dynamic(x, (0, 1))
    assert_same(torch.compile(program, fullgraph=True, backend="aot_eager")(x), program(x))


def test_a_mask_mod_defined_in_the_model():
    def program(ids):
        def same_document(b, h, q, kv):
            return ids[b, q] == ids[b, kv]

        return flex.create_block_mask(same_document, 2, None, 200, 200, device="cpu")

    ids = torch.arange(400).view(2, 200) // 150
    got, want = torch.compile(program, fullgraph=True, backend="aot_eager")(ids), program(ids)
    assert_same(fields(got), fields(want))
    assert got.mask_mod(0, 0, 0, 149) and not got.mask_mod(0, 0, 0, 150)


def window(width, b, h, q, kv):
    return q - kv < width


LOCAL_MODS = {
    "default": lambda x: lambda b, h, q, kv, width=2: q - kv < width,
    "score": lambda x: lambda score, b, h, q, kv: torch.where(x[q] > x[kv], score, -torch.inf),
    "partial": lambda x: functools.partial(window, 2),
    "combined": lambda x: flex.or_masks(causal, lambda b, h, q, kv: x[kv] > 1),
}


@pytest.mark.parametrize("make", LOCAL_MODS.values(), ids=LOCAL_MODS)
def test_create_mask(make):
    if make is LOCAL_MODS["partial"] and (sys.version_info >= (3, 12) or releases.current() == (2, 10)):
        pytest.skip("the signature of a partial made in the region is not traced here")
    assert_compiles(lambda x: x * flex.create_mask(make(x), 1, 2, 4, 4, device="cpu"), (torch.arange(4.0),))


def test_slicing_in_the_region():
    mask = flex.create_block_mask(causal, 2, 2, 512, 512, device="cpu")
    assert_compiles(lambda row: mask[:, :, row].kv_num_blocks + 1, (torch.tensor([2]),))


@hypothesis.given(st.integers(128, 400), st.integers(1, 200))
def test_eager_takes_any_length(length, size):
    mask = flex.create_block_mask(documents(length, size), 1, 1, length, length, device="cpu")
    assert_same(mask.to_dense()[0, 0].bool(), touched_blocks(documents(length, size), length))


@pytest.mark.torch("2.5")
@pytest.mark.parametrize("mask_mod", [causal, documents(256, 300)])
def test_calls_that_stock_runs_keep_their_result(mask_mod, revert):
    mended = assert_like_eager(compiled(), mask_mod, 1, 1, 200, 200)
    revert("flex_attention.ragged_lengths")
    assert_same(fields(mended), fields(flex.create_block_mask(mask_mod, 1, 1, 200, 200, device="cpu")))


def test_an_index_past_the_end_within_the_lengths_still_raises():
    with pytest.raises(IndexError):
        flex.create_block_mask(documents(150, 10), 1, 1, 200, 200, device="cpu")


def assert_attends(device, attend):
    q, mask_mod = torch.randn(1, 2, 256, 16, device=device), documents(256, 100, device)
    mask = compiled()(mask_mod, None, None, 256, 256, device=device)
    positions = torch.arange(256, device=device)
    want = F.scaled_dot_product_attention(q, q, q, mask_mod(0, 0, positions[:, None], positions))
    torch.testing.assert_close(attend(q, q, q, block_mask=mask), want, rtol=2e-3, atol=2e-3)


@pytest.mark.torch("2.6-2.16")
def test_flex_attention_takes_the_mask():
    assert_attends("cpu", flex.flex_attention)


@pytest.mark.gpu
def test_the_fused_kernel_takes_the_mask():
    assert_attends("cuda", torch.compile(flex.flex_attention, fullgraph=True))
