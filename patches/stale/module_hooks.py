"""Dynamo does not guard that a module has no hooks, so one that is registered later never runs."""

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


def _guard_emptiness(stock: Any, builder: Any, args: Any, kwargs: Any) -> None:
    (guard,) = args
    table = guard.originating_source
    # The tables of hooks that take keywords only mark entries of the main tables.
    if guard.name.endswith("_with_kwargs"):
        return
    if not _module_tree.add(builder, table.base, "empty", table.member):
        builder.SEQUENCE_LENGTH(guard)


class _GlobalTables:
    """Noted on a trace that has guarded them."""


def _guard_global_tables(stock: Any, module: Variable, args: Any, kwargs: Any) -> Variable:
    tx = args[0] if args else kwargs["tx"]
    if not tracing.notes_if_any(tx, _GlobalTables):
        tracing.notes(tx, _GlobalTables)
        for table in ("forward_pre", "forward", "backward_pre", "backward"):
            source = variables.module_source(tx, "torch.nn.modules.module", f"_global_{table}_hooks")
            guards.install(source, "SEQUENCE_LENGTH")
    return stock(*args, **kwargs)


def apply() -> Iterator[Undo]:
    yield wrap("torch._dynamo.guards", "GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT", _guard_emptiness)
    yield wrap(torch._dynamo.variables.UnspecializedNNModuleVariable, "call_function", _guard_global_tables)


def probe() -> None:
    def scenario(wrap: Any) -> torch.Tensor:
        layer = torch.nn.Tanh()
        run = wrap(lambda x: layer(x))
        run(torch.ones(2))
        layer.register_forward_hook(lambda module, inputs, output: output * 2)
        return run(torch.ones(2))

    assert_scenario(scenario)


PATCH = Patch(
    id="stale.module_hooks",
    summary="Notice a hook that is registered on a module after compiling",
    torch="2.5-2.16",
    mends="compiled",
    apply=apply,
    probe=probe,
)
