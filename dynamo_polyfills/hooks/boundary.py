"""Python that runs on each call just before or just after a graph, and checks of the finished graph.

The graph stays pure: state goes in as an extra input and comes out as an extra output.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from ..patch import Undo
from . import variables
from .attributes import shared, wrap
from .variables import Tracer, Variable

T = TypeVar("T")


def state(tx: Tracer, kind: Callable[[], T]) -> T:
    """The one `kind()` that belongs to the graph being traced."""
    states = vars(tx.output).setdefault("_polyfills_states", {})
    if kind not in states:
        states[kind] = kind()
    return states[kind]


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
    state(tx, _Ledger).examples.append(example)
    example._dynamo_static_indices = set(range(example.dim()))  # `mark_static` does nothing in a trace.
    source = torch._dynamo.source.SyntheticLocalSource(name)
    result = variables.build(output.root_tx, example, source).realize()
    output.tracing_context.guards_context.dynamo_guards.remove_guards_with_source(source)
    return result


def after(tx: Tracer, function: Callable[..., Any], *args: Variable) -> Callable[[], None]:
    """Call `function(*args)` after the graph, in the order of these requests. Returns a way to cancel."""
    calls, entry = tx.output.root_tx.debug_locals, (outside(tx, _untraced(function)), list(args))
    calls.append(entry)
    state(tx, _Ledger).needed.extend(args)

    def cancel() -> None:
        calls[:] = [other for other in calls if other is not entry]

    return cancel


def guard(tx: Tracer, question: Callable[..., Any], *sources: Any) -> Any:
    """Answer `question` about the objects at `sources`, and recompile when the answer changes."""
    names = ", ".join(_name(source) for source in sources)
    answer = question(*(real(tx, source) for source in sources))

    def create(builder: Any, _: Any) -> None:
        def holds(*values: Any) -> bool:
            return bool(question(*values) == answer)

        scope = {**_guard_scope(), "___holds": holds}
        text = f"{getattr(question, '__name__', 'question')}({names}) == {answer!r}"
        builder.add_python_lambda_leaf_guard_to_root([f"___holds({names})"], [text], scope)

    torch._dynamo.guards.install_guard(sources[0].make_guard(create))
    return answer


def real(tx: Tracer, source: Any) -> Any:
    """The object at a source, in the call that is being traced."""
    return eval(_name(source), {"L": tx.output.local_scope, "G": tx.output.global_scope}, _guard_scope())


def _name(source: Any) -> str:
    return source.name() if callable(source.name) else source.name


def _guard_scope() -> dict[str, Any]:
    guards = torch._dynamo.guards
    return dict(guards._get_closure_vars() if hasattr(guards, "_get_closure_vars") else guards.CLOSURE_VARS)


def check(tx: Tracer, test: Callable[[list[torch.fx.Node]], None]) -> None:
    """Call `test` with the outputs of the finished graph, before the backend. It may edit or decline."""
    state(tx, _Ledger).checks.append(test)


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
        self.checks: list[Callable[[list[torch.fx.Node]], None]] = []


def _ledger(output: Any) -> _Ledger | None:
    return vars(output).get("_polyfills_states", {}).get(_Ledger)


@shared
def install() -> Iterator[Undo]:
    """What `after` and `check` need."""

    def prune(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
        # Dynamo forgets the objects and cells that no local refers to.
        tx = args[0]
        if (ledger := _ledger(tx.output)) is None:
            return stock(*args, **kwargs)
        tx.symbolic_locals["<after the graph>"] = ledger.needed
        try:
            return stock(*args, **kwargs)
        finally:
            del tx.symbolic_locals["<after the graph>"]

    def compile_graph(stock: Any, output: Any, args: Any, kwargs: Any) -> Any:
        if (ledger := _ledger(output)) is not None:
            for test in ledger.checks:
                test(args[0].graph.find_nodes(op="output")[0].all_input_nodes)
            args[0].recompile()
        return stock(*args, **kwargs)

    yield wrap("torch._dynamo.side_effects", "SideEffects.prune_dead_object_new", prune)
    yield wrap("torch._dynamo.output_graph", "OutputGraph.call_user_compiler", compile_graph)
