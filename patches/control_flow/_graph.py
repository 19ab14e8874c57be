"""The graph under construction: emitting nodes, reading their fake values, and what is noted about them."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple, NoReturn

import torch
from torch._dynamo.variables import SymNodeVariable, TensorVariable, VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch.fx import Node, Proxy
from torch.utils import _pytree as pytree

from dynamo_polyfills.hooks import fixes, nodes, retry, tracing, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from ._logic import Condition, Logic

Relation = list[tuple[Proxy, Condition]]
"""The tensors that a result stems from, each with the condition under which it does."""

DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


@dataclasses.dataclass
class Ledger:
    """What the joins in one graph or subgraph leave to be done when it is complete."""

    tokens: list[Variable] = dataclasses.field(default_factory=list)
    """False scalars that stand for checks and effects. They must reach an output, or those are dropped."""
    links: dict[Node, Relation] = dataclasses.field(default_factory=dict)
    """Where the gradient of a join's result goes."""
    entries: dict[Node, list[Node]] = dataclasses.field(default_factory=dict)
    """The nodes through which gradients return from a join's arms, each with the results of that join."""
    saved: list[Node] = dataclasses.field(default_factory=list)
    """The copies of operands that are kept for the backward pass."""
    predicates: list[Node] = dataclasses.field(default_factory=list)
    guards: list[tuple[Variable, Variable]] = dataclasses.field(default_factory=list)
    """The token of each check that may raise, and its predicate."""
    origins: dict[int, Relation] = dataclasses.field(default_factory=dict)
    """Which tensor a join's result is in eager mode, by the id of its fake. Oldest first."""
    copies: list[tuple[Node, dict[int, tuple[torch.Tensor, int]], str]] = dataclasses.field(
        default_factory=list
    )
    """Each result that is a copy where eager has an alias: the tensors, their versions, the line."""
    write_backs: dict[Node, Condition] = dataclasses.field(default_factory=dict)
    """The copies that stand for an arm's writes, each with the condition under which eager writes."""
    signals: dict[Node, Node] = dataclasses.field(default_factory=dict)
    """The calls of `_gates.signal`, each with the tensor whose use it reports."""
    flags: dict[Any, Variable] = dataclasses.field(default_factory=dict)
    """The conditions that the graph computes so far."""


class Arrival(NamedTuple):
    """An input as it was when it entered its graph."""

    version: int
    layout: Any
    requires_grad: bool
    edge: Any
    """Its place in the autograd graph."""


class Option(NamedTuple):
    """A fake with one layout, and when a tensor has that. In a loop, this may not be known."""

    like: torch.Tensor
    when: Condition | None


class Layouts(NamedTuple):
    """The layouts that a tensor may have in eager mode, and the line of the branch."""

    tensor: torch.Tensor
    options: list[Option]
    where: str


class Candidates(NamedTuple):
    """The tensors that a joined one may be in eager mode, and the line of the branch."""

    tensor: torch.Tensor
    older: list[Variable]
    may_be_new: bool
    where: str


class Notes:
    """All that is noted during one trace."""

    def __init__(self) -> None:
        self.ledgers: dict[Any, Ledger] = collections.defaultdict(Ledger)
        self.logic = Logic()
        self.regions: list[Any] = []
        self.spans: list[Any] = []
        self.held: dict[Hashable, Variable] = {}
        self.backing: dict[Node, Variable] = {}
        """The tensor that each of our `.item()` calls reads."""
        self.certain: set[Node | None] = set()
        """The conditions that we check only so that torch knows them."""
        self.arrivals: dict[Node, Arrival] = {}
        self.undone_writes: collections.Counter[int] = collections.Counter()
        self.aliases: dict[int, dict[int, torch.Tensor]] = {}
        """For the storage of a copy, the storages that it may be in eager mode."""
        self.tracked: dict[int, torch.Tensor] = {}
        """The copies that have their origins on record, by storage."""
        self.candidates: dict[int, Candidates] = {}
        """By the id of the fake, as are the next two."""
        self.layouts: dict[int, Layouts] = {}
        self.cut_off: dict[int, tuple[torch.Tensor, str]] = {}
        """Tensors that were joined under `no_grad`, and that on some path are one which requires grad."""
        self.verdicts: dict[Any, bool] = {}
        """For the autograd edge of a joined tensor: whether it requires grad on every path."""
        self.sources: dict[Node, dict[int, set[Node]]] = {}
        """For the storage of each of a node's results, the arguments that get its gradient, if known."""
        self.unversioned: set[int] = set()
        """The storages whose `.data` has been taken."""
        self.kept_for_backward: set[int] = set()
        self.written_by_loops: set[int] = set()
        """What the loops being traced write to. An earlier turn may have done so."""
        self.lowered: set[Node] = set()
        """The nodes that stand for no call of the user's."""
        self.frozen: dict[int, tuple[Variable, str]] = {}
        """Containers that stand for one of two, and so must not change."""
        self.chosen: set[int] = set()
        """Those of them that on some path are one which the caller holds."""
        self.unbound: dict[Hashable, str] = {}
        """Why a variable has no value after a join."""
        self.raises: list[Any] = []
        self.trusted: list[tuple[Hashable, dict[Any, Any]]] = []
        """For each check on data-dependent numbers, what was known of them then."""
        self.outside_writes = 0
        self.early_draws: tuple[int, str] | None = None
        """How many draws were due before the graph at the first check, and the line of that."""
        self.has_conditions = False
        """Whether a branch has tested data-dependent numbers, which tells its arms something about them."""
        self.epilogue: Any = None


def notes(owner: Any) -> Notes:
    return tracing.notes(owner, Notes)


def ledger(tx: Tracer) -> Ledger:
    return notes(tx).ledgers[tx.output.current_tracer]


class Replan(torch._dynamo.exc.Unsupported):
    """Asks for another attempt, in which `planned(key)` holds."""

    def __init__(self, key: Hashable, summary: str) -> None:
        super().__init__(f"dynamo-polyfills needs another attempt after {summary}")
        self.fix = retry.Fix(key, summary)

    @classmethod
    def switching_on(cls, setting: str) -> Replan:
        replan = cls(setting, f"turning on {setting}")
        replan.fix = fixes.switch_on(setting)
        return replan


ALIGN_GRADIENTS = "align gradients"
"""The plan for gradients that share memory or differ in strides, which `cond`'s backward pass rejects."""


def planned(key: Hashable) -> bool:
    return any(fix.key == key for fix in retry.in_force())


def decline(reason: str) -> NoReturn:
    variables.decline(reason)


def line(tx: Tracer) -> str:
    return f"{tx.f_code.co_filename}:{tx.lineno}"


def proxy(value: Any) -> Any:
    return value.as_proxy() if isinstance(value, VariableTracker) else value


def fake(value: Any) -> Any:
    """The fake tensor or symbolic number behind a variable, proxy or node. A constant stands for itself."""
    value = proxy(value)
    node = value.node if isinstance(value, Proxy) else value
    return node.meta.get("example_value") if isinstance(node, Node) else value


def call(tx: Tracer, target: Any, *args: Any, **kwargs: Any) -> Variable:
    """Add a call to the current graph. A string names a method. It takes variables, proxies and constants."""
    kind = "call_method" if isinstance(target, str) else "call_function"
    args, kwargs = torch.fx.node.map_aggregate((args, kwargs), proxy)
    made = tx.output.create_proxy(kind, target, tuple(args), dict(kwargs))
    notes(tx).lowered.add(made.node)
    return wrap_fx_proxy(tx, made)


def tensors(value: Any) -> list[torch.Tensor]:
    """The fake tensors in the value of a node, which may be a tuple."""
    return [leaf for leaf in pytree.tree_leaves(fake(value)) if isinstance(leaf, torch.Tensor)]


def storage(tensor: torch.Tensor) -> int:
    is_plain = type(tensor) is torch._subclasses.FakeTensor and torch._C._has_storage(tensor)
    return tensor.untyped_storage()._cdata if is_plain else min(nodes.storages(tensor), default=id(tensor))


def version(tx: Tracer, tensor: torch.Tensor) -> int:
    """Counts the writes on the path being traced. All arms write to the same fake."""
    return nodes.writes(tx, tensor) - notes(tx).undone_writes[storage(tensor)]


def is_tensor(value: Variable) -> bool:
    return isinstance(value, TensorVariable)


def number_type(value: Variable) -> type | None:
    """`bool`, `int` or `float`, if the variable is one, known or not."""
    if isinstance(value, SymNodeVariable):
        return {torch.SymBool: bool, torch.SymInt: int, torch.SymFloat: float}.get(type(value.sym_num))
    if isinstance(value, torch._dynamo.variables.ConstantVariable) and type(value.value) in DTYPES:
        return type(value.value)
    return None


def to_tensor(tx: Tracer, number: Variable, device: torch.device) -> Variable:
    """Numbers cross the operators as scalar tensors, which is all that every release and backend accepts."""
    if isinstance(number, SymNodeVariable) and (backing := notes(tx).backing.get(number.as_proxy().node)):
        return backing if fake(backing).device == device else call(tx, "to", backing, device)
    kind = number_type(number)
    assert kind is not None
    return call(tx, torch.scalar_tensor, number, dtype=DTYPES[kind], device=device)


def to_number(tx: Tracer, tensor: Variable) -> Variable:
    """`tensor` must be one that nothing writes to."""
    number = call(tx, "item", tensor) if getattr(fake(tensor), "constant", None) is None else None
    if number is None:
        return variables.constant(fake(tensor).item())
    notes(tx).backing[number.as_proxy().node] = tensor
    return number


def copy_of(node: Node) -> Node:
    copy = node.graph.call_method("clone", (node,))
    copy.meta["example_value"] = fake(node)
    return copy


def read_afresh(tx: Tracer, graph: torch.fx.Graph, read_before: Collection[Node] = ()) -> None:
    """Take each data-dependent number from a tensor that none was taken from yet, if need be a copy.

    A fake tensor remembers its first symbol. When a backend traces the graph again, a later read would
    get that one, and Inductor would find no operator that defines the other.
    """
    seen = set(read_before)
    for node in [node for node in graph.nodes if node.meta.get("unbacked_bindings")]:
        # Only a source that the reader leaves alone can be swapped for a copy.
        touched = nodes.behaviour(tx, node).writes | nodes.storages(node)
        for source in node.all_input_nodes:
            if isinstance(fake(source), torch.Tensor) and storage(fake(source)) not in touched:
                if source in seen:
                    with graph.inserting_before(node):
                        node.replace_input_with(source, copy_of(source))
                seen.add(source)


def drop_unread_numbers(tx: Tracer, graph: torch.fx.Graph, keep: Collection[Node] = ()) -> None:
    """Each `.item()` waits for the device, and most flags are only ever used through their tensors."""
    backing = notes(tx).backing
    for node in reversed(graph.nodes):
        if node in backing and not node.users and node not in keep:
            graph.erase_node(node)
