"""The values that one trace has taken as they are now, and the guard that they still are."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from dynamo_polyfills.hooks import claims, guards, retry, tracing, variables
from dynamo_polyfills.hooks.variables import Tracer

from . import _slices, _variants
from ._check import Check, Reading, expect
from ._slices import Impure, Slice

SETTINGS = "settings"
"""The key of the fix under which every `is_setting` is taken as it is."""
COUNTS = "a buffer that gives a size is written to."
_FEW = 64


class Site(NamedTuple):
    file: str
    line: int
    helper: str
    """The function of ours that the line has led to, whose reads are not those of the line itself."""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Unknowable(Exception):
    """The cause of a decline, by which the remedy knows that asking again will not help."""


def site(tx: Tracer) -> Site:
    is_ours = tx.f_globals.get("__name__", "").startswith(_slices.PATCHES)
    return Site(*tracing.user_line(tx), tx.f_code.co_name if is_ours else "")


@dataclass
class Knowledge:
    reads: list[tuple[Node, Node, Reading, Any]] = field(default_factory=list)
    """The last node that each read needs, the node that was read, how, and the answer."""
    nodes: set[Node] = field(default_factory=set)
    """All that the reads need."""
    settled: set[Node] = field(default_factory=set)
    """Small integer inputs that a read has depended on. Other reads of them are unlikely to add variants."""
    origins: dict[str, tuple[Site, Node]] = field(default_factory=dict)
    """Where each data-dependent symbol was made, oldest first."""
    formats: list[Site] = field(default_factory=list)
    """Where a number that is not known was put into text."""
    places: dict[Site, None] = field(default_factory=dict)


def is_asked(tx: Tracer) -> bool:
    """Whether an earlier attempt has failed for want of a value at this line."""
    return any(fix.key == site(tx) for fix in retry.in_force())


def is_shallow(tx: Tracer, node: Node) -> bool:
    """Whether it comes from small integer inputs alone."""
    try:
        roots = _slices.roots(_slices.needed(tx.output, [node]))
    except Impure:
        return False
    return all(_is_small_integer(tensor) for root in roots for tensor in _slices.fakes(root))


def read(tx: Tracer, node: Node, reading: Reading, insist: bool = True) -> tuple[Any] | None:
    """The guarded answer, or None if this value is to stay unknown."""
    output, known = tx.output, tracing.notes(tx, Knowledge)
    asked = is_asked(tx)
    try:
        if output.current_tracer.parent is not None:
            raise Impure("it is read inside a branch, loop, checkpoint or other subgraph")
        nodes = _slices.needed(output, [node])
        roots = _slices.roots(nodes)
        if not asked and not all(root in known.settled or _is_bet_on(tx, root) for root in roots):
            return None
        piece = Slice.of(output, nodes)
        try:
            answer = reading(piece.now(node))
        except Impure:
            raise
        except Exception as error:
            raise Impure(f"computing it raised {type(error).__name__}: {error}") from error
    except Impure as reason:
        if not (asked and insist):
            return None
        try:
            raise Unknowable from reason
        except Unknowable:
            variables.decline(f"the value at {site(tx)} is not known ahead of the graph, because {reason}.")
    tests_numbers = not _slices.fakes(node) and _may_bet()  # Such a test is seldom the last one.
    if asked and (reading is not bool or tests_numbers):
        known.settled |= {root for root in roots if all(map(_is_small_integer, _slices.fakes(root)))}
    if asked:
        known.places[site(tx)] = None
    known.nodes.update(nodes)
    known.reads.append((nodes[-1], node, reading, answer))
    return (answer,)


def is_setting(tx: Tracer, node: Node) -> bool:
    """Whether it is an integer that a module keeps as a tensor, such as a stride."""
    tensor = _slices.fakes(node)[0]
    if tensor.dim() or tensor.is_floating_point():
        return False
    sources = [tracked.source for tracked in tx.output.tracked_fakes if tracked.fake is tensor]
    return any("NNModule" in type(step).__name__ for source in sources for step in guards.path_of(source))


def _may_bet() -> bool:
    """Taking more values than it must speeds a trace up. Recompiles suggest that they do vary."""
    return tracing.earlier_compiles() < 2


def _is_bet_on(tx: Tracer, root: Node) -> bool:
    return _may_bet() and any(fix.key == SETTINGS for fix in retry.in_force()) and is_setting(tx, root)


def _is_small_integer(tensor: torch.Tensor) -> bool:
    count = tensor.numel()
    count = count if isinstance(count, int) else count.node.hint
    return not tensor.is_floating_point() and count is not None and count <= _FEW


def install_guard(tx: Tracer) -> None:
    """Call once, when the trace has ended and before Dynamo removes the nodes that only we have read."""
    output, known = tx.output, tracing.notes(tx, Knowledge)
    if not known.reads:
        return
    if any(
        _is_bet_on(tx, root) and _slices.is_written(output, root) for root in _slices.roots(list(known.nodes))
    ):
        variables.decline(COUNTS)
    checks: list[tuple[Reading, str]] = []
    due = collections.defaultdict(list)
    for last, node, reading, answer in known.reads:
        due[last].append((node, reading, answer))
    copies: dict[Node, Node] = {}
    tests: list[Node] = []

    def after(node: Node, copy: Node) -> None:
        copies[node] = copy
        for source, reading, answer in due[node]:
            tests.append(copy.graph.call_function(expect, (None, len(checks), copies[source])))
            checks.append((reading, repr(answer)))

    piece = Slice.of(output, [node for node in output.graph.nodes if node in known.nodes], after)
    piece.graph.output(None)
    with piece.graph.inserting_before(next(node for node in piece.graph.nodes if node.op != "placeholder")):
        readings = piece.graph.placeholder("readings")
    for test in tests:
        test.update_arg(0, readings)
    code, wrapped = piece.graph.python_code("self"), [given.pass_arg_as_tensor for given in piece.inputs]
    attributes = piece.holder if piece.graph.find_nodes(op="get_attr") else None
    holds = Check(code.src, code.globals, attributes, checks, wrapped)

    sources, places = [given.source for given in piece.inputs], [str(place) for place in known.places]
    text = f"the tensor values read at {', '.join(places)} are unchanged"

    def VALUES_MATCH(builder: Any, _: Any) -> None:
        guards.add_last_check(builder, holds, list(map(guards.name_of, sources)), text)

    variables.keep_in_process(tx)
    guard = guards.custom(variables.module_source(tx, __name__), VALUES_MATCH)
    claims.insist(tx, guard, holds, sources, text, ", ".join(places))
    _variants.note(output.root_tx.f_code, places)
