"""Every size of block mask takes a new graph, because `vmap` and its rule for `index_put` fix the sizes."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from dynamo_polyfills.hooks import calls, variables
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_same

from . import _broadcast, ragged_lengths


def _scatter_blocks(num_blocks_in_row: torch.Tensor, col_indices: torch.Tensor) -> torch.Tensor:
    """Marks the columns that each row lists. Unused entries go to a spare column."""
    columns = col_indices.size(-1)
    is_listed = torch.arange(columns, device=col_indices.device) < num_blocks_in_row.unsqueeze(-1)
    targets = torch.where(is_listed, col_indices, columns).long()
    spacious = torch.zeros((*targets.shape[:-1], columns + 1), dtype=torch.int32, device=targets.device)
    return spacious.scatter(-1, targets, 1).narrow(-1, 0, columns).contiguous()


def _to_dense(call: calls.Call) -> Variable | None:
    tensors = (*call.args, *call.kwargs.values())
    if not any(isinstance(size, torch.SymInt) for each in tensors for size in variables.example(each).shape):
        return None
    return variables.inline(call.tx, _scatter_blocks, call.args, call.kwargs)


def _create_mask(call: calls.Call) -> Variable | None:
    if not any(
        isinstance(arg, torch._dynamo.variables.SymNodeVariable)
        for arg in (*call.args, *call.kwargs.values())
    ):
        return None
    return variables.inline(call.tx, _broadcast.create_mask, call.args, call.kwargs)


def apply() -> Iterator[Undo]:
    from torch.nn.attention import flex_attention

    yield calls.intercept(flex_attention._ordered_to_dense, _to_dense)
    yield calls.intercept(flex_attention.create_mask, _create_mask)
    yield calls.intercept(_broadcast.over_grid, _broadcast.trace_over_grid)
    yield calls.intercept(_broadcast.fixed, _broadcast.trace_fixed)
    yield from ragged_lengths.tracing_hooks()


def probe() -> None:
    from torch._dynamo.testing import CompileCounterWithBackend
    from torch.nn.attention.flex_attention import BlockMask

    def program(counts: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
        return BlockMask.from_kv_blocks(counts, columns).q_indices

    counter = CompileCounterWithBackend("aot_eager")
    build = torch.compile(program, fullgraph=True, dynamic=True, backend=counter)
    for batch in (4, 5):
        blocks = torch.ones(batch, 2, dtype=torch.int32), torch.zeros(batch, 2, 3, dtype=torch.int32)
        assert_same(build(*blocks), program(*blocks))
    assert counter.frame_count == 1, "a new batch size took a new graph"


PATCH = Patch(
    id="flex_attention.dynamic_sizes",
    summary="Serve block masks of every size with one dynamic graph",
    torch="2.5",
    native="2.6-2.16",
    mends="compiled",
    targets=("torch._dynamo", "torch.nn.attention.flex_attention"),
    apply=apply,
    probe=probe,
)
