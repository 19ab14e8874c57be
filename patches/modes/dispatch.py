"""A `TorchDispatchMode` cannot be entered under `fullgraph=True`, nor can torch's own modes be made there.

Without `fullgraph`, stock's graph break already gives eager's behaviour, so nothing changes there.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import calls, tensors, tracing, with_blocks
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def _takes(tx: Tracer, kind: Any) -> bool:
    if not isinstance(kind, type) or not tracing.is_one_graph(tx):
        return False
    if issubclass(kind, TorchDispatchMode):
        return not cast(Any, kind).is_infra_mode()  # Fake and proxy modes replace the tensors themselves.
    counters = sys.modules.get("torch.utils.flop_counter")
    return counters is not None and issubclass(kind, counters.FlopCounterMode)


def _kind_of(variable: Variable) -> Any:
    return vars(variable).get("kind") or type(vars(variable).get("value"))


def _region(tx: Tracer) -> Any:
    from ._region import Region

    return Region.of(tx)


def _block(tx: Tracer, mode: Variable) -> tuple[with_blocks.Enter, with_blocks.Exit] | None:
    if not _takes(tx, _kind_of(mode)):
        return None
    return lambda tx: _region(tx).enter(tx, mode), lambda tx, error: _region(tx).exit(tx, mode, error)


def _enter(call: calls.Call) -> Variable | None:
    if not _takes(call.tx, _kind_of(call.args[0])):
        return None
    return _region(call.tx).enter(call.tx, call.args[0], TorchDispatchMode)


def _exit(call: calls.Call) -> Variable | None:
    if not _takes(call.tx, _kind_of(call.args[0])):
        return None
    return _region(call.tx).exit(call.tx, call.args[0], call.args[1:])


def _construct(stock: Any, kind: Variable, args: Any, kwargs: Any) -> Variable:
    tx = args[0] if args else kwargs["tx"]
    if not _takes(tx, kind.value):
        return stock(*args, **kwargs)
    from ._handover import Lessons
    from ._region import construct_at_run_time

    if kind.value in Lessons.of(tx).made_at_run_time:
        activity.fired(PATCH.id)
        return _region(tx).construct(tx, kind.value, *args[1:], **kwargs)
    try:
        return stock(*args, **kwargs)
    except torch._dynamo.exc.Unsupported as error:
        construct_at_run_time(tx, kind.value, error)


def _load(stock: Any, builder: Any, args: Any, kwargs: Any) -> Variable:
    lessons = tracing.memory(builder.tx).get("modes")
    if lessons is None or not lessons.reach.covers(builder.source, args[0]):
        return stock(*args, **kwargs)
    from ._sealed import Sealed

    if id(args[0]) not in lessons.reach.containers:
        Sealed(None, None).refuse()
    return Sealed(type(args[0]), builder.source, args[0], source=builder.source)


def _call_module(stock: Any, module: Variable, args: Any, kwargs: Any) -> Variable:
    tx = args[0] if args else kwargs["tx"]
    region = vars(tx.output).get("polyfills_modes")
    if region is None or not region.tracks_modules():
        return stock(*args, **kwargs)
    inputs = torch._dynamo.variables.TupleVariable(list(args[1]))
    region.run_global_hooks(tx, "_global_forward_pre_hooks", module, inputs)
    result = stock(*args, **kwargs)
    region.run_global_hooks(tx, "_global_forward_hooks", module, inputs, result)
    return result


def _operator(tx: Tracer, node: torch.fx.Node, stock: Any) -> Variable:
    if (region := vars(tx.output).get("polyfills_modes")) is not None:
        region.check_operator(tx.output.current_tx)
    return stock()


def apply() -> Iterator[Undo]:
    kinds = torch._dynamo.variables
    yield with_blocks.intercept(_block)
    yield tensors.intercept_nodes(_operator)
    yield calls.intercept(TorchDispatchMode.__enter__, _enter)
    yield calls.intercept(TorchDispatchMode.__exit__, _exit)
    yield wrap(kinds.UserDefinedClassVariable, "call_function", _construct)
    yield wrap(kinds.UnspecializedNNModuleVariable, "call_function", _call_module)
    yield wrap(kinds.builder.VariableBuilder, "__call__", _load)


def probe() -> None:
    class DoubleSine(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            return result * 2 if func is torch.ops.aten.sin.default else result

    def program(x: torch.Tensor) -> torch.Tensor:
        with DoubleSine():
            y = x.sin()
        return y + x.sin()

    assert_compiles(program, (torch.ones(2, requires_grad=True),))


PATCH = Patch(
    id="modes.dispatch",
    summary="Make and enter a `TorchDispatchMode`, whose block alone runs uncompiled",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
