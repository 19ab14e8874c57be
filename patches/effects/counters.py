"""A counter in a module or a global compiles once for each value, until the recompile limit stops it.

Dynamo fixes the integers of modules and globals. One that the frame writes, and that keeps
differing, becomes an input like any other changing integer.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import objects, recipes
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo

_KEY = "dynamo_polyfills.counters"


def _history(output: Any) -> tuple[set[str], dict[str, set[int]]]:
    """The names that compiles of this frame have written integers to, and the values read under them."""
    return output.frame_state.setdefault(_KEY, (set(), {}))


def _note_writes(stock: Any, output: Any, args: Any, kwargs: Any) -> Any:
    for variable in objects.written(output.root_tx).values():
        entries = variable.items if isinstance(variable, torch._dynamo.variables.ConstDictVariable) else {}
        named = {
            key.vt.value: item
            for key, item in entries.items()
            if recipes.kind_of(key.vt) is str and "value" in vars(key.vt)
        }
        for name, value in (named | objects.stores(output.root_tx, variable)).items():
            if (
                output.frame_state is not None
                and not objects.is_lazy(value)
                and recipes.kind_of(value) is int
            ):
                _history(output)[0].add(name)
    return stock(*args, **kwargs)


def _integer(stock: Any, builder: Any, args: Any, kwargs: Any) -> Variable:
    (value,), output = args, builder.tx.output
    if type(value) is not int or output.export or _KEY not in (output.frame_state or ()):
        return stock(*args, **kwargs)
    written, values = _history(output)
    if re.findall(r"\w+", builder.name)[-1] in written:
        values.setdefault(builder.name, set()).add(value)
        if len(values[builder.name]) > 1:
            activity.fired(PATCH.id)
            return builder.wrap_symint(value)  # It applies the user's settings for dynamic shapes.
    return stock(*args, **kwargs)


def apply() -> Iterator[Undo]:
    yield wrap(torch._dynamo.output_graph.OutputGraph, "compile_subgraph", _note_writes)
    yield wrap(torch._dynamo.variables.builder.VariableBuilder, "_wrap", _integer)


_probe_calls = 0


def probe() -> None:
    graphs: list[Any] = []

    class Counted(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.steps = 0

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            global _probe_calls
            _probe_calls += 1
            self.steps += 1
            return x + 1

    def backend(graph: Any, inputs: Any) -> Any:
        graphs.append(graph)
        return graph

    compiled, before = torch.compile(Counted(), fullgraph=True, backend=backend), _probe_calls
    for _ in range(6):
        compiled(torch.ones(2))
    assert _probe_calls == before + 6 and len(graphs) < 6, "each count was compiled"


PATCH = Patch(
    id="effects.counters",
    summary="Count steps in a module or a global without compiling for each count",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
    mends="compiled",
)
