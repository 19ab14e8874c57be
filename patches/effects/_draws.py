"""The draws that one trace makes from one `random.Random`."""

from __future__ import annotations

import functools
import random
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, effects, guards, objects, recipes, tracing, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

_MOST_OUTCOMES = 6
"""Each outcome that decides what is traced takes a compile, and Dynamo allows eight."""

Step = Callable[[random.Random], Any]


@dataclass
class Draw:
    tx: Tracer
    name: str
    args: list[Any]
    example: Any
    """What the next call will draw, as far as the trace can tell."""
    effect: effects.Effect

    def as_input(self, part: Callable[[Any], Any]) -> Variable:
        """A number that is a part of the outcome."""
        return _input(self.tx, recipes.call(part, self.effect.result()), part(self.example))


def _input(tx: Tracer, recipe: recipes.Recipe, example: Any) -> Variable:
    """A number as an input of the graph. Dynamo fetches it after the early effects."""
    mailbox, kind = threading.local(), type(example)
    effects.record_early(tx, recipes.call(lambda number: setattr(mailbox, "number", kind(number)), recipe))
    source = torch._dynamo.source.RandomValueSource(len(tx.output.random_calls))
    tx.output.random_calls.append((lambda: mailbox.number, [], {}))
    variable = torch._dynamo.variables.builder.VariableBuilder(tx, source).wrap_unspecialized_primitive(
        example
    )
    effects.ledger(tx).notes.setdefault(Draw, {})[id(variable)] = variable, recipe, example
    return variable


def compute(call: calls.Call) -> Variable | None:
    """Arithmetic on drawn numbers alone stays in Python, since the graph would do it on tensors."""
    drawn = effects.ledger(call.tx).notes.get(Draw)
    if not drawn or call.kwargs or effects.nesting(call.tx) or not any(id(arg) in drawn for arg in call.args):
        return None
    parts, examples = [], []
    for arg in call.args:
        if id(arg) in drawn:
            _, recipe, example = drawn[id(arg)]
        elif recipes.kind_of(arg) in (int, float, bool) and arg.is_python_constant():
            recipe = recipes.fixed(example := arg.as_python_constant())
        else:
            return None
        parts.append(recipe)
        examples.append(example)
    if call.function in (min, max) and len(set(map(type, examples))) > 1:
        return None  # The result's type would depend on the draw.
    try:
        return _input(call.tx, recipes.call(call.function, *parts), call.function(*examples))
    except (ArithmeticError, TypeError):
        return None


@dataclass
class Generator:
    tx: Tracer
    variable: Variable
    copy: random.Random
    """Stands in for the real one, which tracing must not advance."""
    steps: list[Step] | None
    """What the trace has done to it, or None once that depends on more than its state."""
    is_seeded: bool = False
    """Whether the trace has set its state to a constant, which makes the draws constants."""
    states: dict[int, Variable] = field(default_factory=dict)

    @classmethod
    def of(cls, tx: Tracer, variable: Variable, real: random.Random) -> Generator:
        notes = effects.ledger(tx).notes
        if real not in notes:
            has_state = type(real) is random.Random
            notes[real] = cls(
                tx, variable, _copy(real) if has_state else random.Random(0), [] if has_state else None
            )
        notes[real].tx, notes[real].variable = tx, variable
        return notes[real]

    def draw(
        self, name: str, args: list[Variable], kwargs: dict[str, Variable], size: int | None = None
    ) -> Draw:
        """Call a method. With `size`, it draws a list of positions below that."""
        given, named = (
            [self._known(arg) for arg in args],
            {key: self._known(arg) for key, arg in kwargs.items()},
        )
        step = functools.partial(_call, name, size, given, named)
        try:
            example = step(self.copy)
        except (ValueError, TypeError, IndexError) as error:
            variables.throw(self.tx, type(error), *error.args)
        if self.steps is not None:
            self.steps.append(step)
        return Draw(self.tx, name, given, example, self._record(step))

    def manage(self, name: str, args: list[Variable], kwargs: dict[str, Variable]) -> Variable:
        """`seed`, `getstate` or `setstate`."""
        if name == "getstate":
            state = effects.later(self.tx, self._record(random.Random.getstate).result(), tuple)
            self.states[id(state)] = state
            return state
        first = args[0].realize() if len(args) == 1 and not kwargs else None
        is_input = isinstance(first, torch._dynamo.variables.SymNodeVariable) and first.source is not None
        if first is not None and (is_input or id(first) in self.states):
            self._record(getattr(random.Random, name), recipes.snapshot(self.tx, first))
            self.is_seeded = False
        else:
            draw = self.draw(name, args, kwargs)
            self.is_seeded = type(objects.tracked(self.tx, self.variable)) is random.Random and draw.args[
                :1
            ] not in ([], [None])
        self.steps = None
        return variables.constant(None)

    def foresee(self, draw: Draw, outcomes: int) -> None:
        """Compile for this outcome, under a guard that makes the draws on a copy of the generator."""
        notes = effects.ledger(self.tx).notes
        notes[Generator] = notes.get(Generator, 1) * outcomes
        if self.steps is None or notes[Generator] > _MOST_OUTCOMES or not tracing.forbids_breaks(self.tx):
            variables.decline(
                f"random.{draw.name} decides which Python objects are used, so each outcome needs its own "
                "graph. Draw before the call, or draw among numbers or tensors of one shape."
            )
        steps, example = [*self.steps], draw.example

        def comes(real: Any) -> bool:
            copy = _copy(real)
            return [step(copy) for step in steps][-1] == example

        def confirm(drawn: Any) -> None:
            if drawn != example:
                raise RuntimeError("another thread drew from this random generator during the compiled call")

        guards.that(self.variable.source, comes, "is about to draw another outcome")
        effects.record_early(self.tx, recipes.call(confirm, draw.effect.result()))

    def _known(self, arg: Variable) -> Any:
        kinds = torch._dynamo.variables
        if isinstance(arg, kinds.BaseListVariable):
            return (
                arg.python_type()(map(self._known, arg.items))
                if arg.python_type() in (list, tuple)
                else variables.known(arg)
            )
        # Fixing a dynamic size would recompile a program that gets by with a graph break today.
        if not (
            arg.is_python_constant()
            or (isinstance(arg, kinds.SymNodeVariable) and tracing.forbids_breaks(self.tx))
        ):
            variables.decline(
                "an argument of this draw is not known before the graph runs. Use torch's generators."
            )
        return variables.known(arg)

    def _record(self, function: Callable[..., Any], *more: recipes.Recipe) -> effects.Effect:
        if effects.ledger(self.tx).arms:
            variables.decline("a draw inside a branch would be made on both paths. Draw before the branch.")
        effects.ledger(self.tx).draws += 1
        return effects.record_early(self.tx, recipes.call(function, recipes.operand(self.variable), *more))


def _copy(real: random.Random) -> random.Random:
    copy = random.Random(0)
    copy.setstate(real.getstate())
    return copy


def _call(
    name: str, size: int | None, args: list[Any], kwargs: dict[str, Any], generator: random.Random
) -> Any:
    method = getattr(generator, name)
    if size is None:
        return method(*args, **kwargs)
    positions = list(range(size)) if name == "shuffle" else range(size)
    drawn = method(positions, *args, **kwargs)
    return positions if name == "shuffle" else [drawn] if name == "choice" else drawn
