"""After a graph break in its block, a function mode is applied twice: when traced, and when run."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from . import _stack
from ._samples import Shift


def _compile(stock: Any, output: Any, args: Any, kwargs: Any) -> Any:
    graph = stock(*args, **kwargs)
    traced = {type(mode) for mode in output.torch_function_mode_stack} & set(_stack.entered_kinds)
    if not traced:
        return graph
    activity.fired("modes.resumed")
    set_stack = torch._dynamo.utils.set_torch_function_mode_stack

    def without_traced_modes(*inputs: Any) -> Any:
        modes = torch.overrides._get_current_function_mode_stack()
        set_stack([mode for mode in modes if type(mode) not in traced])
        try:
            return graph(*inputs)
        finally:
            set_stack(modes)

    return without_traced_modes


def apply() -> Iterator[Undo]:
    yield _stack.remember_entered_kinds()
    yield wrap("torch._dynamo.output_graph", "OutputGraph.call_user_compiler", _compile)


def probe() -> None:
    def program(x: torch.Tensor) -> torch.Tensor:
        with Shift(torch.sin):
            torch._dynamo.graph_break()
            return torch.sin(x)

    assert_compiles(program, (torch.ones(2),), fullgraph=False, backend="eager")


PATCH = Patch(
    id="modes.resumed",
    summary="Apply a function mode once after a graph break in its block",
    torch="2.6-2.15",
    native="2.16",
    mends="compiled",
    apply=apply,
    probe=probe,
)
