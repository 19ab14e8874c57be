"""A submodule, parameter or buffer stays in use after an instance attribute of its name hides it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import guards, tracing, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario

from . import _module_tree


def _guard_fallback(stock: Any, module: Variable, args: Any, kwargs: Any) -> Variable:
    tx, name = args
    if module.source is not None and name not in vars(module.value):
        if variables.can_pin(tx):
            tracing.notes(tx, _Members).add(module.source, name)
        else:  # Only stock's kinds of guard can be saved.
            guards.absent_from_instance(module.source, module.value, name)
    return stock(*args, **kwargs)


class _Members:
    """The members that one trace has read. They share a guard, since making one walks the stack."""

    def __init__(self) -> None:
        self.read: dict[tuple[Any, str], None] = {}

    def add(self, module: Any, name: str) -> None:
        read = self.read

        def NOT_HIDDEN(builder: Any, _: Any) -> None:
            for source, member in read:
                if not _module_tree.add(builder, source, "absent", member):
                    builder.NOT_PRESENT_IN_GENERIC_DICT(source.make_guard(NOT_HIDDEN), attr=member)

        if not read:
            guards.custom(module, NOT_HIDDEN)
        read[module, name] = None


def apply() -> Iterator[Undo]:
    kind = torch._dynamo.variables.UnspecializedNNModuleVariable
    yield wrap(kind, "manually_trace_nn_module_getattr", _guard_fallback)


def probe() -> None:
    def scenario(wrap: Any) -> torch.Tensor:
        model = torch.nn.Module()
        model.act = torch.nn.Tanh()
        run = wrap(lambda x: model.act(x))
        run(torch.ones(2))
        vars(model)["act"] = torch.nn.ReLU()
        return run(torch.ones(2))

    assert_scenario(scenario)


PATCH = Patch(
    id="stale.shadowed_attributes",
    summary="Notice an instance attribute that hides a submodule, parameter or buffer",
    torch="2.5-2.15",
    native="2.16",
    mends="compiled",
    apply=apply,
    probe=probe,
)
