import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dynamo_polyfills
from dynamo_polyfills import catalog, registry, releases


def states():
    return {status.id: status.state for status in dynamo_polyfills.status()}


def uses_a_query(x):
    return x + torch.backends.cuda.flash_sdp_enabled() + torch.cuda.device_count()


@pytest.mark.parametrize(
    "version, release, is_prerelease",
    [
        ("2.6.0.dev20241224+cpu", (2, 6), True),
        ("2.8.0a0+5228986c39.nv25.05", (2, 8), True),
        ("2.10.0+rocm6.4.1.git_1a2b", (2, 10), False),
        ("2.5.1.post303", (2, 5), False),
        ("2.7.1rc1", (2, 7), False),
    ],
)
def test_builds_gate_as_their_release(version, release, is_prerelease):
    assert releases.parse(version) == (release, is_prerelease)


@pytest.mark.parametrize("text", ["2.5-", "2.9-2.7", "2.4-2.6", ">=2.5"])
def test_a_range_is_closed_and_tested(text):
    with pytest.raises(ValueError, match="closed range"):
        releases.span(text)


@given(st.lists(st.sampled_from(catalog.ids()), min_size=1), st.sampled_from([",", " ", " , ", "\n", ";"]))
def test_ids_as_people_type_them(ids, separator):
    assert catalog.select(separator.join(ids).upper().replace("_", "-")) == sorted(set(ids))


@pytest.mark.parametrize("function", [dynamo_polyfills.apply, dynamo_polyfills.revert])
def test_a_mistyped_id_raises_and_changes_nothing(function):
    before = states()
    with pytest.raises(ValueError, match="'sdpa.parms'.*'sdpa.params'"):
        function("backends.*", "sdpa.parms")
    assert states() == before


def test_no_stale_code_runs_after_revert_or_apply(revert):
    compiled = torch.compile(uses_a_query, fullgraph=True, backend="eager")
    compiled(torch.ones(1))
    revert("backends.*")
    revert("backends")
    assert states()["backends.queries"] == "disabled" and states()["sdpa.params"] == "applied"
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(torch.ones(1))
    dynamo_polyfills.apply("backends.queries")
    assert torch.equal(compiled(torch.ones(1)), uses_a_query(torch.ones(1)))


def test_applying_again_keeps_compiled_code():
    graphs = []
    compiled = torch.compile(uses_a_query, backend=lambda graph, inputs: graphs.append(graph) or graph)
    compiled(torch.ones(1))
    dynamo_polyfills.apply()
    compiled(torch.ones(1))
    assert len(graphs) == 1


@pytest.mark.torch("2.6-2.16")
@pytest.mark.parametrize("has_internals", [True, False])
def test_a_prerelease_gets_the_previous_releases_patches(revert, monkeypatch, recwarn, has_internals):
    def apply():
        yield {True: lambda: None}[True if has_internals else "renamed"]

    major, minor = releases.current()
    module = pytest.importorskip(f"{catalog.PACKAGE}.sdpa.params")
    with monkeypatch.context() as change:
        revert("sdpa.params")
        change.setattr(
            module, "PATCH", dataclasses.replace(module.PATCH, torch=f"2.{minor - 1}", apply=apply)
        )
        change.setattr(registry.catalog, "ids", lambda: ("sdpa.params",))
        change.setattr(torch, "__version__", f"{major}.{minor}.0")
        dynamo_polyfills.apply()
        assert states()["sdpa.params"] == "unsupported"
        change.setattr(torch, "__version__", f"{major}.{minor}.0.dev20250101+cpu")
        dynamo_polyfills.apply()
        assert states()["sdpa.params"] == ("applied" if has_internals else "unsupported")
        revert()
    assert not recwarn.list
