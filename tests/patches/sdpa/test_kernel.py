import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from dynamo_polyfills.patches.sdpa._flags import attention_flags
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from dynamo_polyfills.probing import assert_compiles, assert_exports, assert_scenario

MATH, FLASH, CUDNN = SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION
# The flash kernel keeps this layout and the math kernel does not, so strides show which one ran.
Q = torch.randn(2, 8, 4, 8).transpose(1, 2)


@pytest.fixture(autouse=True)
def flags_are_restored():
    before = attention_flags()
    yield
    assert attention_flags() == before


def attend(q):
    return F.scaled_dot_product_attention(q, q, q)


def under(*args, **kwargs):
    def fn(q):
        with sdpa_kernel(*args, **kwargs) as bound:
            return attend(q), cuda.flash_sdp_enabled(), bound

    return fn


def nested(q):
    with sdpa_kernel([FLASH, MATH]):
        with sdpa_kernel(SDPBackend.MATH):
            inner = attend(q)
        return inner, attend(q)


def stacked(q):
    with contextlib.ExitStack() as stack:
        stack.enter_context(sdpa_kernel(MATH))
        inner = attend(q)
    return inner, attend(q)


def legacy(q):
    with cuda.sdp_kernel(enable_flash=False):
        return attend(q)


def caught(q):
    try:
        with sdpa_kernel(MATH):
            raise KeyError("missing")
    except KeyError:
        return attend(q)


class Decorated(torch.nn.Module):
    @sdpa_kernel(MATH)
    def forward(self, q):
        return attend(q)


DECORATED = Decorated()
FORMS = {
    "single": under(MATH),
    "list": under([FLASH, MATH]),
    "keyword": under(backends=[MATH]),
    "nested": nested,
    "exit stack": stacked,
    "sdp_kernel": legacy,
    "decorated method": lambda q: (DECORATED(q), attend(q)),
    "decorated inside": lambda q: sdpa_kernel(MATH)(attend)(q),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("fn", FORMS.values(), ids=FORMS)
def test_call_forms(fn):
    assert_compiles(fn, (Q,))


@pytest.mark.torch("2.7-2.16")
def test_a_caught_exception_leaves_the_block():
    assert_compiles(caught, (Q,))


def test_decorators_that_differ_only_in_their_backend():
    functions = [sdpa_kernel(backend)(attend) for backend in (MATH, FLASH)]
    assert_compiles(lambda q, fn: fn(q), *((Q, fn) for fn in functions))


def test_backend_as_an_argument():
    def fn(q, backend):
        with sdpa_kernel(backend):
            return attend(q), backend == MATH

    assert_compiles(fn, (Q, MATH), (Q, FLASH), (Q, MATH))


def test_gradients_and_export():
    assert_compiles(nested, (Q.clone().requires_grad_(),))
    assert_exports(lambda q: under(MATH)(q)[0], (Q,), strict=True)


@pytest.mark.torch("2.6-2.16")
@pytest.mark.parametrize("breaks", [False, True])
def test_priority_reaches_the_kernel(breaks):
    @torch.library.custom_op("tests::priority", mutates_args=())
    def priority(q: torch.Tensor) -> torch.Tensor:
        return torch.tensor([int(backend) for backend in torch._C._get_sdp_priority_order()[:2]])

    priority.register_fake(lambda q: q.new_empty(2, dtype=torch.long))

    def fn(q):
        with sdpa_kernel([CUDNN, MATH], set_priority=True):
            if breaks:
                torch._dynamo.graph_break()
            return priority(q)

    order = torch._C._get_sdp_priority_order()
    assert_compiles(fn, (Q,), backend="eager", fullgraph=not breaks)
    torch._C._set_sdp_priority_order(order)  # Eager's own exit reorders the backends that are switched off.


def test_a_graph_break_keeps_the_backend():
    def fn(q):
        with sdpa_kernel(MATH):
            first = attend(q)
            torch._dynamo.graph_break()
            second = attend(q)
        return first, second, attend(q)

    assert_compiles(fn, (Q,), (Q,), fullgraph=False)


def test_flags_are_restored_after_a_failed_compile():
    def fn(q):
        with sdpa_kernel(MATH):
            return q @ q[0, 0, 0, :3]

    with pytest.raises(RuntimeError):
        torch.compile(fn, fullgraph=True, backend="aot_eager")(Q)


@pytest.mark.parametrize("fn", [attend, nested])
def test_the_caller_chooses_the_kernel(fn):
    def scenario(wrap):
        wrapped, seen = wrap(fn), []
        for backend in (FLASH, MATH, FLASH):
            with sdpa_kernel(backend):
                seen.append((wrapped(Q)[-1].stride(), attention_flags()))
        return seen

    assert_scenario(scenario)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_the_deprecation_warns_on_each_call(backend):
    def fn(x):
        with torch.backends.cuda.sdp_kernel(enable_flash=False):
            return x + 1

    def scenario(wrap):
        step = wrap(fn)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step(torch.ones(2)), step(torch.ones(2))
        return [(w.filename, w.lineno) for w in caught if "sdp_kernel" in str(w.message)]

    assert_scenario(scenario, backend=backend)
