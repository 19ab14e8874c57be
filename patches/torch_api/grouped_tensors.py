"""`clip_grad_norm_` and `AveragedModel` stop a trace where they group tensors by device and dtype."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, fixes, retry, variables
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def _grouped(lists: list[list[Any]], with_indices: bool) -> dict[Any, Any] | None:
    """None unless the tensors at each place have one device and dtype. Torch has further rules for those."""
    groups: dict[Any, Any] = {}
    if any(each and len(each) != len(lists[0]) for each in lists):
        return None
    for place, first in enumerate(lists[0]):
        kinds = [
            (each[place].device, each[place].dtype) for each in lists if each and each[place] is not None
        ]
        if first is None or any(kind != kinds[0] for kind in kinds):
            return None
        if kinds[0] not in groups:
            groups[kinds[0]] = ([[] for _ in lists], [])
        members, places = groups[kinds[0]]
        for each, kept in zip(lists, members):  # noqa: B905 (early releases cannot trace `strict`)
            kept.extend(each[place : place + 1])
        if with_indices:
            places.append(place)
    return groups or None


def _group(call: calls.Call) -> Variable | None:
    if call.kwargs or not fixes.once_stock_fails("grouping tensors by device and dtype"):
        return None
    groups = variables.inline(call.tx, _grouped, call.args)
    return groups if groups.python_type() is dict else None


def apply() -> Iterator[Undo]:
    yield retry.driver()
    yield calls.intercept(torch._C._group_tensors_by_device_and_dtype, _group)


def probe() -> None:
    def program(x: torch.Tensor, y: torch.Tensor) -> Any:
        groups = torch.utils._foreach_utils._group_tensors_by_device_and_dtype([[x, y, x + 1]], True)
        (members,), places = groups[x.device, x.dtype]
        return members[1] * len(groups), places

    assert_compiles(program, (torch.ones(2), torch.ones(2).double()))


PATCH = Patch(
    id="torch_api.grouped_tensors",
    summary="Group tensors for `_foreach_` operators, as `clip_grad_norm_` and `AveragedModel` do",
    torch="2.5-2.10",
    native="2.11-2.16",
    apply=apply,
    probe=probe,
)
