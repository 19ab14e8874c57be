"""The markers of `for` and `while`."""

from __future__ import annotations

import inspect
import math
import operator
from typing import Any

import torch
from torch._dynamo import variables as kinds

from dynamo_polyfills.hooks import nodes, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _sequences, _symbols
from ._branch import branch
from ._graph import Replan, call, decline, fake, is_tensor, line, notes, planned, to_number, to_tensor
from ._loop import loop
from ._predicate import Predicate, predicate
from ._region import VALUE
from ._sequences import Sequence
from ._span import Span
from ._state import UNBOUND, Local, iterator_positions
from ._symbols import CPU, is_dynamic

FEW_TURNS = 8
"""Up to here, a branch for each turn compiles about as fast as a loop and allows more."""
MOST_TURNS = 256


def sequence(tx: Tracer, function: Variable, *args: Variable, **kwargs: Variable) -> Variable:
    builtin = function.as_python_constant() if function.is_python_constant() else None
    return _sequences.called(tx, builtin, list(args), kwargs) or function.call_function(
        tx, list(args), kwargs
    )


def iterate(tx: Tracer, items: Variable, may_stop: Variable) -> Variable:
    """A loop that may have to become an operator has one Python turn, in which `turn` does it all."""
    length = 0
    if may_stop.value and not tx.f_code.co_flags & inspect.CO_GENERATOR:
        if isinstance(items, kinds.RangeVariable) and items.is_python_constant():
            length = len(items.as_python_constant())
        elif is_tensor(items) and fake(items).dim() and type(fake(items).shape[0]) is int:
            length = len(fake(items))
    if length > FEW_TURNS or _sequences.has_dynamic_length(items):
        return kinds.TupleVariable([_sequences.of(tx, items)])
    return items


def turn(tx: Tracer, number: Variable, item: Variable, stop: Variable, keep: Variable) -> Variable:
    exhausted(tx)
    span, stopped = Span(tx, number.value, keep.as_python_constant()), Local(stop.value)
    if isinstance(item, Sequence):
        _walk(span, item, stopped)
    elif is_dynamic(stopped.read(tx)):
        _maybe_turn(span, _going(tx, stopped), lambda: item)
    else:
        notes(tx).held[tx, span.number] = item
        return variables.constant(True)
    return span.skip()


def _going(tx: Tracer, stopped: Local, index: Any = 0, length: Any = 1) -> Predicate | bool:
    """Whether there is another turn."""
    stop, more = stopped.read(tx), _symbols.arithmetic(tx, operator.lt, index, length)
    if more is False or (not is_dynamic(stop) and stop.value):
        return False
    if not is_dynamic(stop):
        return more is True or Predicate(tx, more)
    going = call(tx, torch.logical_not, to_tensor(tx, stop, CPU))
    return Predicate(tx, going if more is True else call(tx, torch.logical_and, going, more))


def _maybe_turn(span: Span, test: Predicate | bool, item: Any) -> None:
    def run() -> None:
        notes(span.tx).held[span.tx, span.number] = item()
        span.run(True)

    if isinstance(test, bool):
        return run() if test else None
    branch(span.tx, span.site, test, run, lambda: span.run(False))


def _walk(span: Span, items: Sequence, stopped: Local) -> None:
    tx, index, unroll = span.tx, 0, ("unroll", span.site)
    # ExecuTorch has no `while_loop`, so export unrolls whatever has a bound.
    most = math.inf if planned(unroll) else MOST_TURNS if variables.is_export(tx) else 0
    while index < items.bound and (test := _going(tx, stopped, index, items.length)):
        if test is not True and items.bound - index > max(
            most, FEW_TURNS if type(items.length) is int else 0
        ):
            try:
                return _count(span, items, stopped, test, index)
            except Replan:
                raise
            except torch._dynamo.exc.TorchDynamoException as error:
                if items.bound > MOST_TURNS or isinstance(error, torch._dynamo.exc.RestartAnalysis):
                    raise
                raise Replan(unroll, f"unrolling the loop at {line(tx)}") from error
        _maybe_turn(span, test, lambda index=index: items.item(index))
        index += 1
    if span.end is span.start:  # There was no turn, so the end has yet to be found.
        span.run(False)


def _count(span: Span, items: Sequence, stopped: Local, test: Any, first: int) -> None:
    tx, counter = span.tx, Local(f"<turns {span.number}>")

    def one_turn() -> None:
        index = to_tensor(tx, counter.read(tx), CPU)
        _maybe_turn(span, True, lambda: items.item(index))
        following = call(tx, operator.add, index, 1)
        counter.write(tx, to_number(tx, following))
        going = _going(tx, stopped, following, items.length)
        VALUE.write(tx, variables.constant(going) if isinstance(going, bool) else to_number(tx, going.tensor))

    counter.write(tx, variables.constant(first))
    loop(tx, span.site, test, one_turn, lambda: span.run(False))
    counter.write(tx, UNBOUND)


def spin(tx: Tracer, number: Variable, go: Variable, keep: Variable) -> Variable:
    if not is_dynamic(go):
        return go
    test = predicate(tx, go)
    if not isinstance(test, bool):
        span = Span(tx, number.value, keep.as_python_constant())
        loop(tx, span.site, test, lambda: span.run(True), lambda: None)
    return variables.constant(test is True)


def surely(tx: Tracer, stop: Variable) -> Variable:
    """Whether the loop has certainly stopped. Otherwise it fetches an item, which eager may not."""
    if not is_dynamic(stop):
        return stop
    if any(
        type(value).__name__ in ("CountIteratorVariable", "CycleIteratorVariable") for value in tx.stack[-2:]
    ):
        decline("an endless `for` loop stops on tensor values. Write it as `while True:`.")
    notes(tx).held[tx, "fetch"] = (_progress(tx), next(iter(reversed(tx.output.graph.nodes))))
    return variables.constant(False)


def exhausted(tx: Tracer) -> Variable:
    """Checks that fetching since `surely` has done no harm."""
    if watched := notes(tx).held.pop((tx, "fetch"), None):
        before, node = watched
        harmless = before == _progress(tx)
        while harmless and (node := node.next).op != "root":
            harmless = node.op == "placeholder" or (
                nodes.can_run_anyway(tx, node) and not nodes.behaviour(tx, node).writes
            )
        if not harmless:
            decline(
                "a `for` loop stops on tensor values, and its iterator does work or is used elsewhere. "
                "Loop over a list or a `range`."
            )
    return variables.constant(None)


def _progress(tx: Tracer) -> Any:
    return iterator_positions(tx), notes(tx).outside_writes
