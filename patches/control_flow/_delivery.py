"""Puts the epilogue around the graph that the backend has compiled."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch._dynamo import output_graph

from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.patch import Undo

from ._graph import notes


def hooks() -> Iterator[Undo]:
    yield wrap(output_graph.OutputGraph, "call_user_compiler", _add_epilogue)


def _add_epilogue(stock: Any, output: Any, args: Any, kwargs: Any) -> Any:
    epilogue, inputs = (
        notes(output).epilogue,
        [node for node in args[0].graph.nodes if node.op == "placeholder"],
    )
    compiled = stock(*args, **kwargs)
    return epilogue.around(compiled, inputs) if epilogue else compiled
