"""Ordered effects: Python calls that happen on every run of the compiled code, on the values of their moment.

No effect is a node of the graph, so none splits a CUDA graph or changes a cache key. Those that precede
every operator run before the graph. The others run after it and before Dynamo replays the frame's writes.
`recipes` keeps their arguments as they were, and `effect_code` generates the calls.
"""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..patch import Undo
from . import effect_code, nodes, objects, recipes, tracing, variables
from .attributes import shared, wrap
from .recipes import Recipe, Run
from .variables import Tracer, Variable

_AS_BREAKS = "effects break the graph"
_MAY_ALIAS = ("contiguous", "cpu", "cuda", "detach", "float", "reshape", "to", "view")
"""Methods that do no work where their result shares the tensor's memory."""


@dataclass(eq=False)
class Effect:
    recipe: Recipe
    early: bool
    """Runs before the graph."""
    quiet: bool = False
    """Bookkeeping, whose place among the other effects does not matter."""
    cleans_up: bool = False
    """Whether it calls `at_exit`."""
    key: object = field(default_factory=object)
    """Where the run keeps the result."""

    def result(self) -> Recipe:
        key = self.key
        return Recipe(lambda run: run[key], needs_effects=True)


@dataclass
class Ledger:
    """What one trace has recorded."""

    effects: list[Effect] = field(default_factory=list)
    prelude: list[Effect] = field(default_factory=list)
    """Those that come before the others, and belong to no branch."""
    locks: list[tuple[Variable, Callable[[], bool]]] = field(default_factory=list)
    """Each lock that the frame takes, and whether it is to be released at the end."""
    checks: list[Callable[[], None]] = field(default_factory=list)
    """Run when the trace ends, to decline what turned out not to be exact."""
    notes: dict[Any, Any] = field(default_factory=dict)
    """Each patch's own state for this trace."""
    wanted: bool = False
    """Whether a `Later` may need the run, even without effects."""
    arms: int = 0
    draws: int = 0
    """How many draws from Python's and NumPy's generators are made before the graph."""
    code: effect_code.Frame | None = None

    def load(self, codegen: Any, recipe: Recipe) -> None:
        if self.code is None or self.code.performed_by is not codegen:
            variables.decline("a side effect's result is needed before the effect can run. Return it alone.")
        self.code.load(codegen, recipe)


def ledger(tx: Tracer) -> Ledger:
    return tracing.notes(tx, Ledger)


def pending(tx: Tracer) -> list[Effect]:
    """The effects that would be lost if the graph raised."""
    return [effect for effect in ledger(tx).effects if not effect.early and not effect.quiet]


def nesting(tx: Tracer) -> int:
    """How many subgraphs enclose this point."""
    return len(tx.output.tracers) - 1


def work(tx: Tracer) -> list[Any]:
    """The nodes so far that may take time or warn. Snapshots, sizes and switches such as `no_grad` do not."""
    from . import scopes

    switches = (
        torch._C._set_grad_enabled,
        torch.amp.autocast_mode._enter_autocast,
        torch.amp.autocast_mode._exit_autocast,
        torch.autograd.grad_mode._enter_inference_mode,
        torch.autograd.grad_mode._exit_inference_mode,
        scopes.enter_scope,
        scopes.exit_scope,
    )

    def is_idle(node: Any) -> bool:
        value = node.meta.get("example_value")
        is_size = isinstance(value, torch.Size) or (
            isinstance(value, torch.types.py_sym_types) and value.node.has_hint()
        )
        is_alias = node.op == "call_method" and node.target in _MAY_ALIAS
        is_alias = is_alias and nodes.storages(node) == nodes.storages(node.args[0])
        return is_size or is_alias or recipes.SNAPSHOT in node.meta or node.target in switches

    every = (node for tracer in tx.output.tracers for node in tracer.graph.nodes)
    return [node for node in every if node.op.startswith("call_") and not is_idle(node)]


def require_place(tx: Tracer, what: str, in_arms: bool = True, repeatable: bool = False) -> None:
    """Decline inside a subgraph, which may run any number of times, unless it is an `arm`.

    A checkpoint runs at least once, which is enough for an effect that does nothing when repeated.
    """
    if _AS_BREAKS in tracing.memory(tx):
        variables.decline(f"{what} runs outside the graph, since this frame did not compile with it inside.")
    targets = [str(getattr(tracer, "source_fn_stack", [""])[-1:]) for tracer in tx.output.tracers[1:]]
    allowed = ledger(tx).arms * in_arms + repeatable * sum("checkpoint" in name for name in targets)
    if nesting(tx) > allowed:
        variables.decline(
            f"{what} inside a subgraph (a checkpoint, loop, branch or autograd.Function) would not happen as "
            "often as in eager mode. Move it out of that function."
        )
    if tx.output.should_exit and ledger(tx).code is not None:
        variables.decline(f"{what} comes after the end of the frame. Close the generator that does it.")


def record(
    tx: Tracer, what: str, recipe: Recipe, quiet: bool = False, late: bool = False, repeatable: bool = False
) -> Effect:
    """Make `recipe` on every call. `what` names it in messages."""
    if not quiet:
        require_place(tx, what, repeatable=repeatable and is_at_hand(recipe))
    book = ledger(tx)
    so_far = tx.output.root_tracer.graph.nodes
    early = not (
        late or nesting(tx) or pending(tx) or any(node.op.startswith("call_") for node in reversed(so_far))
    )
    early = early and is_at_hand(recipe)
    book.effects.append(effect := Effect(recipe, early, quiet))
    if recipe.shared and not early:
        book.checks.append(lambda: _check_tensors(tx, what, recipe.shared))
    return effect


def later(tx: Tracer, recipe: Recipe, kind: type | None = None) -> Variable:
    """A variable for what `recipe` makes. Without effects of its own, it is made only where it is used."""
    from .later import Later

    ledger(tx).wanted = True
    return Later(recipe, kind)


def cancel(tx: Tracer, *opening: Effect) -> bool:
    """Drop effects that are about to be undone, provided that no other effect has seen them."""
    book = ledger(tx)
    loud = [effect for effect in book.effects if not effect.quiet]
    if loud[len(loud) - len(opening) :] != list(opening):
        return False
    book.effects[:] = [effect for effect in book.effects if effect not in opening]
    return True


def at_exit(run: Run, action: Callable[[], Any]) -> None:
    """For an effect: call `action` when the frame ends, however it ends."""
    run[effect_code.EXITS].append(action)


def keep_apart(tx: Tracer, what: str, receivers: Iterable[Any]) -> None:
    """Decline if the frame uses a container that the effect's receivers may write to behind Dynamo's back."""
    notes = ledger(tx).notes
    if not (receivers := [item for item in receivers if id(item) not in notes]):
        return
    notes.update((id(item), item) for item in receivers)

    def check() -> None:
        known = tx.output.side_effects
        for item in objects.reach(receivers, depth=4):
            if (variable := known.id_to_variable.get(id(item))) is None or isinstance(item, torch.nn.Module):
                continue
            if type(item) in (list, set, collections.deque) or known.is_modified(variable):
                variables.decline(
                    f"{what} may write to a {type(item).__name__} that the compiled code also uses. "
                    "Give each its own."
                )

    ledger(tx).checks.append(check)


@contextlib.contextmanager
def arm(tx: Tracer) -> Iterator[list[Effect]]:
    """Trace one arm of a conditional in this block, inside its subgraph. The list then holds its effects.

    Hand them to `resume` once the conditional is in the enclosing graph.
    """
    book, found = ledger(tx), list[Effect]()
    start = len(book.effects)
    book.arms += 1
    try:
        yield found
    finally:
        book.arms -= 1
        found += book.effects[start:]
        del book.effects[start:]


def resume(
    tx: Tracer, found: list[Effect], predicate: Variable, taken: bool, outputs: dict[object, Variable]
) -> None:
    """Record an arm's effects for the calls on which `bool(predicate) == taken`.

    `outputs` holds, by slot, the conditional's output for each operand that the arm computed.
    """
    condition = recipes.snapshot(tx, predicate)
    holds = condition.make
    for effect in found:

        def make(run: Run, make: Any = effect.recipe.make) -> Any:
            return make(run) if bool(holds(run)) == taken else None

        operands = {slot: outputs.get(slot, item) for slot, item in effect.recipe.operands.items()}
        ledger(tx).effects.append(replace(effect, recipe=Recipe(make, operands | condition.operands)))


def before_failure(tx: Tracer, more: list[Effect]) -> tuple[list[Variable], Callable[[list[Any]], None]]:
    """For an operator that raises on purpose here, after the effects so far and then `more`.

    Returns the graph's values that those need, and a function that performs them, given these values.
    """
    book = ledger(tx)
    owed = [effect for effect in (*book.effects, *more) if not effect.early]
    if not owed:
        return [], lambda values: None
    operands = {slot: item for effect in owed for slot, item in effect.recipe.operands.items()}
    in_graph = {slot: item for slot, item in operands.items() if not _is_at_hand(item)}
    steps, slots = [(effect.key, effect.recipe.make) for effect in owed], list(in_graph)
    current = threading.local()

    def publish(run: Run) -> None:
        current.run = run
        at_exit(run, vars(current).clear)

    def perform(values: list[Any]) -> None:
        effect_code.perform(
            slots, [step for step in steps if step[0] not in current.run], current.run, *values
        )

    at_hand = {slot: item for slot, item in operands.items() if slot not in in_graph}
    record_early(tx, Recipe(publish, at_hand)).cleans_up = True
    return list(in_graph.values()), perform


def is_at_hand(recipe: Recipe) -> bool:
    """Whether it needs nothing from the graph."""
    return all(map(_is_at_hand, recipe.operands.values()))


def _is_at_hand(item: Variable) -> bool:
    tensor = torch._dynamo.variables.TensorVariable
    return objects.is_lazy(item) or (item.source is not None and not isinstance(item, tensor))


def record_early(tx: Tracer, recipe: Recipe) -> Effect:
    """Make `recipe` before the graph on every call, whichever branches are taken."""
    ledger(tx).prelude.append(effect := Effect(recipe, early=True, quiet=True))
    return effect


def updated_inputs(tx: Tracer) -> list[Any]:
    """The real tensors that the graph updates in place."""
    inputs = filter(None, (node.meta.get("grapharg") for node in tx.output.root_tracer.graph.nodes))
    return [arg.example for arg in inputs if nodes.writes(tx, arg.fake_tensor)]


def _check_tensors(tx: Tracer, what: str, passed: tuple[Any, ...]) -> None:
    updated = set(map(id, updated_inputs(tx)))
    shown = [item for item in passed if not isinstance(item, torch.nn.Module)]
    if updated and any(id(item) in updated for item in objects.reach(shown)):
        variables.decline(f"{what} gets an object whose tensor this call updates in place. Pass the tensor.")


def _break_instead(tx: Tracer) -> None:
    """Where graph breaks are allowed, trace the frame again with one at each effect, as stock does."""
    if not tracing.forbids_breaks(tx) and _AS_BREAKS not in tracing.memory(tx):
        tracing.memory(tx)[_AS_BREAKS] = True
        tracing.start_again(tx, "the frame's side effects need graph breaks")


@shared
def install() -> Iterator[Undo]:
    """Each patch that records effects yields this."""
    from .later import protect

    dynamo = torch._dynamo

    def finish(stock: Any, output: Any, args: Any, kwargs: Any) -> Any:
        book = tracing.notes_if_any(output, Ledger)
        if book is None:
            return stock(*args, **kwargs)
        try:
            for check in book.checks:
                check()
        except dynamo.exc.Unsupported:
            _break_instead(output.root_tx)
            raise
        if not (book.effects or book.prelude or book.locks or book.wanted):
            return stock(*args, **kwargs)
        book.code = effect_code.Frame(args[0] if args else kwargs["tx"], book)
        with book.code.around():
            return stock(*args, **kwargs)

    def run(stock: Any, tx: Tracer, args: Any, kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except dynamo.exc.TorchRuntimeError:  # People print shapes to find out why an operator fails.
            if any(not effect.quiet for effect in ledger(tx).effects):
                _break_instead(tx)
            raise

    def keep_alive(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
        tx = args[0]
        effects = getattr(tracing.notes_if_any(tx, Ledger), "effects", ())
        if not effects:
            return stock(*args, **kwargs)
        operands = [variable for effect in effects for variable in effect.recipe.operands.values()]
        tx.stack.append(
            dynamo.variables.TupleVariable([item for item in operands if not objects.is_lazy(item)])
        )
        try:
            return stock(*args, **kwargs)
        finally:
            tx.stack.pop()

    yield nodes.install()
    yield from protect()
    yield wrap(dynamo.variables.misc.StringFormatVariable, "__init__", recipes.note_format)
    yield wrap(dynamo.symbolic_convert.InstructionTranslator, "run", run)
    yield wrap(dynamo.output_graph.OutputGraph, "compile_subgraph", finish)
    yield wrap(dynamo.side_effects.SideEffects, "prune_dead_object_new", keep_alive)
