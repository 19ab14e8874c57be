"""Follows the state of each generator through a trace. Imported at first use.

A state enters the graph as a tensor, passes through every draw, and is written back after the graph.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from dynamo_polyfills.hooks import boundary, calls, carried, fixes, guards, nodes, tensors, tracing, variables
from dynamo_polyfills.hooks.attributes import put, shared, wrap
from dynamo_polyfills.hooks.stand_ins import StandIn
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Undo

from . import _draws, seeding

_WHAT = "a change to a random generator"


class Stream:
    """One generator's state. `read` makes the first one, and `store` says how the last is written back."""

    def __init__(
        self,
        device: torch.device,
        read: Callable[[Tracer], Variable],
        store: Callable[[Tracer], tuple[Any, ...]] | None = None,
    ) -> None:
        self.device, state = str(device), carried.Carried(_WHAT, read, store)
        self.state, self.advance = state.read, state.write
        self.seed: Variable | None = None

    def get_state(self, tx: Tracer) -> Variable:
        return variables.emit(tx, torch.clone, [self.state(tx)])

    def set_state(self, tx: Tracer, state: Variable) -> None:
        boundary.require_top_level(tx, _WHAT)
        self.advance(tx, variables.emit(tx, torch.clone, [state]))
        self.seed = variables.constant(None)

    def manual_seed(self, tx: Tracer, seed: Variable) -> None:
        boundary.require_top_level(tx, _WHAT)
        if seed.python_type() is not int:
            variables.decline("a seed must be an int here. Convert it with int()")
        signed = seed
        if seed.is_python_constant():
            number = seed.as_python_constant()
            if not -(2**63) <= number < 2**64:
                variables.decline(f"the seed {number} does not fit in 64 bits")
            seed = variables.constant(number % 2**64)
            signed = variables.constant((number + 2**63) % 2**64 - 2**63)
        size = len(torch.Generator(self.device).get_state())
        operands = [variables.constant(self.device), signed, variables.constant(size)]
        self.advance(tx, variables.emit(tx, _draws.seeded, operands))
        self.seed = seed if seed.is_python_constant() else variables.inline(tx, _unsigned, [seed])


def _unsigned(seed: int) -> int:
    return seed if seed >= 0 else seed + 2**64


class Streams:
    """All the generators of one graph."""

    def __init__(self) -> None:
        self.defaults: dict[torch.device, Stream] = {}
        self.given: dict[int, Stream] = {}
        self.sources: list[Any] = []
        self.seeds: dict[str | None, Variable] = {}
        """The last seed for all devices of a type, and under None for all devices."""


def default(tx: Tracer, device: Any) -> Stream:
    """The stream of a device's default generator."""
    if not fixes.active(seeding.changes):
        variables.decline(f"{seeding.DEFAULT_GENERATOR}, which needs the patch torch_api.seeding")
    streams, device = tracing.notes(tx, Streams), _draws.indexed(device)
    if device not in streams.defaults:
        name = variables.constant(str(device))
        stream = streams.defaults[device] = Stream(
            device,
            lambda tx: boundary.before(
                tx, _draws.default_state, name, example=_draws.default_state(str(device))
            ),
            lambda tx: (_draws.set_default_state, name),
        )
        if (seed := streams.seeds.get(device.type, streams.seeds.get(None))) is not None:
            stream.manual_seed(tx, seed)
    return streams.defaults[device]


def seed_all(tx: Tracer, function: Callable[[int], Any], device_type: str | None, seed: Variable) -> None:
    """`function` seeds all devices of a type, or of any type. It runs too, for those the graph skips."""
    boundary.require_top_level(tx, _WHAT)
    streams = tracing.notes(tx, Streams)
    boundary.after(tx, function, seed)
    if device_type is None:
        streams.seeds.clear()
    streams.seeds[device_type] = seed
    for device, stream in streams.defaults.items():
        if device_type in (None, device.type):
            stream.manual_seed(tx, seed)


def _is_default(generator: torch.Generator) -> bool:
    if generator.device.type == "cpu":
        return generator is torch.default_generator
    module = torch.get_device_module(generator.device.type)
    return any(generator is other for other in getattr(module, "default_generators", ()))


def _roles(*generators: torch.Generator) -> list[tuple[str, bool, int]]:
    """All that a graph assumes about its generators. Another object in the same role needs no recompile."""
    return [(str(g.device), _is_default(g), [id(h) for h in generators].index(id(g))) for g in generators]


def _generator() -> NoReturn:
    raise AssertionError("this node only marks an argument while tracing")


def _drop_marker(marker: torch.fx.Node) -> None:
    if marker.users:
        variables.decline("a generator is passed to something that is not traced as a random operator")
    if not marker._erased:
        marker.graph.erase_node(marker)


class Generator(StandIn):
    kind = torch.Generator

    def __init__(self, tx: Tracer, stream: Stream, device: torch.device, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.tx, self.stream, self.device = tx, stream, device

    def as_proxy(self) -> torch.fx.Proxy:
        proxy = self.tx.output.create_proxy("call_function", _generator, (), {})
        proxy.node.meta["stream"] = self.stream
        boundary.check(self.tx, lambda outputs: _drop_marker(proxy.node))
        return proxy

    def recipe(self) -> tuple[Callable[..., Any], list[Variable]]:
        return _draws.revive, [variables.constant(str(self.device)), self.stream.state(self.tx)]

    def get_device(self, tx: Tracer) -> Variable:
        return variables.constant(self.device)

    def do_manual_seed(self, tx: Tracer, seed: Variable) -> Variable:
        self.stream.manual_seed(tx, seed)
        return self

    def do_get_state(self, tx: Tracer) -> Variable:
        return self.stream.get_state(tx)

    def do_set_state(self, tx: Tracer, new_state: Variable) -> Variable:
        self.stream.set_state(tx, new_state)
        return self

    def do_initial_seed(self, tx: Tracer) -> Variable:
        if self.stream.seed is None:
            return variables.constant(guards.answer(tx, torch.Generator.initial_seed, self.source))
        if self.stream.seed.python_type() is not int:
            variables.decline("the seed is not known after set_state. Read it outside the compiled region")
        return self.stream.seed


def existing(tx: Tracer, real: torch.Generator, source: Any) -> Generator:
    streams = tracing.notes(tx, Streams)
    guards.install(source, "TYPE_MATCH")
    streams.sources.append(source)
    guards.answer(tx, _roles, *reversed(streams.sources))
    if id(real) not in streams.given:
        own = torch._dynamo.variables.UserDefinedObjectVariable(real, source=source)
        streams.given[id(real)] = (
            default(tx, real.device)
            if _is_default(real)
            else Stream(
                _draws.indexed(real.device),
                lambda tx: boundary.before(tx, _get_state, own, example=real.get_state()),
                lambda tx: (_set_state, own),
            )
        )
    return Generator(tx, streams.given[id(real)], real.device, source=source)


def _get_state(generator: torch.Generator) -> torch.Tensor:
    return generator.get_state()


def _set_state(generator: torch.Generator, state: torch.Tensor) -> None:
    generator.set_state(state)


def _construct(call: calls.Call) -> Variable | None:
    if (known := call.constants()) is None:
        return None
    real = torch.Generator(*known[0], **known[1])
    stream = Stream(_draws.indexed(real.device), lambda tx: None)
    stream.manual_seed(call.tx, variables.constant(real.initial_seed()))
    return Generator(call.tx, stream, real.device)


def _thread(tx: Tracer, node: torch.fx.Node, stock: Callable[[], Variable]) -> Variable:
    """Make a node that draws random numbers take its generator's state and return the next one."""
    markers = [other for other in node.all_input_nodes if other.target is _generator]
    if not markers and (not fixes.active(seeding.changes) or _is_ours(node)):
        return stock()
    # `generator=None` would pick an overload that takes no symbolic sizes.
    node.kwargs = {key: value for key, value in node.kwargs.items() if not any(value is m for m in markers)}
    node.args = torch.fx.map_arg(node.args, lambda other: None if other in markers else other)
    for marker in node.graph.find_nodes(op="call_function", target=_generator) if markers else ():
        _drop_marker(marker)  # A branch's graph is complete long before the whole one.
    result = stock()
    random = [operation for operation in nodes.operations(tx, node) if _draws.may_draw(*operation)]
    devices = {_draws.device_of(*each) if _draws.returns_tensors(each.operator) else None for each in random}
    devices.discard(torch.device("meta"))
    if None in devices or len(devices) > 1 or len(markers) > 1 or (markers and not devices):
        variables.decline(f"the random numbers of {node.target} cannot be tied to one generator's state")
    if not devices:
        return result
    stream = markers[0].meta["stream"] if markers else default(tx, *devices)
    if {stream.device} != set(map(str, devices)):
        variables.decline(f"a generator on {stream.device} cannot draw on {devices.pop()}")

    # The node moves behind what has just been added to make the state, and its first users move with it.
    state = stream.state(tx)
    pair = tensors.append(
        tx, _draws.threaded(node.target, stream.device), tensors.here(tx, state).node, *node.args
    )
    pair.kwargs = node.kwargs
    for moved in _with_users(node):
        tensors.last_node(node.graph).append(moved)
    node.meta[carried.DRAWN_BY] = node.target
    nodes.declare(tx, pair, dataclasses.replace(nodes.behaviour(tx, node), draws=""))
    nodes.declare(tx, node, nodes.Behaviour())
    node.op, node.target, node.args, node.kwargs = "call_function", operator.getitem, (pair, 0), {}
    with tx.fake_mode:
        pair.meta["example_value"] = (node.meta.get("example_value"), variables.example(state).clone())
    stream.advance(tx, tensors.variable(tx, tensors.append(tx, operator.getitem, pair, 1)))
    return result


def _is_ours(node: torch.fx.Node) -> bool:
    """The draws in the subgraphs of a higher-order operator were met when those were traced."""
    is_higher_order = isinstance(node.target, torch._ops.HigherOrderOperator)
    return is_higher_order or node.target in (operator.getitem, _draws.seeded)


def _with_users(node: torch.fx.Node) -> list[torch.fx.Node]:
    return [node, *(other for user in node.users for other in _with_users(user))]


@shared
def install() -> Iterator[Undo]:
    def build(stock: Any, builder: Any, args: Any, kwargs: Any) -> Variable:
        if type(args[0]) is torch.Generator:
            return existing(builder.tx, args[0], builder.source)
        return stock(*args, **kwargs)

    yield boundary.install()
    yield nodes.install()
    # Older releases reach `torch.default_generator` without a source.
    sourceless = torch._dynamo.variables.builder.SourcelessBuilder._type_handlers
    yield put(sourceless, torch.Generator, lambda tx, real: existing(tx, real, variables.pin(tx, real)))
    yield wrap("torch._dynamo.variables.builder", "VariableBuilder._wrap", build)
    yield calls.intercept(torch.Generator, _construct)
    yield tensors.intercept_nodes(_thread)
