"""`if bad: raise ...` becomes an operator that stops the graph, or under export a stock assertion."""

from __future__ import annotations

import ast
import functools
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch._dynamo import variables as kinds

from dynamo_polyfills.hooks import boundary, carried, guards, nodes, objects, recipes, variables
from dynamo_polyfills.hooks import effects as ordered_effects
from dynamo_polyfills.hooks.operators import define
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _assertions, _layouts, _symbols, _unwinding
from ._graph import (
    call,
    decline,
    fake,
    is_tensor,
    ledger,
    notes,
    planned,
    storage,
    to_tensor,
    version,
)
from ._predicate import Predicate
from ._region import ISOLATE_ALL, Body, Region

Maker = Callable[[Sequence[Any]], Any]
"""Builds a Python value from the tensors that the operator was given."""


class Stopped(Exception):
    """Raised inside the graph. It keeps nothing in `args`, which FX's interpreter rewrites."""

    def __init__(self, index: int, values: list[torch.Tensor]) -> None:
        super().__init__("a check on tensor values failed")
        self.index, self.values = index, values


@functools.cache
def raise_if() -> Any:
    def stop(predicate: torch.Tensor, values: list[torch.Tensor], index: int) -> torch.Tensor:
        if predicate:
            raise Stopped(index, [value.clone() for value in values])
        return torch.zeros((), dtype=torch.bool, device="cpu")

    return define(
        "raise_if(Tensor predicate, Tensor[] values, int index) -> Tensor",
        stop,
        lambda predicate, *_: predicate.new_empty((), device="cpu"),
        pure=True,
    )


@dataclass
class Check:
    """What the compiled function needs in order to raise as eager does."""

    make: Maker
    inputs: list[Any]
    """The inputs that had been written to. Their values by then come last among the tensors."""
    file: str
    line: int
    function: str

    def throw(self, values: Sequence[torch.Tensor]) -> NoReturn:
        """Raise from a frame that shows the user's line."""
        statement = ast.parse("raise error")
        for node in ast.walk(statement.body[0]):
            vars(node).update(lineno=self.line, end_lineno=self.line, col_offset=-1, end_col_offset=-1)
        code = compile(statement, self.file, "exec").replace(co_name=self.function)
        exec(code, {"error": self.make(values)})
        raise AssertionError("unreachable")


def watched(tx: Tracer, arm: Region, body: Body) -> None:
    """Trace an arm. If it raises, go on to where the exception leaves the compiled function."""
    try:
        body()
    except torch._dynamo.exc.ObservedException as raised:
        leaving = _unwinding.unwind(tx, raised)
        arm.leaves_objects_changed = not all(_is_restored(tx, each) for each in objects.written(tx).values())
        raise leaving from leaving.__cause__


class Pending:
    """The exception of an arm that raised."""

    def __init__(self, tx: Tracer, arm: Region) -> None:
        self.tx, self.site, self.export = tx, arm.site, variables.is_export(tx)
        self.values: list[Variable] = []
        self.where = arm.raised_at or (tx.f_code.co_filename, tx.lineno, tx.f_code.co_name)
        self._check_nothing_is_lost(arm)
        if self.export:
            self.message = _assertions.message(arm.raised)
        else:
            self.make = self._after_effects(arm, self._exception(arm.raised))

    def _after_effects(self, arm: Region, make: Maker) -> Maker:
        """What was logged, printed or drawn on the way here would otherwise wait for the end of the graph."""
        stores = carried.owed(self.tx, arm.changes)
        others = [each for each in boundary.pending(self.tx) if not any(each[0] is s[0] for s in stores)]
        owed = [
            ordered_effects.Effect(recipes.call(function, *map(recipes.operand, args)), early=False)
            for function, *args in (*(each for each in others if _needs_no_graph(each[1:])), *stores)
        ]
        operands, perform = ordered_effects.before_failure(self.tx, [*arm.effects, *owed])
        given, arm.effects = self._all(operands), []
        return lambda values: (perform(given(values)), make(values))[1]

    def _check_nothing_is_lost(self, arm: Region) -> None:
        place = "the `raise` at {}:{} depends on tensor values".format(*self.where)
        if issubclass(arm.raised.exc_type, (StopIteration, AttributeError)):  # type: ignore[union-attr]
            decline(f"{place}, and Python itself may catch this class. Raise another, or return a flag.")
        if (arm.written or arm.leaves_objects_changed) and not self.export:
            decline(
                f"{place}, and the changes in its branch, or earlier ones to Python objects, would be lost "
                "when it raises. Move the check ahead of them."
            )

    def _exception(self, error: Variable) -> Maker:
        kind, args, attributes = error.exc_type, self._all(error.args), self._attributes(error)
        keywords = {name: self._maker(value) for name, value in vars(error).get("keywords", {}).items()}
        is_traced = isinstance(error, kinds.UserDefinedObjectVariable)
        cause = getattr(error, "__cause__", None)
        if isinstance(cause, kinds.VariableTracker) and hasattr(cause, "exc_type"):
            attributes["__cause__"] = self._exception(cause)

        def make(values: Sequence[Any]) -> BaseException:
            if is_traced:  # Its `__init__` has had its say.
                made = kind.__new__(kind, *args(values))
            else:
                made = kind(*args(values), **{name: keyword(values) for name, keyword in keywords.items()})
            for name, attribute in attributes.items():
                object.__setattr__(made, name, attribute(values))
            return made

        return make

    def _attributes(self, owner: Variable) -> dict[str, Maker]:
        stored = self.tx.output.side_effects.store_attr_mutations.get(owner, {})
        return {name: self._maker(value) for name, value in stored.items() if not name.startswith("__")}

    def _all(self, parts: Sequence[Variable]) -> Maker:
        makers = [self._maker(part) for part in parts]
        return lambda values: [make(values) for make in makers]

    def _maker(self, value: Variable) -> Maker:
        value = value.realize()
        if is_tensor(value) or isinstance(value, kinds.SymNodeVariable):
            index = len(self.values)
            self.values.append(value)
            return operator.itemgetter(index) if is_tensor(value) else lambda values: values[index].item()
        if value.is_python_constant():
            return functools.partial(lambda constant, _: constant, value.as_python_constant())
        if isinstance(value, kinds.StringFormatVariable):
            text, names = value.format_string, list(value.sym_kwargs)
            args, keywords = self._all(value.sym_args), self._all(list(value.sym_kwargs.values()))
            return lambda values: text.format(
                *args(values), **dict(zip(names, keywords(values), strict=True))
            )
        if (recipe := vars(value).get("recipe")) and not recipe.needs_effects:  # Such as `str(tensor)`.
            make, slots, operands = recipe.make, [*recipe.operands], self._all([*recipe.operands.values()])
            return lambda values: make(dict(zip(slots, operands(values), strict=True)))
        kind = value.python_type()
        if kind in (tuple, list, torch.Size):
            items = self._all(value.items)
            return lambda values: kind(items(values))
        if type(value) is kinds.UserDefinedObjectVariable:
            real, attributes = value.value, self._attributes(value)
            return lambda values: _with_attributes(
                real, {name: make(values) for name, make in attributes.items()}
            )
        decline(f"an exception that depends on tensor values holds a {kind.__name__}. Leave it out.")

    def emit(self, test: Predicate, values: list[Variable]) -> None:
        tx = self.tx
        if self.export:
            return _assertions.unless(tx, test, self.message)
        written = written_inputs(tx)
        given = [value if is_tensor(value) else to_tensor(tx, value, _symbols.CPU) for value in values]
        given += [torch.fx.Proxy(node, tx.output.root_tracer) for node in written]
        given = [call(tx, "detach", value) if fake(value).requires_grad else value for value in given]
        predicate = test.tensor
        for earlier in ledger(tx).tokens[-1:]:  # The first check to fail is the one that raises.
            predicate = call(tx, torch.logical_or, predicate, earlier)
        token = call(tx, raise_if(), predicate, given, len(notes(tx).raises))
        notes(tx).raises.append(Check(self.make, written, *self.where))
        ledger(tx).tokens.append(token)
        ledger(tx).guards.append((token, test.tensor))
        notes(tx).early_draws = notes(tx).early_draws or (_early_draws(tx), "{}:{}".format(*self.where))
        if test.symbolic is not None:
            self._keep_assertions_behind(test, token)

    def _keep_assertions_behind(self, test: Predicate, token: Variable) -> None:
        """Torch asserts what later code implies about a number as soon as it is read, before the check."""
        tx, plan = self.tx, ("isolate after", self.site)
        symbols = _symbols.expression(fake(test.symbolic)).free_symbols
        if planned(plan) or planned(ISOLATE_ALL):
            stand_ins = _symbols.StandIns(tx, after=token)
            stand_ins.replace_locals(test.negated().symbolic)
            _layouts.note_stand_ins(tx, stand_ins)
        notes(tx).trusted.append((plan, {s: fact for s, fact in _symbols.facts(tx).items() if s in symbols}))


def _needs_no_graph(args: Sequence[Variable]) -> bool:
    """True of seeding. The other calls attach hooks to the graph's results, of which there will be none."""
    return all(arg.is_python_constant() or isinstance(arg, kinds.SymNodeVariable) for arg in args)


def _early_draws(tx: Tracer) -> int:
    return len(tx.output.random_calls) + ordered_effects.ledger(tx).draws


def check_early_draws(tx: Tracer) -> None:
    if (noted := notes(tx).early_draws) and noted[0] != _early_draws(tx):
        decline(
            f"the `raise` at {noted[1]} depends on tensor values, and a later draw from Python's "
            "or NumPy's generators would be made although it raises. Draw before the check."
        )


def check_torch_draws(tx: Tracer) -> None:
    """Inductor moves draws across a check. That shows where it is asked to draw eager's numbers."""
    inductor = sys.modules.get("torch._inductor.config")
    if notes(tx).raises and getattr(inductor, "fallback_random", False):
        if nodes.behaviour(tx, *tx.output.graph.nodes).draws:
            decline("a data-dependent `raise` has to stop later draws, and this is a default generator.")


def note_token(tx: Tracer, token: Variable, regions: list[Region]) -> None:
    """Take over the token of a branch or loop."""
    if variables.is_export(tx):
        return _assertions.unless(tx, Predicate(tx, token), "a check in a branch failed")
    ledger(tx).tokens.append(token)
    if any(notes(tx).ledgers[region.tracer].guards for region in regions):
        ledger(tx).guards.append((token, token))


def written_inputs(tx: Tracer) -> list[torch.fx.Node]:
    """The inputs of the whole graph that have been written to on the way here."""
    arrivals = [(node, notes(tx).arrivals.get(node)) for node in tx.output.root_tracer.graph.nodes]
    return [
        node
        for node, arrival in arrivals
        if arrival
        and (version(tx, fake(node)) != arrival.version or storage(fake(node)) in notes(tx).written_by_loops)
    ]


def _is_restored(tx: Tracer, owner: Variable) -> bool:
    """Whether the writes to an instance have only put back the constants that it had. Those get guards."""
    if type(owner) is not kinds.UserDefinedObjectVariable or owner.source is None:
        return False
    real, stores = getattr(owner.value, "__dict__", {}), objects.stores(tx, owner)
    if not all(name in real and _is_constant(stores[name].realize(), real[name]) for name in stores):
        return False
    for name in stores:
        guards.install(torch._dynamo.source.AttrSource(owner.source, name), "CONSTANT_MATCH")
    return True


def _is_constant(variable: Variable, value: Any) -> bool:
    is_plain = type(value) in (type(None), bool, int, str) and isinstance(variable, kinds.ConstantVariable)
    return is_plain and type(variable.value) is type(value) and variable.value == value


def _with_attributes(real: Any, attributes: dict[str, Any]) -> Any:
    made = object.__new__(type(real))
    vars(made).update({**vars(real), **attributes})
    return made
