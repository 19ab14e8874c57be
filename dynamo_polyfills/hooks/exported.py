"""The last check that an exported program runs without this package, whichever patch has traced it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..patch import Undo
from . import variables
from .attributes import wrap

Finder = Callable[[torch.fx.GraphModule], list[str]]
"""Names the operators of ours that a graph and its subgraphs call."""


class NeedsThePackage(RuntimeError):
    """An exported program would have held an operator of ours."""


def _reason(operators: list[str]) -> str:
    return (
        f"an exported program cannot hold {', '.join(operators)}, which only this package can run. "
        "Move the code that needs it out of the exported module."
    )


def check_captures(find: Finder) -> Iterator[Undo]:
    """Some exporters use Dynamo's graph as it is."""

    def check(stock: Any, output: Any, args: Any, kwargs: Any) -> Any:
        if variables.is_export(output.root_tx) and (operators := find(args[0])):
            variables.decline(_reason(operators))
        return stock(*args, **kwargs)

    yield wrap("torch._dynamo.output_graph", "OutputGraph.call_user_compiler", check)


def check_programs(find: Finder) -> Iterator[Undo]:
    """Non-strict export may also run code that was compiled before it began."""

    def check(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
        artifact = stock(*args, **kwargs)
        if operators := find(artifact.aten.gm):
            raise NeedsThePackage(f"dynamo-polyfills declined: {_reason(operators)}")
        return artifact

    for name in ("_non_strict_export", "_strict_export", "_strict_export_lower_to_aten_ir"):
        if hasattr(sys.modules["torch.export._trace"], name):
            yield wrap("torch.export._trace", name, check)
