"""COMPAT.md holds measurements. They must agree with what the patches declare."""

import pytest

from dynamo_polyfills import catalog, releases
from tools import compat


def test_one_row_for_each_patch():
    assert list(compat.read()) == list(catalog.ids())


@pytest.mark.parametrize("patch_id", catalog.ids())
def test_the_measured_row_matches_the_declared_ranges(patch_id):
    patch, cells = catalog.load(patch_id), compat.read()[patch_id]

    def measured(*verdicts):
        return {release for release in releases.TESTED if cells[releases.name(release)] in verdicts}

    assert measured("patched") == releases.span(patch.torch)
    assert measured("native") == releases.span(patch.native)
    assert measured("patched", "native", "not fixed", "not applicable") == set(releases.TESTED)
