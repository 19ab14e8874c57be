"""`mask = None if keep.all() else keep` and `for h, w in grid.tolist():` cannot be one graph for every value.

As a last resort the frame is traced with the value that it has now. A guard computes the value again before
each call, so nothing has happened yet when it differs, and Dynamo compiles another variant.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import retry
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from . import _raising

_NEEDS_A_VALUE = (
    "ata-dependent",
    "ata dependent",
    "DataDependent",
    "Dynamic control flow",
    "Dynamic slicing",
    "generic_jump",
    "dynamic shape operator",
    "Tensor.item",
    "Tensor.tolist",
)
_FROM_A_BACKEND = ("BackendCompilerFailed", "InductorError")
_ATTEMPTS = 64


def _remedy(failure: retry.Failure) -> retry.Fix | None:
    if failure.export or len(failure.tried) > _ATTEMPTS:
        return None
    if not failure.frames:  # The backend may reject what a branch was converted to.
        cause = " ".join(str(failure.error).split())[:300]
        return _withdraw(failure, f" ({cause})") if failure.mentions(*_FROM_A_BACKEND) else None
    from ._reads import Unknowable, blamed_sites, changes

    _raising.note(failure, has_values=any(fix.changes is changes for fix in failure.fixes))
    if any(isinstance(error, Unknowable) for error in retry.chain(failure.error)):
        return _withdraw(failure)
    needs_a_value = failure.mentions(*_NEEDS_A_VALUE) or failure.frames[0].opname == "GET_ITER"
    if not failure.notes or not any(fix.code for fix in failure.fixes):
        for site in blamed_sites(failure, needs_a_value):
            if site not in failure.tried:
                return retry.Fix(site, f"taking the value at {site} as it is now", changes)
    converted = {id(fix.code[1]) for fix in failure.fixes if fix.code}
    suspect = (
        needs_a_value
        or failure.notes
        or failure.mentions("dynamo-polyfills declined", "StringFormatVariable")
    )
    return _withdraw(failure) if suspect or id(failure.frames[0].code) in converted else None


def _take_settings(failure: retry.Failure) -> retry.Fix | None:
    """Padding that is computed from a module's buffers would make every later size depend on data."""
    if failure.export or not failure.frames:
        return None
    from ._knowledge import COUNTS, SETTINGS
    from ._reads import changes, sizes_from_settings

    if failure.mentions(COUNTS):
        return retry.Fix(COUNTS, "going back on the sizes in buffers", withdraws=(SETTINGS,))
    if failure.mentions("PendingUnbackedSymbolNotFound") and sizes_from_settings(failure):
        return retry.Fix(SETTINGS, "taking the sizes in the modules' buffers as they are", changes)
    return None


def _withdraw(failure: retry.Failure, cause: str = "") -> retry.Fix | None:
    """Go back on converting a function's control flow, so that its branches ask for their values again."""
    conversions = [fix for fix in reversed(failure.fixes) if fix.code]
    on_the_stack = [
        fix for frame in failure.frames for fix in conversions if fix.code and fix.code[1] is frame.code
    ]
    for fix in on_the_stack + conversions:
        return retry.Fix(("withdraw", fix.key), f"going back on {fix.summary}{cause}", withdraws=(fix.key,))
    return None


def apply() -> Iterator[Undo]:
    yield retry.register(_take_settings, rank=-15)
    yield retry.register(_remedy, rank=100)
    yield wrap(torch._dynamo.convert_frame, "_compile", _raising.raise_as_eager)


def probe() -> None:
    def pool(x: torch.Tensor, sizes: torch.Tensor) -> Any:
        weights = None if (sizes == sizes[0]).all() else sizes
        means = [part.mean() for part in x.split(sizes.tolist())]
        return torch.stack(means) if weights is None else dict(zip(sizes.tolist(), means, strict=True))

    x = torch.arange(4.0)
    assert_compiles(pool, (x, torch.tensor([2, 2])), (x, torch.tensor([1, 3])), (x, torch.tensor([2, 2])))


PATCH = Patch(
    id="values.specialise",
    summary="Compile a variant for each value of a tensor that decides shapes or structure",
    torch="2.6-2.16",
    apply=apply,
    probe=probe,
)
