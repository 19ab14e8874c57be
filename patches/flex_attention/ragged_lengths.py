"""`create_block_mask` rounds the lengths up to whole blocks, so a `mask_mod` indexes past its tensors' ends.

Only the calls that would do so change: their padding is masked out, as later releases mask all padding.
Whether a call would is found by trying the padding with clamped indices, as CUDA has no IndexError to catch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from dynamo_polyfills.hooks import calls, variables
from dynamo_polyfills.hooks.attributes import assign
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_same

MaskMod = Callable[..., torch.Tensor]


class _ClampIndices(torch.overrides.TorchFunctionMode):
    """Keeps tensor indices in bounds, and collects where they were not."""

    def __init__(self) -> None:
        self.overruns: list[torch.Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == torch.Tensor.__getitem__:
            indices = pytree.tree_leaves(args[1])
            if all(isinstance(index, torch.Tensor) and index.dtype != torch.bool for index in indices):
                clamped = [self._clamp(index, args[0].size(dim)) for dim, index in enumerate(indices)]
                return func(args[0], tuple(clamped))
        return func(*args, **(kwargs or {}))

    def _clamp(self, index: torch.Tensor, size: int) -> torch.Tensor:
        clamped = index.clamp(-size, size - 1)
        self.overruns.append(clamped != index)
        return clamped


def _overruns_in(mask_mod: MaskMod, sizes: tuple[Any, ...], device: Any, starts: Any, lasts: Any) -> Any:
    """Whether `mask_mod` indexes out of bounds in an area, as a tensor. None if it indexes nothing."""
    from torch.nn.attention.flex_attention import create_mask

    q_start, kv_start, q_last, kv_last = [torch.full((), n, device=device) for n in (*starts, *lasts)]
    indexes = []

    def overruns(b: torch.Tensor, h: torch.Tensor, q: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
        with _ClampIndices() as mode:
            mask_mod(b, h, torch.minimum(q + q_start, q_last), torch.minimum(kv + kv_start, kv_last))
        indexes.append(len(mode.overruns) > 0)
        return functools.reduce(torch.logical_or, mode.overruns, q < 0)

    found = create_mask(overruns, *sizes, device).any()
    return found if indexes[0] else None


def _is_surely_zero(padding: int) -> bool:
    return padding == 0


def _unless_dynamic(call: calls.Call) -> Variable | None:
    """A guard on the padding would take one graph for whole blocks and another for the rest."""
    return None if call.constants() else variables.constant(False)


def _leave_no_trace(call: calls.Call) -> Variable:
    """A `mask_mod` that indexes nothing keeps stock's graph."""
    graph = call.tx.output.graph
    before = set(graph.nodes)
    result = call.stock()
    if result.is_python_constant() and all(arg.is_python_constant() for arg in call.args[1:]):
        for node in reversed(graph.nodes):
            if node not in before and node.op != "placeholder":
                call.tx.output.remove_node(node)
    return result


def _mended(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def create_block_mask(
        mask_mod: MaskMod,
        B: int | None,
        H: int | None,
        Q_LEN: int,
        KV_LEN: int,
        device: Any = "cuda",
        BLOCK_SIZE: Any = 128,
        _compile: bool = False,
    ) -> Any:
        q_block, kv_block = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE
        overrun = _padding_overruns(mask_mod, B, H, Q_LEN, KV_LEN, device, q_block, kv_block)
        if overrun is None or not (torch.compiler.is_compiling() or overrun):
            return stock(mask_mod, B, H, Q_LEN, KV_LEN, device, BLOCK_SIZE, _compile)
        q_last, kv_last = (torch.full((), n - 1, device=device) for n in (Q_LEN, KV_LEN))

        def within_lengths(b: Any, h: Any, q: Any, kv: Any) -> torch.Tensor:
            q_used = torch.where(overrun, torch.minimum(q, q_last), q)
            kv_used = torch.where(overrun, torch.minimum(kv, kv_last), kv)
            return mask_mod(b, h, q_used, kv_used) & (q_used == q) & (kv_used == kv)

        mask = stock(within_lengths, B, H, Q_LEN, KV_LEN, device, BLOCK_SIZE, _compile)
        mask.mask_mod = mask_mod
        return mask

    return create_block_mask


def _padding_overruns(
    mask_mod: MaskMod,
    batch: Any,
    heads: Any,
    q_len: int,
    kv_len: int,
    device: Any,
    q_block: int,
    kv_block: int,
) -> Any:
    from torch.nn.attention.flex_attention import _get_mod_type, _ModificationType

    q_padding = 0 if q_len < 128 else (q_len + q_block - 1) // q_block * q_block - q_len
    kv_padding = (kv_len + kv_block - 1) // kv_block * kv_block - kv_len
    if _is_surely_zero(q_padding) and _is_surely_zero(kv_padding):
        return None
    if _get_mod_type(mask_mod) != _ModificationType.MASK_MOD:
        return None
    rows, columns = q_len + q_padding, kv_len + kv_padding
    lasts = (rows - 1, columns - 1)
    below = _overruns_in(mask_mod, (batch, heads, q_block, columns), device, (q_len, 0), lasts)
    if below is None:
        return None
    return below | _overruns_in(mask_mod, (batch, heads, rows, kv_block), device, (0, kv_len), lasts)


def apply() -> Iterator[Undo]:
    from torch.nn.attention import flex_attention

    yield assign(flex_attention, "create_block_mask", _mended(flex_attention.create_block_mask))


def tracing_hooks() -> Iterator[Undo]:
    """These only save graphs and nodes. `dynamic_sizes` installs them, so that this patch needs no Dynamo."""
    yield calls.intercept(_is_surely_zero, _unless_dynamic)
    yield calls.intercept(_padding_overruns, _leave_no_trace)


def probe() -> None:
    from torch.nn.attention import flex_attention

    documents = torch.arange(130) // 128
    mask = flex_attention.create_block_mask(
        lambda b, h, q, kv: documents[q] == documents[kv], 1, 1, 130, 130, device="cpu"
    )
    assert_same(mask.to_dense()[0, 0].tolist(), [[1, 0], [0, 1]])


PATCH = Patch(
    id="flex_attention.ragged_lengths",
    summary="Build a block mask from indexed tensors whose length is no multiple of the block size",
    torch="2.5",
    native="2.6-2.16",
    mends="eager",
    targets=("torch.nn.attention.flex_attention",),
    apply=apply,
    probe=probe,
)
