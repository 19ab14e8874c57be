"""Dynamo can do no arithmetic on `data_ptr()`, so checks for alignment and shared memory stop a trace."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from dynamo_polyfills.hooks import fixes, retry
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario

QUESTIONS = ("is_pinned", "is_shared", "is_set_to")


def changes() -> Iterator[Undo]:
    from . import _addresses

    yield from _addresses.install()


def _concerned(failure: retry.Failure) -> bool:
    # Later releases report an ordinary TypeError, which does not say where the number came from.
    asks = any(
        {"data_ptr", "untyped_storage", *QUESTIONS} & set(frame.code.co_names) for frame in failure.frames
    )
    return not failure.export and (asks or failure.mentions("DataPtrVariable", "UntypedStorageVariable"))


def apply() -> Iterator[Undo]:
    yield fixes.when(_concerned, "guarding on what is asked about addresses", changes)


def probe() -> None:
    def scenario(wrap):  # type: ignore[no-untyped-def]
        x, step = torch.ones(4), wrap(lambda x: x + 1 if x.data_ptr() % 16 else x - 1)
        return step(x[:2]), step(x[1:3])

    assert_scenario(scenario)


PATCH = Patch(
    id="torch_api.addresses",
    summary="Check the alignment of `data_ptr()`, compare addresses and ask about a storage",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
