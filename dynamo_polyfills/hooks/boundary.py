"""Python that runs on each call just before or just after a graph, and checks of the finished graph.

The graph stays pure: state goes in as an extra input and comes out as an extra output.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..patch import Undo
from . import tracing, variables
from .attributes import shared, wrap
from .variables import Tracer, Variable


def outside(tx: Tracer, value: Any) -> Variable:
    """A real object, for use as an argument of `before` or `after` only."""
    return torch._dynamo.variables.UserDefinedObjectVariable(value, source=variables.pin(tx, value))


@functools.cache
def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch._dynamo.disable(function)


def write_call(codegen: Any, function: Callable[..., Any], args: Sequence[Variable]) -> None:
    """Generate the bytecode that leaves `function(*args)` on the stack."""
    codegen.add_push_null(lambda: codegen(outside(codegen.tx, _untraced(function))))
    codegen.foreach(args)
    codegen.extend_output(torch._dynamo.bytecode_transformation.create_call_function(len(args), False))


def before(tx: Tracer, function: Callable[..., Any], *args: Variable, example: Any = None) -> Variable | None:
    """Call `function(*args)` before the graph. The arguments are constants or have sources.

    Given an `example`, the result is a new input of the graph. It is not guarded, so its metadata must
    follow from what is.
    """
    output = tx.output
    name, codegen = output.new_var(), torch._dynamo.codegen.PyCodegen(output.root_tx)
    write_call(codegen, function, args)
    codegen.store(name)
    output.pregraph_bytecode.extend(codegen.get_instructions())
    if example is None:
        return None
    tracing.notes(tx, _Ledger).examples.append(example)
    example._dynamo_static_indices = set(range(example.dim()))  # `mark_static` does nothing in a trace.
    source = torch._dynamo.source.SyntheticLocalSource(name)
    result = variables.build(output.root_tx, example, source).realize()
    output.tracing_context.guards_context.dynamo_guards.remove_guards_with_source(source)
    return result


def after(tx: Tracer, function: Callable[..., Any], *args: Variable) -> Callable[[], None]:
    """Call `function(*args)` after the graph, in the order of these requests. Returns a way to cancel."""
    calls, entry = tx.output.root_tx.debug_locals, (outside(tx, _untraced(function)), list(args))
    calls.append(entry)
    ledger = tracing.notes(tx, _Ledger)
    ledger.needed.extend(args)
    ledger.pending[id(entry)] = (function, *args)

    def cancel() -> None:
        calls[:] = [other for other in calls if other is not entry]
        ledger.pending.pop(id(entry), None)

    return cancel


def pending(tx: Tracer) -> list[tuple[Any, ...]]:
    """The calls that are due after the graph so far, each a function and its arguments."""
    return [*tracing.notes(tx, _Ledger).pending.values()]


def check(tx: Tracer, test: Callable[[list[torch.fx.Node]], None]) -> None:
    """Call `test` with the outputs of the finished graph, before the backend. It may edit or decline."""
    tracing.notes(tx, _Ledger).checks.append(test)


def require_top_level(tx: Tracer, what: str) -> None:
    """Decline where Python around the graph could not stand in for `what`."""
    if variables.is_export(tx):
        variables.decline(f"an exported program cannot hold {what}. Move it out of the exported module")
    if tx.output.current_tracer.parent is not None:
        variables.decline(
            f"{what} cannot be traced inside a checkpoint, a branch or an autograd.Function. Move it out"
        )


class _Ledger:
    def __init__(self) -> None:
        self.examples: list[Any] = []  # Dynamo holds example inputs weakly.
        self.needed: list[Variable] = []
        self.pending: dict[int, tuple[Any, ...]] = {}
        self.checks: list[Callable[[list[torch.fx.Node]], None]] = []


@shared
def install() -> Iterator[Undo]:
    """What `after` and `check` need."""

    def prune(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
        # Dynamo forgets the objects and cells that no local refers to.
        tx = args[0]
        if (ledger := tracing.notes_if_any(tx, _Ledger)) is None:
            return stock(*args, **kwargs)
        tx.symbolic_locals["<after the graph>"] = ledger.needed
        try:
            return stock(*args, **kwargs)
        finally:
            del tx.symbolic_locals["<after the graph>"]

    def compile_graph(stock: Any, output: Any, args: Any, kwargs: Any) -> Any:
        if (ledger := tracing.notes_if_any(output, _Ledger)) is not None:
            for test in ledger.checks:
                test(args[0].graph.find_nodes(op="output")[0].all_input_nodes)
            args[0].recompile()
        return stock(*args, **kwargs)

    yield wrap("torch._dynamo.side_effects", "SideEffects.prune_dead_object_new", prune)
    yield wrap("torch._dynamo.output_graph", "OutputGraph.call_user_compiler", compile_graph)
