import pytest
import torch
import torch.nn.attention.bias as bias
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.backends import cuda
from torch.backends.cuda import SDPAParams
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from dynamo_polyfills.probing import assert_compiles, assert_exports, assert_same, assert_scenario


def tensors(length=8, dim=8, kv_length=None, **options):
    return torch.randn(2, 4, length, dim, **options), torch.randn(2, 2, kv_length or length, dim, **options)


def grouped(q, kv):
    if cuda.can_use_flash_attention(SDPAParams(q, kv, kv, None, 0.0, True, True)):
        return F.scaled_dot_product_attention(q, kv, kv, is_causal=True, enable_gqa=True) + 1
    kv = kv.repeat_interleave(2, 1)
    return F.scaled_dot_product_attention(q, kv, kv, is_causal=True)


@pytest.fixture
def picky_kernel(monkeypatch):
    """Without a GPU the real check always says no."""

    def eligible(p, debug=False):
        fits = (
            p.query.dtype == torch.float64 and p.query.shape[-1] <= 8 and p.query.shape[2] == p.key.shape[2]
        )
        return bool(fits and cuda.flash_sdp_enabled())

    monkeypatch.setattr(torch._C, "_can_use_flash_attention", eligible)


@pytest.mark.parametrize(
    "check",
    [
        lambda p: cuda.can_use_flash_attention(params=p, debug=False),
        lambda p: torch.backends.cuda.can_use_efficient_attention(p),
        lambda p: torch.nn.attention.can_use_flash_attention(p),
        lambda p: torch._C._can_use_flash_attention(p, False),
        lambda p: isinstance(p, SDPAParams) and type(p) is SDPAParams and hasattr(p, "key"),
        lambda p: p.query * p.dropout if p.is_causal and p.attn_mask is None and p.enable_gqa else p.value,
    ],
)
def test_call_forms_and_fields(check):
    assert_compiles(lambda q, kv: q + check(SDPAParams(q, kv, kv, None, 0.25, True, True)), tensors())


def test_fields_are_converted_as_in_eager():
    def fn(q):
        p = SDPAParams(q, q, q, q > 0, 0, q.shape[2] > 4, False)
        return p.dropout, p.is_causal, p.attn_mask

    assert_compiles(fn, tensors(8)[:1], tensors(3)[:1], dynamic=True)


def test_wrong_arguments_raise_where_the_program_can_catch_them():
    def fn(q):
        try:
            SDPAParams(q, q, q, None, 0.0, False)
        except TypeError:
            return q + 1

    assert_compiles(fn, tensors()[:1])


def test_gradients_and_checkpointing():
    assert_compiles(lambda *qkv: checkpoint(grouped, *qkv, use_reentrant=False), tensors(requires_grad=True))


@pytest.mark.parametrize("strict", [True, False])
def test_export(strict):
    assert_exports(grouped, tensors(), strict=strict)


def test_the_object_enters_leaves_and_outlives_a_break():
    def fn(p):
        made = SDPAParams(p.query + 1, p.key, p.value, None, 0.5, not p.is_causal, False)
        torch._dynamo.graph_break()
        return made, p, made.query + cuda.can_use_flash_attention(made)

    compiled, (q, _) = torch.compile(fn, backend="aot_eager"), tensors()
    for causal in (True, False):
        given_params = SDPAParams(q, q, q, None, 0.0, causal, False)
        made, returned, total = compiled(given_params)
        assert type(made) is SDPAParams and returned is given_params
        assert_same((made.query, made.dropout, made.is_causal, total), (q + 1, 0.5, not causal, q + 1))


def test_the_object_reaches_a_function_allowed_in_the_graph():
    @torch.compiler.allow_in_graph
    def doubled(p):
        return p.query * 2

    assert_compiles(lambda q: doubled(SDPAParams(q, q, q, None, 0.0, False, False)), tensors()[:1])


def test_the_answer_follows_dtype_and_dynamic_shapes(picky_kernel):
    shape = st.tuples(
        st.sampled_from([5, 9]), st.sampled_from([8, 16]), st.sampled_from([5, 9]), st.booleans()
    )

    def ask(q, kv):
        return q + cuda.can_use_flash_attention(SDPAParams(q, kv, kv, None, 0.0, True, True))

    @given(st.lists(shape, min_size=2, max_size=3))
    def check(shapes):
        calls = [tensors(*sizes, dtype=torch.float64 if wide else torch.float32) for *sizes, wide in shapes]
        assert_compiles(ask, *calls, dynamic=True, backend="eager")

    check()


def test_the_answer_follows_flags_inside_and_outside(picky_kernel):
    def fn(q, kv):
        with sdpa_kernel(SDPBackend.MATH):
            inside = grouped(q, kv)
        return inside, grouped(q, kv)

    def scenario(wrap):
        torch.manual_seed(0)
        wrapped, args = wrap(fn), tensors(dtype=torch.float64)
        first = wrapped(*args)
        with sdpa_kernel(SDPBackend.MATH):
            return first, wrapped(*args)

    assert_scenario(scenario)


@pytest.mark.parametrize("make", [bias.causal_lower_right, bias.causal_upper_left])
def test_causal_bias(make):
    def fn(q, kv):
        mask = make(q.shape[2], kv.shape[2])
        kv = kv.repeat_interleave(2, 1)
        return F.scaled_dot_product_attention(q, kv, kv, attn_mask=mask), mask._materialize()

    assert_compiles(fn, *(tensors(q, kv_length=kv, requires_grad=True) for q, kv in ((3, 7), (5, 9), (6, 6))))


def test_causal_bias_passed_in_and_returned():
    def fn(q, kv, mask):
        return F.scaled_dot_product_attention(q, kv, kv, mask), bias.causal_lower_right(2, mask.seq_len_kv)

    args = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 5, 8), bias.causal_lower_right(3, 5)
    result, mask = torch.compile(fn, fullgraph=True, backend="eager")(*args)
    assert_same(result, fn(*args)[0])
    assert type(mask) is bias.CausalBias and (mask.seq_len_q, mask.seq_len_kv) == (2, 5)


@pytest.mark.torch("2.8-2.16")
def test_a_size_from_data_is_not_guessed(monkeypatch):
    def eligible(p, debug=False):
        has_rows = p.query.shape[2] != 0
        return has_rows.node.guard_or_false("", 0) if isinstance(has_rows, torch.SymBool) else has_rows

    def ask(q, keep):
        q = q[:, :, keep]
        return q + cuda.can_use_flash_attention(SDPAParams(q, q, q, None, 0.0, False, False))

    monkeypatch.setattr(torch._C, "_can_use_flash_attention", eligible)
    q = tensors()[0]
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_compiles(ask, (q, torch.arange(8) > 2), (q, torch.arange(8) > 8), fullgraph=False)


@pytest.mark.torch("2.14-2.16")
def test_the_answer_follows_the_storage_offset(monkeypatch):
    def ask(row):
        q = row[1:].view(1, 1, 2, 8)
        return torch.ones(1) + cuda.can_use_efficient_attention(SDPAParams(q, q, q, None, 0.0, False, False))

    def scenario(wrap):
        step = wrap(ask)
        return [step(torch.empty(32, device="meta")[start : start + 17]) for start in (0, 1, 3, 4, 7)]

    monkeypatch.setattr(
        torch._C, "_can_use_mem_efficient_attention", lambda p, debug: p.query.storage_offset() % 4 == 0
    )
    assert_scenario(scenario, backend="eager")


@pytest.mark.torch("2.14-2.16")
@pytest.mark.parametrize(("device", "graphs"), [("cpu", 1), ("meta", 4)])
def test_offsets_that_are_aligned_alike_share_a_graph(device, graphs):
    def ask(q):
        return q + cuda.can_use_efficient_attention(SDPAParams(q, q, q, None, 0.0, False, False))

    counter, memory = torch._dynamo.testing.CompileCounter(), torch.zeros(32, device=device).half()
    step = torch.compile(ask, fullgraph=True, backend=counter)
    for start in range(16):
        step(memory[start : start + 8].view(1, 1, 1, 8))
    assert counter.frame_count == graphs
