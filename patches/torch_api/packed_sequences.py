"""Dynamo skips the functions that pack and pad sequences, whose sizes depend on the lengths' values."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.nn.utils import rnn

from dynamo_polyfills.hooks import fixes
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def changes() -> Iterator[Undo]:
    from . import _packing

    yield _packing.install()


def apply() -> Iterator[Undo]:
    concerned = fixes.mentioning("pack_padded_sequence", "pad_packed_sequence", "PackedSequence")
    yield fixes.when(lambda f: concerned(f) and not f.export, "packing sequences by a gather", changes)


def probe() -> None:
    def round_trip(x: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return rnn.pad_packed_sequence(rnn.pack_padded_sequence(x, lengths), total_length=3)

    assert_compiles(round_trip, (torch.rand(3, 2), torch.tensor([2, 1])))


PATCH = Patch(
    id="torch_api.packed_sequences",
    summary="Pack and pad sequences, with one graph for all lengths",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
