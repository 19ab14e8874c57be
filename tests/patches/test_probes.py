"""Each patch's probe fails on stock torch and passes with the patch."""

import importlib

import pytest

import dynamo_polyfills
from dynamo_polyfills import catalog, releases


def patches(releases_of):
    chosen = [i for i in catalog.ids() if releases.current() in releases.span(releases_of(catalog.load(i)))]
    return pytest.mark.parametrize("patch", map(catalog.load, chosen), ids=chosen)


@patches(lambda patch: patch.torch)
def test_probe_passes_with_the_patch(patch):
    for target in patch.targets:
        importlib.import_module(target)
    assert {s.id: s.state for s in dynamo_polyfills.status()}[patch.id] == "applied"
    patch.probe()


@patches(lambda patch: patch.torch)
def test_probe_fails_on_stock_torch(patch, revert):
    revert()
    with pytest.raises(Exception):  # noqa: B017
        patch.probe()


@patches(lambda patch: patch.native)
def test_probe_passes_on_stock_torch_where_it_is_native(patch, revert):
    revert()
    patch.probe()


@pytest.mark.parametrize("patch_id", catalog.ids())
def test_declaration(patch_id):
    patch = catalog.load(patch_id)
    assert patch.id == patch_id
    assert releases.span(patch.torch) and not releases.span(patch.torch) & releases.span(patch.native)
    assert set(patch.targets) <= set(importlib.import_module(catalog.PACKAGE).TARGETS)
    assert patch.mends in ("", "compiled", "eager")
    assert "\n" not in patch.summary
