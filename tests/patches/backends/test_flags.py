import pytest
import torch
import torch.nn.functional as F
from dynamo_polyfills.patches.backends import flags
from dynamo_polyfills.patches.backends._pinning import _pinned_operator
from torch.backends import cuda, cudnn, mkldnn

from dynamo_polyfills.hooks.operators import is_pure
from dynamo_polyfills.probing import assert_compiles, assert_exports, assert_scenario

X = torch.ones(2)
IMAGE, WEIGHT = torch.randn(4, 3, 16, 16), torch.randn(4, 3, 5, 5)


def test_every_flag_reads_as_in_eager():
    found = [
        (holder, name)
        for holder in flags.holders()
        for name in {
            *vars(type(holder)),
            "allow_tf32",
            "fp32_precision",
            "allow_fp16_reduced_precision_reduction",
        }
        if not name.startswith("_") and type(getattr(holder, name, X)) in (bool, int, str, list)
    ]
    assert len(found) >= 10
    compiled = torch.compile(
        lambda x: (x + 1, [getattr(holder, name) for holder, name in found]), fullgraph=True, backend="eager"
    )
    assert compiled(X)[1] == [getattr(holder, name) for holder, name in found]


@pytest.mark.parametrize(
    "holder, name",
    [(cudnn, "enabled"), (cudnn, "benchmark"), (mkldnn, "enabled"), (cuda.matmul, "allow_tf32")],
)
def test_a_flag_is_followed(holder, name):
    def scenario(wrap):
        wrapped, seen = wrap(lambda x: x + getattr(holder, name)), []
        for _ in range(4):
            seen.append(wrapped(X))
            setattr(holder, name, not getattr(holder, name))
        return seen

    assert_scenario(scenario, backend="eager")


@pytest.mark.parametrize("breaks", [False, True])
def test_reads_around_and_inside_a_block(breaks):
    def fn(x):
        seen = [cudnn.benchmark]
        with cudnn.flags(enabled=True, benchmark=True):
            seen.append(cudnn.benchmark)
            if breaks:
                torch._dynamo.graph_break()
            with cudnn.flags(False):
                seen.append((cudnn.enabled, cudnn.benchmark))
            seen.append(cudnn.benchmark)
        return x + 1, seen, cudnn.benchmark

    assert_compiles(fn, (X,), (X,), fullgraph=not breaks)


def test_every_block_can_be_entered():
    for module in filter(lambda module: hasattr(module, "flags"), flags.modules()):

        def fn(x, module=module):
            with module.flags():
                return x + 1

        assert_compiles(fn, (X,), backend="eager")


def convolve(image, weight):
    with mkldnn.flags(enabled=False):
        return F.conv2d(image, weight)


def operators(fn, *args):
    fn(*args)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        fn(*args)
    return {event.name for event in profile.events()}


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_the_flags_reach_the_kernel(backend):
    def uses_mkldnn(fn):
        return any("mkldnn" in name for name in operators(fn, IMAGE, WEIGHT))

    assert uses_mkldnn(F.conv2d) and not uses_mkldnn(convolve)
    assert not uses_mkldnn(torch.compile(convolve, fullgraph=True, backend=backend))


def test_gradients_dynamic_shapes_and_export():
    calls = [(IMAGE[:n].clone().requires_grad_(), WEIGHT.clone().requires_grad_()) for n in (2, 3)]
    assert_compiles(convolve, *calls, dynamic=True, rtol=1e-4, atol=1e-4)
    program = assert_exports(convolve, (IMAGE, WEIGHT), strict=True)
    assert "polyfills" not in program.graph_module.code


def test_the_flags_reach_a_custom_operator():
    @torch.library.custom_op("tests::shift_if_benchmarking", mutates_args=())
    def shift(x: torch.Tensor) -> torch.Tensor:
        return x + cudnn.benchmark

    shift.register_fake(torch.empty_like)

    def fn(x):
        with cudnn.flags(benchmark=True):
            y = shift(x) @ x
        return y, shift(x)

    assert_compiles(fn, (X,))


@pytest.mark.gpu
@pytest.mark.parametrize("enabled", [True, False])
def test_cudnn_flags_reach_the_kernel(enabled):
    def fn(image, weight):
        with cudnn.flags(enabled=enabled):
            return F.conv2d(image, weight)

    used = operators(torch.compile(fn, fullgraph=True), IMAGE.cuda(), WEIGHT.cuda())
    assert ("aten::cudnn_convolution" in used) == enabled


def test_a_pinned_operator_is_declared_as_the_one_it_wraps():
    tags = [
        getattr(torch.Tag, name)
        for name in ("nondeterministic_seeded", "cudagraph_unsafe")
        if hasattr(torch.Tag, name)
    ]
    torch.library.define("tests::noise_on_host", "(Tensor x) -> Tensor", tags=tags)
    noise, product = map(_pinned_operator, (torch.ops.tests.noise_on_host.default, torch.ops.aten.mm.default))
    assert set(tags) <= set(noise.tags) and not is_pure(noise)
    assert set(tags).isdisjoint(product.tags) and is_pure(product)
