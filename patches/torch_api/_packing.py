"""Packing and padding as a gather, by indices that eager's own functions work out. Imported at first use."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.utils import rnn

from dynamo_polyfills import releases
from dynamo_polyfills.hooks import calls, fixes, tracing, variables
from dynamo_polyfills.hooks.attributes import shared
from dynamo_polyfills.hooks.operators import define
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Undo


def _pack(lengths: torch.Tensor, steps: int, batch: int) -> tuple[torch.Tensor, torch.Tensor]:
    packed = rnn.pack_padded_sequence(torch.arange(steps * batch, device="cpu").view(steps, batch), lengths)
    return packed.data.clone(), packed.batch_sizes


def _fake_pack(lengths: torch.Tensor, steps: int, batch: int) -> tuple[torch.Tensor, torch.Tensor]:
    sizes = [torch.library.get_ctx().new_dynamic_size() for _ in range(2)]
    return tuple(torch.empty(size, dtype=torch.int64, device="cpu") for size in sizes)


def _pad(batch_sizes: torch.Tensor, rows: int, steps: int, batch: int) -> tuple[torch.Tensor, torch.Tensor]:
    numbered = rnn.PackedSequence(torch.arange(1, rows + 1, device="cpu"), batch_sizes)
    return rnn.pad_packed_sequence(numbered, total_length=steps)


_packed_rows = define(
    "packed_rows(Tensor lengths, SymInt steps, SymInt batch) -> (Tensor, Tensor)",
    _pack,
    _fake_pack,
    pure=True,
)
_padded_rows = define(
    "padded_rows(Tensor batch_sizes, SymInt rows, SymInt steps, SymInt batch) -> (Tensor, Tensor)",
    _pad,
    lambda sizes, rows, steps, batch: (sizes.new_empty(steps, batch), sizes.new_empty(batch)),
    pure=True,
)


def sequence(data: Any, batch_sizes: Any, sorted_indices: Any = None, unsorted_indices: Any = None) -> Any:
    if unsorted_indices is None and sorted_indices is not None:
        unsorted_indices = sorted_indices.argsort()
    return _assemble(data, batch_sizes, sorted_indices, unsorted_indices)


def _assemble(*fields: Any) -> Any:
    return rnn.PackedSequence._make(fields)


def _named_tuple(call: calls.Call) -> Variable | None:
    """Up to 2.8 Dynamo does not trace `_make`, and 2.12 loses the fields of a subclass with a `__new__`."""
    kinds = torch._dynamo.variables
    if releases.current() <= (2, 8):
        return kinds.NamedTupleVariable(call.args, rnn.PackedSequence)
    if releases.current() == (2, 12):
        return kinds.user_defined.NamedTupleVariable(_assemble(*[None] * 4), kinds.TupleVariable(call.args))
    return None


def _note_batch(batch_sizes: torch.Tensor, batch: int) -> None:
    """Tells the trace what `batch_sizes[0]` is."""


def _noted_batch(batch_sizes: torch.Tensor) -> int | None:
    return None


def batch_of(packed: Any) -> int:
    if packed.sorted_indices is not None:
        return packed.sorted_indices.size(0)
    batch = _noted_batch(packed.batch_sizes)
    if batch is None:
        batch = packed.batch_sizes[0].item()
        torch._check(batch >= 1)
    return batch


def _pack_padded(input: Any, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True) -> Any:
    if not isinstance(lengths, torch.Tensor):
        lengths = torch.tensor(lengths, device="cpu")
    lengths, order = lengths.to(torch.int64), None
    steps = input.transpose(0, 1) if batch_first else input
    if not enforce_sorted:
        lengths, order = torch.sort(lengths, descending=True)
        order = order.to(input.device)
        steps = steps.index_select(1, order)
    rows, batch_sizes = _packed_rows(lengths, steps.size(0), steps.size(1))
    _note_batch(batch_sizes, steps.size(1))
    return sequence(steps.flatten(0, 1)[rows.to(input.device)], batch_sizes, order)


def _pack_sequence(sequences: Any, enforce_sorted: bool = True) -> Any:
    lengths = [item.size(0) for item in sequences]
    return _pack_padded(rnn.pad_sequence(sequences), lengths, False, enforce_sorted)


def _pad_packed(
    sequence: Any, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> Any:
    data, batch_sizes, order = sequence.data, sequence.batch_sizes, sequence.unsorted_indices
    steps = batch_sizes.size(0) if total_length is None else total_length
    rows, lengths = _padded_rows(batch_sizes, data.size(0), steps, batch_of(sequence))
    padded = torch.cat([data.new_full((1, *data.shape[1:]), padding_value), data])[rows.to(data.device)]
    if batch_first:
        padded = padded.transpose(0, 1)
    if order is None:
        return padded, lengths
    return padded.index_select(0 if batch_first else 1, order), lengths[order.cpu()]


class _Batches(dict):
    """The batch size behind each node of `batch_sizes` that this graph has made."""


def _note(call: calls.Call) -> Variable:
    tracing.notes(call.tx, _Batches)[call.args[0].as_proxy().node] = call.args[1]
    return variables.constant(None)


@shared
def install() -> Iterator[Undo]:
    yield fixes.data_dependent_sizes()
    yield calls.redirect(rnn.pack_padded_sequence, _pack_padded)
    yield calls.redirect(rnn.pack_sequence, _pack_sequence)
    yield calls.redirect(rnn.pad_packed_sequence, _pad_packed)
    yield calls.redirect(rnn.PackedSequence, sequence)
    yield calls.intercept(_assemble, _named_tuple)
    yield calls.intercept(_note_batch, _note)
    yield calls.intercept(
        _noted_batch, lambda call: tracing.notes(call.tx, _Batches).get(call.args[0].as_proxy().node)
    )
