"""`random.shuffle`, `sample` and the draws of a `Random` object repeat the outcome that was traced.

Every draw is made on the real generator, in order and before the graph. Numbers are inputs of the graph, as
Dynamo's own four functions are, and a draw among tensors selects in the graph.
"""

from __future__ import annotations

import collections
import functools
import math
import operator
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, effects, methods, nodes, objects, recipes, tracing, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario

from ._draws import Draw, Generator, compute

_NUMBERS = {"random", "uniform", "triangular", "gauss", "randint", "randrange", "getrandbits"}
_NUMBERS |= {name for name in dir(random.Random) if name.endswith("variate")}
_STOCK = ("random", "uniform", "randint", "randrange")
_OPERATORS = [
    getattr(operator, prefix + name)
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod")
    for prefix in ("", "i")
]
_POPULATION = {"choice": "seq", "choices": "population", "sample": "population", "shuffle": "x"}
_SEQUENCES = (list, tuple, range, str, bytes, collections.deque, collections.UserList, torch.Size)
_INDEXED = (torch.Tensor, torch.nn.ModuleList, torch.nn.ParameterList, torch.nn.Sequential)
"""`choice` and `choices` take these and NumPy arrays too, but `sample` raises."""


def _is_sequence(kind: type, name: str) -> bool:
    """Whether `population[i]` is known to be the i-th member that a loop gives, which in a dict it is not."""
    reads = ("__getitem__", "__iter__", "__len__")
    indexed = (*_INDEXED, getattr(sys.modules.get("numpy"), "ndarray", list))
    return any(
        issubclass(kind, base) and all(getattr(kind, read) is getattr(base, read) for read in reads)
        for base in (*_SEQUENCES, *(indexed if name.startswith("choice") else ()))
    )


def _number(generator: Generator, call: calls.Call) -> Variable:
    draw = generator.draw(call.function.__name__, call.args[1:], call.kwargs)
    if generator.is_seeded:
        return variables.constant(draw.example)
    if call.function.__name__ == "getrandbits" and draw.args[0] > 63:
        return effects.later(call.tx, draw.effect.result(), int)
    return draw.as_input(lambda number: number)


def _select(generator: Generator, call: calls.Call) -> Variable:
    """Drawing positions takes the same numbers from the generator as drawing the members would."""
    tx, name, kwargs = call.tx, call.function.__name__, dict(call.kwargs)
    population, *rest = call.args[1:] or [kwargs.pop(_POPULATION[name])]
    kind = recipes.kind_of(population)
    if name == "shuffle" and kind is not list:
        variables.decline("only a list is shuffled in a trace. For a tensor, use torch.randperm.")
    if not _is_sequence(kind, name):
        variables.decline(f"random.{name} is not traced on a {kind.__name__}. Pass a list of its members.")
    if kind is range:
        members = range(
            *(
                variables.known(variables.attribute(tx, population, part))
                for part in ("start", "stop", "step")
            )
        )
    else:
        members = variables.inline(tx, _members, [population]).items
    draw = generator.draw(name, rest, kwargs, size=len(members))
    picked = _picked(generator, draw, members)
    result = variables.inline(tx, _members, [torch._dynamo.variables.TupleVariable(picked)])
    if name == "shuffle":
        variables.inline(tx, _refill, [population, result])
    return picked[0] if name == "choice" else variables.constant(None) if name == "shuffle" else result


def _members(population: Any) -> list[Any]:
    return [member for member in population]  # noqa: C416 (some releases cannot unpack a `ParameterList`)


def _refill(population: list[Any], members: list[Any]) -> None:
    population.clear()
    population.extend(members)


def _picked(generator: Generator, draw: Draw, members: Any) -> list[Variable]:
    tx, places = generator.tx, range(len(draw.example))
    values = members if isinstance(members, range) else _numbers(members)
    if not generator.is_seeded and len(members) > 1:
        if values is not None:
            return [draw.as_input(functools.partial(_value_at, values, place)) for place in places]
        if _are_alike(members):
            stacked = variables.emit(tx, torch.stack, [torch._dynamo.variables.TupleVariable(members)])
            picked = [
                variables.inline(tx, _row, [stacked, draw.as_input(operator.itemgetter(place))])
                for place in places
            ]
            _forbid_updates(generator, [*members, *picked])
            return picked
        count = len(members)
        generator.foresee(
            draw, math.perm(count, len(places)) if draw.name != "choices" else count ** len(places)
        )
    return [
        variables.constant(members[at]) if isinstance(members, range) else members[at] for at in draw.example
    ]


def _value_at(values: Any, place: int, drawn: list[int]) -> Any:
    return values[drawn[place]]


def _numbers(members: list[Variable]) -> list[Any] | None:
    if {recipes.kind_of(member) for member in members} not in ({int}, {float}):
        return None
    if any(isinstance(member, torch._dynamo.variables.TensorVariable) for member in members):
        return None
    return [variables.known(member) for member in members]


def _are_alike(members: list[Variable]) -> bool:
    if not all(type(member.realize()) is torch._dynamo.variables.TensorVariable for member in members):
        return False
    examples = map(variables.example, members)
    return len({(str(each.shape), each.dtype, each.device, each.requires_grad) for each in examples}) == 1


def _row(stacked: torch.Tensor, index: Any) -> torch.Tensor:
    return stacked.index_select(0, torch.as_tensor(index).to(stacked.device).reshape(1)).squeeze(0)


def _forbid_updates(generator: Generator, tensors: list[Variable]) -> None:
    tx = generator.tx
    before = [(example, nodes.writes(tx, example)) for example in map(variables.example, tensors)]

    def check() -> None:
        if any(nodes.writes(tx, example) != count for example, count in before):
            variables.decline(
                "a tensor drawn at random is a copy, and one of the two is updated in place. Clone it."
            )

    effects.ledger(tx).checks.append(check)


def _method(call: calls.Call) -> Variable | None:
    real, name = objects.tracked(call.tx, call.args[0]), call.function.__name__
    if variables.is_export(call.tx) or type(real) not in (random.Random, random.SystemRandom):
        return None
    generator = Generator.of(call.tx, call.args[0], real)
    is_draw = name in _NUMBERS or name in _POPULATION
    if is_draw and name not in _STOCK and not (generator.is_seeded or tracing.forbids_breaks(call.tx)):
        # Dynamo fails on some uses of a drawn number where it should break the graph.
        variables.decline(f"random.{name} runs outside the graph unless fullgraph=True is given.")
    if name in _NUMBERS:
        return _number(generator, call)
    if name in _POPULATION:
        return _select(generator, call)
    return generator.manage(name, call.args[1:], call.kwargs)


def _as_index(tx: Tracer, index: Variable) -> Variable:
    """Drawn numbers are tensors in the graph, and a list of tensors would index several dimensions."""
    kinds = torch._dynamo.variables

    def is_drawn(part: Variable) -> bool:
        items = part.items if type(part) is kinds.ListVariable else ()
        return bool(items) and all(type(item) is kinds.UnspecializedPythonVariable for item in items)

    parts = index.items if type(index) is kinds.TupleVariable else [index]
    if not any(map(is_drawn, parts)):
        return index
    return kinds.TupleVariable([variables.emit(tx, torch.stack, [p]) if is_drawn(p) else p for p in parts])


def _get_items(call: calls.Call) -> Variable | None:
    if not call.tx.output.random_calls or recipes.kind_of(call.args[0]) not in (
        torch.Tensor,
        torch.nn.Parameter,
    ):
        return None
    if (index := _as_index(call.tx, call.args[1])) is call.args[1]:
        return None
    return variables.build(call.tx, call.function).call_function(call.tx, [call.args[0], index], {})


def _set_items(stock: Any, _: Any, args: Any, kwargs: Any) -> Variable:
    *tracer, index, value = args  # Later releases pass the tracer.
    tx = tracing.current()
    return stock(*tracer, _as_index(tx, index), value, **kwargs)


def _construct(stock: Any, _: Any, args: Any, kwargs: Any) -> Variable:
    seeds = [*args[1], *args[2].values()]
    if not variables.is_export(args[0]) and all(recipes.kind_of(seed) is type(None) for seed in seeds):
        variables.decline(
            "a Random without a seed would be seeded once, while tracing. Make it before the call."
        )
    return stock(*args, **kwargs)


def apply() -> Iterator[Undo]:
    yield effects.install()
    yield methods.intercept(random.Random, {*_NUMBERS, *_POPULATION, "seed", "getstate", "setstate"}, _method)
    for function in (
        *_OPERATORS,
        operator.lt,
        operator.le,
        operator.gt,
        operator.ge,
        int,
        float,
        round,
        abs,
        min,
        max,
    ):
        yield calls.intercept(function, compute, lazy=True)
    yield calls.intercept(operator.getitem, _get_items, lazy=True)
    yield wrap(torch._dynamo.variables.TensorVariable, "method___setitem__", _set_items)
    yield wrap(torch._dynamo.variables.misc.RandomClassVariable, "call_function", _construct)


def probe() -> None:
    def scenario(wrap: Any) -> Any:
        source = random.Random(0)
        step = wrap(lambda x: x[source.sample([0, 1, 2, 3], 2)])
        return [step(torch.arange(4)) for _ in range(3)]

    assert_scenario(scenario)


PATCH = Patch(
    id="effects.random",
    summary="Draw from the random module and from Random objects on every call",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
    mends="compiled",
)
