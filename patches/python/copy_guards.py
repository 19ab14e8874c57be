"""`copy.deepcopy` ties a graph to the `id` of everything it copies, so each new argument recompiles."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, variables
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo

from . import _objects
from ._tracing import is_a


def _id(call: calls.Call) -> Variable | None:
    """The `copy` module only uses an `id` to tell the objects of one call apart."""
    if call.tx.f_globals is not vars(copy) or len(call.args) != 1:
        return None
    if (value := call.args[0].realize()).source is None:
        return None
    number = _objects.address(call.tx, value)
    if number is None and is_a(value, "DunderDictVariable"):
        number = value.get_id(call.tx) if hasattr(value, "get_id") else None
    return None if number is None else variables.constant(number)


def apply() -> Iterator[Undo]:
    yield calls.intercept(id, _id, lazy=True)


def probe() -> None:
    graphs = []

    def backend(graph: torch.fx.GraphModule, inputs: Any) -> Any:
        graphs.append(graph)
        return graph

    fn = torch.compile(lambda x, options: x * copy.deepcopy(options)["gain"], backend=backend, fullgraph=True)
    for options in [{"gain": 2}, {"gain": 2}]:
        fn(torch.ones(2), options)
    assert len(graphs) == 1, "an equal dict caused a recompile"


PATCH = Patch(
    id="python.copy_guards",
    summary="`copy.deepcopy` of a new but equal argument does not recompile",
    torch="2.14-2.16",
    native="2.12",
    apply=apply,
    probe=probe,
    mends="compiled",
)
