"""The hooks that are in place during an attempt with rewritten code, and at no other time."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import output_graph, side_effects, symbolic_convert
from torch._dynamo import variables as kinds

from dynamo_polyfills.hooks import cache_keys, effects, fixes, instructions, nodes, retry, tensors, tracing
from dynamo_polyfills.hooks.attributes import shared, wrap
from dynamo_polyfills.patch import Undo

from . import (
    _delivery,
    _finish,
    _floats,
    _layouts,
    _markers,
    _questions,
    _symbols,
    _tracking,
    _undecided,
    _writes,
)
from ._graph import Arrival, decline, fake, is_tensor, notes, version
from ._region import layout
from ._relations import is_differentiable
from ._rewrite import PREFIX
from ._state import Attribute


def changes() -> Iterator[Undo]:
    yield _hooks()
    yield fixes.data_dependent_sizes()


@shared
def _hooks() -> Iterator[Undo]:
    yield effects.install()
    yield nodes.install()
    yield wrap(output_graph.OutputGraph, "compile_subgraph", _end_the_trace)
    yield wrap(symbolic_convert.InliningInstructionTranslator, "__init__", _inline_rewritten_code)
    yield wrap(symbolic_convert.InstructionTranslatorBase, "load_builtin", _load_marker)
    yield wrap(symbolic_convert.InstructionTranslatorBase, "_format_value", _format_later)
    yield wrap(side_effects.SideEffects, "check_allowed_side_effect", _allow_in_region)
    yield wrap(side_effects.SideEffects, "store_attr", _note_store)
    yield wrap(side_effects.SideEffects, "mutation", _note_mutation)
    for name in ("track_mutable", "track_object_existing"):
        yield wrap(side_effects.SideEffects, name, _note_arrival)
    yield wrap(output_graph.SubgraphTracer, "create_graph_input", _note_input)
    yield wrap(output_graph.OutputGraph, "compile_and_call_fx_graph", _finish_graph)
    yield from _delivery.hooks()
    yield from _questions.hooks()
    yield tensors.intercept_nodes(_layouts.follow)
    yield tensors.intercept_nodes(_tracking.check_use)
    yield tensors.intercept_nodes(_tracking.note_sources)
    yield _floats.hooks()
    yield tensors.intercept_nodes(_writes.watch_data)
    yield cache_keys.vouch_for(_writes.copy_if)
    yield wrap(kinds.TensorVariable, "method___setitem__", _note_item_store)


def _inline_rewritten_code(stock: Any, _: Any, args: Any, kwargs: Any) -> None:
    parent, code, *rest = args
    stock(parent, retry.replacement(code), *rest, **kwargs)


def _load_marker(stock: Any, tx: Any, args: Any, kwargs: Any) -> None:
    if not args[0].argval.startswith(PREFIX):
        return stock(*args, **kwargs)
    tx.push(_markers.load(args[0].argval.removeprefix(PREFIX)))


def _format_later(stock: Any, tx: Any, args: Any, kwargs: Any) -> None:
    """Stock would put the name of a symbol into the text."""
    (spec, flags), value = args, tx.stack[-1].realize()
    is_symbolic = isinstance(value, kinds.SymNodeVariable) and (
        notes(tx).regions or _symbols.is_dynamic(value)
    )
    if not (is_symbolic or isinstance(value, _markers.Later) or (is_tensor(value) and notes(tx).regions)):
        return stock(*args, **kwargs)
    field = instructions.format_field(spec, flags)
    tx.stack[-1] = kinds.StringFormatVariable(field, [vars(value).get("shown", value)], {})


def _region() -> Any:
    """The region being traced, unless a stock operator's body lies between."""
    tx = tracing.current()
    regions = notes(tx).regions if tx else ()
    return regions[-1] if regions and regions[-1].tracer is tx.output.current_tracer else None


def _allow_in_region(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
    if (tx := tracing.current()) and "Existing" in type(args[0].mutation_type).__name__:
        notes(tx).outside_writes += 1
    return True if _region() else stock(*args, **kwargs)


def _note_store(stock: Any, _: Any, args: Any, kwargs: Any) -> None:
    owner, name, _, *rest = args
    if (region := _region()) and not region.is_new(owner):
        region.journal.note_store(Attribute(owner.realize(), name, (rest, kwargs)))
    stock(*args, **kwargs)


def _note_mutation(stock: Any, _: Any, args: Any, kwargs: Any) -> None:
    if (tx := tracing.current()) and id(args[0]) in notes(tx).frozen:
        decline(
            f"the data-dependent branch or loop at {notes(tx).frozen[id(args[0])][1]} picks one of two "
            "lists or dicts, and one is later changed in place. Make a new one instead."
        )
    if (region := _region()) and not region.is_new(args[0]):
        region.journal.note_mutation(args[0])
    stock(*args, **kwargs)


def _note_arrival(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """An object from outside that an arm is the first to use."""
    variable = stock(*args, **kwargs)
    for region in notes(tx).regions if (tx := tracing.current()) else ():
        region.journal.watch(variable)
    return variable


def _note_input(stock: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
    made = stock(*args, **kwargs)
    if (
        isinstance(tensor := made.node.meta.get("example_value"), torch.Tensor)
        and tensor.layout is torch.strided
    ):
        output = tracer.output_graph
        notes(output).arrivals[made.node] = Arrival(
            version(output, tensor), layout(tensor), tensor.requires_grad, _tracking.edge(tensor)
        )
        if tracer.parent is not None and getattr(tensor, "constant", None) is not None:
            # Otherwise a write in one arm would change the constant for the other.
            tensor.fake_mode.fake_tensor_converter.invalidate_constant_aliases(tensor.constant)
    return made


def _note_item_store(stock: Any, tensor: Any, args: Any, kwargs: Any) -> Any:
    """`x[i] = v` passes no other hook, and early releases do not carry it out on the fake tensor."""
    target, value, before = fake(tensor), args[-1].realize(), fake(tensor).grad_fn
    result = stock(*args, **kwargs)
    tx = tracing.current()
    node = tx.output.graph.find_nodes(op="call_function", target=operator.setitem, sort=False)[-1]
    _writes.check_late_write(tx, node)
    if not torch.is_grad_enabled():
        notes(tx).sources[node] = {}
    elif target.grad_fn is before and is_tensor(value) and is_differentiable([value]):
        if target.is_floating_point():
            with target.fake_mode:
                target.add_(fake(value).sum().to(target))
    return result


def _end_the_trace(stock: Any, output: Any, args: Any, kwargs: Any) -> Any:
    _undecided.release(output)
    _finish.check_python_state(output.root_tx)
    return stock(*args, **kwargs)


def _finish_graph(stock: Any, output: Any, args: Any, kwargs: Any) -> Any:
    tx, results, *rest = args
    outputs = _finish.finish(tx, results) if notes(output).ledgers or notes(output).backing else results
    return stock(tx, outputs, *rest, **kwargs)
