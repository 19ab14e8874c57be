"""Keeps what an arm learns about data-dependent numbers inside that arm.

Torch takes every check on such a number, `torch._check` or the one implied by `x[n]`, as a fact about the
whole program and asserts it where the number is read. An arm that would add such a fact is traced again on
copies of the numbers, which it reads anew. Later retracing, also without this package, keeps them apart too.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch
from torch._dynamo.variables import SymNodeVariable
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from dynamo_polyfills import releases
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _structure
from ._aliases import note_copy
from ._graph import call, fake, is_tensor, notes, number_type, proxy, to_number, to_tensor

CPU = torch.device("cpu")


def expression(number: Any) -> Any:
    return number.node.expr if isinstance(number, (torch.SymInt, torch.SymFloat, torch.SymBool)) else number


def is_unbacked(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)) and bool(
        free_unbacked_symbols(value)
    )


def is_dynamic(value: Variable) -> bool:
    """Whether the value is unknown until the graph runs."""
    return is_tensor(value) or (isinstance(value, SymNodeVariable) and is_unbacked(value.sym_num))


def may_be_nan(number: Any) -> bool:
    """Whether a symbolic value depends on a float."""
    return not all(symbol.is_integer for symbol in expression(number).free_symbols)


def known(truth: Any) -> bool | None:
    if isinstance(truth, bool):
        return truth
    return (
        True
        if statically_known_true(truth)
        else False
        if statically_known_true(torch.sym_not(truth))
        else None
    )


def bounds(number: Any) -> tuple[float, float]:
    """Of an integer. Infinite where nothing is known."""
    if isinstance(number, int):
        return number, number
    found = number.node.shape_env.bound_sympy(number.node.expr)
    low, high = (float(end) if abs(float(end)) > 2**53 else int(end) for end in (found.lower, found.upper))
    return (low if isinstance(low, int) else -math.inf, high if isinstance(high, int) else math.inf)


def check(tx: Tracer, holds: Variable) -> None:
    call(tx, torch._check, holds)
    if releases.current() < (2, 9) and isinstance(holds, SymNodeVariable):
        # There, a subgraph that is traced a second time keeps only operators.
        target, args = (
            torch.ops.aten._assert_scalar.default,
            (holds.as_proxy(), "a data-dependent index is out of range"),
        )
        tx.output.create_proxy("call_function", target, args, {}).node.meta["example_value"] = None


def assume_within(tx: Tracer, number: Variable, low: float, high: float) -> Variable:
    for compare, end in ((operator.ge, low), (operator.le, high)):
        if math.isfinite(end) and is_dynamic(number):
            holds = call(tx, compare, number, int(end))
            check(tx, holds)
            notes(tx).certain.add(getattr(proxy(holds), "node", None))
    return number


def size(tx: Tracer, tensor: Any, dim: int) -> Any:
    length = fake(tensor).shape[dim]
    return length if isinstance(length, int) else call(tx, "size", tensor, dim)


def arithmetic(tx: Tracer, function: Any, *numbers: Any) -> Any:
    """On integers and variables, without a node where there is no need."""
    return function(*numbers) if all(type(n) is int for n in numbers) else call(tx, function, *numbers)


def evaluate(tx: Tracer, formula: Any) -> Any:
    """A size as a value of the current graph, or None if it is not known there."""
    if isinstance(formula, int) or formula.is_Integer:
        return int(formula)
    if formula.is_Symbol:
        tracer = tx.output.current_tracer
        while tracer is not None and formula not in tracer.bound_symbols:
            tracer = tracer.parent
        found = tracer and tracer.bound_symbols[formula]
        return found if found is None or isinstance(found, torch.fx.Proxy) else found()
    function, parts = _OPERATIONS.get(type(formula).__name__), [evaluate(tx, part) for part in formula.args]
    if function is None or any(part is None for part in parts):
        return None
    return functools.reduce(functools.partial(arithmetic, tx, function), parts)


_OPERATIONS = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
}


def facts(tx: Tracer) -> dict[Any, Any]:
    """What is known of each data-dependent symbol so far."""
    env = tx.output.shape_env
    asserts = env.deferred_runtime_asserts
    found = {
        symbol: (known_range, env.replacements.get(symbol), len(asserts.get(symbol, ())))
        for symbol, known_range in env.var_to_range.items()
        if symbol.name.startswith(("u", "zuf"))
    }
    return {**found, None: len(asserts.get(None, ()))}


def learnt_since(tx: Tracer, before: dict[Any, Any]) -> set[Any]:
    now = facts(tx)
    return {symbol for symbol, fact in before.items() if now[symbol] != fact}


class StandIns:
    """Copies of values, with symbols of their own."""

    def __init__(self, tx: Tracer, after: Variable | None = None) -> None:
        self.tx, self.after = tx, after
        self.sizes: dict[Any, Variable] = {}
        self.originals: dict[int, tuple[Variable, Variable]] = {}
        self._copies: dict[int, Variable] = {}

    def replace(self, value: Any) -> Any:
        found = _structure.leaves(self.tx, value).items()
        wanted = {path: leaf for path, leaf in found if is_dynamic(leaf) and is_unbacked(fake(leaf))}
        return _structure.rebuild(self.tx, value, {path: self._copy(leaf) for path, leaf in wanted.items()})

    def replace_locals(self, truth: Variable | None) -> None:
        """Also tell torch that the `SymBool` `truth` holds for the copies."""
        variables = self.tx.symbolic_locals
        variables.update({name: self.replace(value) for name, value in variables.items()})
        if truth is not None and (restated := self._restate(truth.as_proxy().node)) is not None:
            call(self.tx, torch._check, restated)

    def _restate(self, node: torch.fx.Node) -> Any:
        if not isinstance(fake(node), torch.Tensor) and expression(fake(node)) in self.sizes:
            return self.sizes[expression(fake(node))]
        if not is_unbacked(fake(node)):
            return evaluate(self.tx, expression(fake(node))) if isinstance(fake(node), torch.SymInt) else None
        if node.op != "call_function" or isinstance(fake(node), torch.Tensor):
            return None
        env = {arg: self._restate(arg) for arg in node.all_input_nodes}
        if any(value is None for value in env.values()):
            return None
        return call(self.tx, node.target, *torch.fx.node.map_arg(node.args, env.__getitem__))

    def restore(self, value: Any) -> Any:
        found = _structure.leaves(self.tx, value).items()
        back = {path: self.originals[id(leaf)][1] for path, leaf in found if id(leaf) in self.originals}
        return _structure.rebuild(self.tx, value, back)

    def outer(self, size: Any) -> Any:
        """A size in terms of the original symbols."""
        swaps = {expression(fake(copy)): original for original, copy in self.sizes.items()}
        return expression(size).xreplace(swaps) if isinstance(size, torch.SymInt) else size

    def _copy(self, leaf: Variable) -> Variable:
        if id(leaf) not in self._copies:
            copy = self._tensor(leaf) if is_tensor(leaf) else self._number(leaf)
            self._copies[id(leaf)], self.originals[id(copy)] = copy, (copy, leaf)
        return self._copies[id(leaf)]

    def _number(self, number: Variable) -> Variable:
        key = expression(fake(number))
        if key not in self.sizes:
            tensor = call(self.tx, "clone", to_tensor(self.tx, number, CPU))
            if self.after is not None:
                tensor = call(self.tx, torch.where, call(self.tx, "cpu", self.after), tensor, tensor)
            self.sizes[key] = to_number(self.tx, tensor)
            if number_type(number) is int:
                assume_within(self.tx, self.sizes[key], *bounds(fake(number)))
        return self.sizes[key]

    def _tensor(self, tensor: Variable) -> Variable:
        copy = tensor
        for dim in range(fake(tensor).dim()):
            if is_unbacked(fake(tensor).shape[dim]):
                length = self._number(size(self.tx, tensor, dim))
                rows = call(self.tx, torch.arange, length, device=fake(tensor).device)
                copy = call(self.tx, "index_select", copy, dim, rows)
        if copy is not tensor:
            note_copy(self.tx, copy, [fake(tensor)])
        return copy
