"""`tolist()` is traced for signed integers only."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import releases
from dynamo_polyfills.hooks import calls, fixes, tensors, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

_MOST = 1024


def _items(tensor: torch.Tensor) -> Any:
    return [_items(row) for row in tensor.unbind()] if tensor.dim() else tensor.item()


def _detached_items(tensor: torch.Tensor) -> Any:
    return _items(tensor.detach().cpu())


def _tolist(call: calls.Call) -> Variable | None:
    fake = variables.example(call.args[0])
    if fake.is_complex() or fake.dtype in (torch.int8, torch.int16, torch.int32, torch.int64):
        return None
    if fake.numel() > _MOST:
        variables.decline(f"tolist() adds nodes for each element. Use it on {_MOST} or fewer, or outside")
    return variables.inline(call.tx, _detached_items, call.args)


def changes() -> Iterator[Undo]:
    yield fixes.data_dependent_sizes()
    if (2, 6) <= releases.current() <= (2, 8):
        # This pass only saves recompiles for float arguments, and here it fails on floats read from tensors.
        module = "torch._functorch._aot_autograd.jit_compile_runtime_wrappers"
        yield wrap(module, "tensorify_python_scalars", lambda stock, _, args, kwargs: None)
    yield tensors.intercept_method("tolist", _tolist)


def apply() -> Iterator[Undo]:
    yield fixes.when(
        fixes.mentioning("tolist must be an integer", "tolist() with non-integer"),
        "reading the elements one by one",
        changes,
    )


def probe() -> None:
    assert_compiles(lambda x: [x * gain for gain in x.tolist()], (torch.rand(2),), (torch.rand(2),))


PATCH = Patch(
    id="torch_api.tolist",
    summary="Call `tolist()` on floating-point, boolean and `uint8` tensors",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
