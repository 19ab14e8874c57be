"""What is done after each run of the graph, because it depends on the path that the run took."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import torch

from ._raising import Check, Stopped
from ._reach import Edge, Reach, edges
from ._state import AUTOCAST_DEVICES
from ._strides import Recipe

Input = Any
"""A placeholder of the graph. Once the graph is complete, its position."""


class Swap(NamedTuple):
    """If the flag is set, a result is another tensor, or a view of that."""

    result: int
    flag: int
    other: Input | int
    is_input: bool
    is_view: bool


@dataclass
class Epilogue:
    """A flag is an index into the graph's last output, a vector of conditions."""

    results: int
    checks: list[Check]
    has_flags: bool = False
    reach: Reach | None = None
    untracked: list[tuple[Input, int]] = field(default_factory=list)
    """An input that is written to does not come to require grad unless the flag is set."""
    written: list[Input] = field(default_factory=list)
    """The inputs that are written to and require grad, which makes them results too."""
    detached: list[tuple[int, int]] = field(default_factory=list)
    """A result does not require grad unless the flag is set."""
    layouts: list[tuple[int, int, Recipe]] = field(default_factory=list)
    """A result is copied into another layout if the flag is set."""
    swaps: list[Swap] = field(default_factory=list)
    versions: list[tuple[Input, int | None]] = field(default_factory=list)
    """An input that is written to keeps its version if it has a flag, and that is not set."""

    @property
    def is_needed(self) -> bool:
        return bool(self.checks or self.has_flags or self.reach)

    def around(self, compiled: Callable[..., Any], inputs: list[torch.fx.Node]) -> Callable[..., Any]:
        place = {node: index for index, node in enumerate(inputs)}
        placed = replace(
            self,
            checks=[replace(check, inputs=[place.get(n) for n in check.inputs]) for check in self.checks],
            reach=self.reach and self.reach.placed(place),
            written=[place[node] for node in self.written],
            versions=[(place[node], flag) for node, flag in self.versions if self.checks or flag is not None],
            untracked=[(place[node], flag) for node, flag in self.untracked],
            swaps=[swap._replace(other=place[swap.other]) if swap.is_input else swap for swap in self.swaps],
        )
        restore_modes = _save_modes()

        def run(*args: Any) -> Any:
            # A write moves a tensor's place in the autograd graph, so that is read beforehand.
            overwritten = edges([args[index] for index in placed.written]) if placed.reach else set()
            versions = {
                index: torch.autograd._unsafe_preserve_version_counter(args[index])
                for index, _ in placed.versions
                if not args[index].is_inference()
            }
            try:
                return placed._mend(args, compiled(*args), overwritten, versions)
            except Stopped as stopped:
                index, values = stopped.index, stopped.values
            restore_modes()  # The eager backend has not left the `with` blocks around the check.
            for version in versions.values():
                version.__exit__()
            placed._raise(placed.checks[index], args, values)

        return run

    def _raise(self, check: Check, args: Sequence[Any], values: list[torch.Tensor]) -> NoReturn:
        for index, value in zip(check.inputs, values[len(values) - len(check.inputs) :], strict=True):
            args[index].detach().copy_(value)
        check.throw(values)

    def _mend(
        self, args: Sequence[Any], outputs: Sequence[Any], overwritten: set[Edge], versions: dict[int, Any]
    ) -> tuple[Any, ...]:
        results = list(outputs[: self.results])
        flags = outputs[-1].tolist() if self.has_flags else []
        for index, written in self.versions:
            if written is not None and not flags[written] and index in versions:
                versions[index].__exit__()
        if self.reach:
            self.reach.withhold(flags, args, outputs, self.written, overwritten)
        for index, flag in self.untracked:
            if not flags[flag] and not args[index]._is_view():
                args[index].detach_()
        for index, flag in self.detached:
            if not flags[flag]:
                results[index] = results[index].detach()
        for index, flag, recipe in self.layouts:
            if flags[flag]:
                results[index] = recipe.copy(results[index])
        for swap in self.swaps:
            if flags[swap.flag]:
                old, new = (args if swap.is_input else outputs)[swap.other], outputs[swap.result]
                offset = old.storage_offset() + new.storage_offset()
                results[swap.result] = (
                    old.as_strided(new.shape, new.stride(), offset) if swap.is_view else old
                )
        return tuple(results)


def _save_modes() -> Callable[[], None]:
    grad = torch.is_grad_enabled()
    autocast = [(k, torch.is_autocast_enabled(k), torch.get_autocast_dtype(k)) for k in AUTOCAST_DEVICES]

    def restore() -> None:
        torch.set_grad_enabled(grad)
        for kind, enabled, dtype in autocast:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)

    return restore
