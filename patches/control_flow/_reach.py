"""After a run of the graph, arranges that an input which the path did not use gets no gradient at all.

That depends on the path, which is known by then, and on the results that the caller differentiates.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from . import _hooks
from ._logic import Steps

Edge = tuple[Any, int]


@dataclass
class Reach:
    steps: Steps
    """Computes the conditions from the graph's flags."""
    groups: list[tuple[list[Any], dict[int | None, int]]]
    """Inputs, and for each result that may depend on them the place of its condition.

    None stands for the results that always count.
    """
    results: int
    """How many there are, counting None once."""

    def placed(self, place: dict[Any, int]) -> Reach:
        """The same, with positions for placeholders."""
        groups = [([place[node] for node in nodes if node in place], row) for nodes, row in self.groups]
        return replace(self, groups=groups)

    def withhold(
        self,
        flags: list[bool],
        args: Sequence[Any],
        outputs: Sequence[Any],
        written: list[int],
        overwritten: set[Edge],
    ) -> None:
        holds = [False, True]
        for flag, then, otherwise in self.steps:
            holds.append(holds[then if flags[flag] else otherwise])
        wanted: dict[int, set[Any]] = {}
        for inputs, row in self.groups:
            results = {result for result, place in row.items() if holds[place]}
            if len(results) < self.results and None not in results:
                wanted.update(dict.fromkeys(inputs, results))
        if not wanted:
            return
        # One tensor may be several inputs, as a weight that was tied after compiling is.
        needs: dict[Edge, set[Any]] = collections.defaultdict(set)
        always = {id(arg) for index, arg in enumerate(args) if index not in wanted}
        for index, results in wanted.items():
            for edge in edges([args[index]] if id(args[index]) not in always else []):
                needs[edge] |= results
        used: set[int] = set()
        for result in set[Any]().union(*needs.values()):
            for node, place in edges([outputs[result]]):
                node.register_prehook(functools.partial(_note_use, used, result, place))
        inputs_before = edges([arg for index, arg in enumerate(args) if index not in written]) | overwritten
        pending = [node for node, _ in edges([*outputs, *(args[index] for index in written)])]
        seen = {None, *(node for node, _ in inputs_before)}
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += [parent for parent, _ in node.next_functions]
                if not needs.keys().isdisjoint(node.next_functions):
                    parents = [(parent, needs.get((parent, place))) for parent, place in node.next_functions]
                    node.register_hook(functools.partial(_without, used, parents))


def edges(values: Sequence[Any]) -> set[Edge]:
    found = [value for value in values if isinstance(value, torch.Tensor) and value.requires_grad]
    return {tuple(torch.autograd.graph.get_gradient_edge(tensor))[:2] for tensor in found}


def _note_use(used: set[int], result: int, place: int, gradients: Sequence[Any]) -> None:
    if gradients[place] is not None:
        used.add(result)
        torch.autograd.Variable._execution_engine.queue_callback(used.clear)


def _without(used: set[int], parents: list[Any], gradients: Sequence[Any], _: Any) -> tuple[Any, ...]:
    withheld = [results is not None and used.isdisjoint(results) for _, results in parents]
    for (parent, _), is_withheld in zip(parents, withheld, strict=True):
        if is_withheld and hasattr(parent, "variable"):
            _hooks.skip_without_gradient(parent)
    return tuple(None if is_withheld else each for is_withheld, each in zip(withheld, gradients, strict=True))
