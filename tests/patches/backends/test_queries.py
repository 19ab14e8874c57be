import importlib.metadata
import importlib.util
import inspect
import re

import pytest
import torch
from dynamo_polyfills.patches.backends import flags, queries
from hypothesis import given
from hypothesis import strategies as st
from packaging import version
from torch.backends import cuda

from dynamo_polyfills.probing import assert_compiles, assert_same, assert_scenario

X = torch.ones(2)
ARGUMENTS = {
    "is_autocast_available": ("cpu",),
    "is_macos_or_newer": (13, 0),
    "can_device_access_peer": (0, 0),
}
QUERIES = queries.functions(queries.FACTS) + queries.functions(queries.SETTINGS)
QUERIES += queries.functions(queries.PREFERENCES)


def runs_eagerly(query):
    try:
        query(*ARGUMENTS.get(query.__name__, ()))
    except Exception:
        return False
    return True


def test_every_query_answers_as_in_eager():
    for query in filter(runs_eagerly, QUERIES):
        args = ARGUMENTS.get(query.__name__, ())
        torch._dynamo.reset()
        compiled = torch.compile(lambda x, q=query, a=args: (x + 1, q(*a)), fullgraph=True, backend="eager")
        assert repr(compiled(X)[1]) == repr(query(*args)), query


def test_no_public_query_under_torch_backends_is_missing():
    for module in flags.modules():
        for name, function in vars(vars(module).get("m", module)).items():
            is_query = re.fullmatch(r"is_\w+|get_\w+|version|[a-z]\w+_(enabled|allowed)|preferred_\w+", name)
            if is_query and inspect.isroutine(function) and function.__module__ == module.__name__:
                # Stock torch traces the first three.
                traced = name in ("is_acceptable", "get_fastpath_enabled", "set_fastpath_enabled")
                assert traced or getattr(module, name) in QUERIES, f"{module.__name__}.{name}"


@pytest.mark.parametrize(
    "read, write, other",
    [
        (cuda.flash_sdp_enabled, cuda.enable_flash_sdp, False),
        (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp, False),
        (cuda.math_sdp_enabled, cuda.enable_math_sdp, False),
        (cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp, True),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "high"),
        (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled, False),
    ],
)
def test_settings_are_followed(read, write, other):
    def scenario(wrap):
        wrapped, original = wrap(lambda x: (x + 1, read())), read()
        seen = [wrapped(X)]
        try:
            write(other)
            seen.append(wrapped(X))
        finally:
            write(original)
        return seen, wrapped(X)

    assert_scenario(scenario, backend="eager")


def test_answers_can_be_compared():
    def fn(x):
        default = cuda.preferred_linalg_library() == torch._C._LinalgBackend.Default
        return x + default + torch.amp.is_autocast_available(device_type="cpu") + (torch.__version__ >= "2.5")

    assert_compiles(fn, (X,))


def test_a_setter_after_a_read_breaks_the_graph():
    def fn(x):
        before = cuda.flash_sdp_enabled()
        cuda.enable_flash_sdp(False)
        return x + before

    compiled = torch.compile(fn, backend="aot_eager")
    try:
        assert_same([compiled(X), compiled(X)], [X + 1, X])
    finally:
        cuda.enable_flash_sdp(True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_a_failing_query_raises_in_the_program():
    def fn(x):
        try:
            return x + torch.cuda.get_device_capability()[0]
        except (AssertionError, RuntimeError):
            return x - 1

    assert_compiles(fn, (X,))


def test_a_package_installed_later_is_found(tmp_path, monkeypatch):
    def fn(x):
        try:
            found = importlib.metadata.version("late-package")
        except importlib.metadata.PackageNotFoundError:
            found = None
        return x + 1, found, importlib.util.find_spec("late_package") is not None

    monkeypatch.syspath_prepend(tmp_path)
    compiled = torch.compile(fn, fullgraph=True, backend="eager")
    assert compiled(X)[1:] == (None, False)
    (tmp_path / "late_package.py").touch()
    (tmp_path / "late_package-1.2.dist-info").mkdir()
    (tmp_path / "late_package-1.2.dist-info/METADATA").write_text("Name: late-package\nVersion: 1.2\n")
    assert compiled(X)[1:] == fn(X)[1:] == ("1.2", True)


def test_other_files_on_the_import_path_cause_no_recompile(tmp_path, monkeypatch):
    def fn(x):
        spec = importlib.util.find_spec(name="this")
        return x + bool(spec) + len(spec.name) + (not importlib.util.find_spec("os.path"))

    monkeypatch.syspath_prepend(tmp_path)
    compiled = torch.compile(fn, fullgraph=True, backend="eager")
    assert_same(compiled(X), fn(X))
    (tmp_path / "checkpoint.pt").touch()
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_same(compiled(X), fn(X))


VERSIONS = st.from_regex(r"\A[12]\.[0-9]{1,2}(\.[0-9])?(rc1|\.dev3|\+cpu)?\Z")


@given(VERSIONS, VERSIONS)
def test_versions_compare_as_in_eager(left, right):
    floor = version.Version(right)

    def fn(x, text):
        found = version.parse(text)
        order = found < floor, found == floor, found >= floor, found.release[:2] > (2, 4)
        return x + 1, order, str(found), found.is_prerelease, found

    assert_compiles(fn, (X, left), (X, right), backend="eager")
