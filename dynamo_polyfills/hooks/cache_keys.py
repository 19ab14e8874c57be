"""Keeps torch's on-disk caches from serving code that other patches would have compiled differently.

The Inductor and AOTAutograd keys hash the graph, so a patch that only changes tracing needs nothing here.
A key grows only where the graph calls our code, or where a patch adds something that the graph depends on.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from .. import catalog, registry, releases
from ..patch import Undo
from . import claims, exported, variables
from .attributes import put, wrap

NAMESPACE = "dynamo_polyfills"
"""The namespace of our operators, and the first part of our modules' names."""

Ingredient = Callable[[list[Any]], "str | None"]
"""Maps the call targets of a graph to more text for its key, or to None if the graph is not concerned."""


def fingerprint() -> str:
    """Identifies this version and selection of the patches."""
    return hashlib.sha256(repr((_source_digest(), registry.selected())).encode()).hexdigest()[:16]


@functools.cache
def _source_digest() -> str:
    files = [path for root in (Path(__file__).parents[1], catalog.folder()) for path in root.rglob("*.py")]
    return hashlib.sha256(b"".join(sorted({path.read_bytes() for path in files}))).hexdigest()


def _our_code(targets: list[Any]) -> str | None:
    homes = (getattr(t, "namespace", None) or getattr(t, "__module__", None) or "" for t in targets)
    return fingerprint() if any(str(home).startswith(NAMESPACE) for home in homes) else None


_ingredients: dict[Ingredient, bool] = {_our_code: True}


def add(ingredient: Ingredient) -> Undo:
    """Make the keys of the graphs that `ingredient` answers for depend on its answer."""
    return put(_ingredients, ingredient, True)


_vouched: dict[Any, bool] = {}


def vouch_for(function: Callable[..., Any]) -> Undo:
    """Let the AOTAutograd cache keep graphs that call a function of ours whose arguments say all it does."""
    return put(_vouched, function, True)


def targets(graph: Any) -> list[Any]:
    """What a graph and its subgraphs call, methods by name, and the operators passed to higher-order ones."""
    graphs = [module.graph for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]
    calls = [node for each in graphs for node in each.nodes if node.op in ("call_function", "call_method")]
    operators = [arg for node in calls for arg in node.args if isinstance(arg, torch._ops.OperatorBase)]
    return [node.target for node in calls] + operators


def _graph_keys() -> Iterator[Undo]:
    def extend(wrapped: Any, details: Any, args: Any, kwargs: Any) -> None:
        wrapped(*args, **kwargs)
        graph = args[0] if args else kwargs.get("gm")
        if isinstance(graph, torch.fx.GraphModule):
            called = targets(graph)
            if extra := sorted(filter(None, (ingredient(called) for ingredient in _ingredients))):
                details.dynamo_polyfills = "\n".join(extra)

    yield wrap("torch._inductor.codecache", "FxGraphHashDetails.__init__", extend)


def _vouched_calls() -> Iterator[Undo]:
    def check(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> None:
        if not any(args[0].target is function for function in _vouched):
            wrapped(*args, **kwargs)

    yield wrap("torch._functorch._aot_autograd.autograd_cache", "check_node_safe", check)


def _precompile_keys() -> Iterator[Undo]:
    """Dynamo's own cache is keyed before any tracing, when no one knows which patches will fire."""

    def extend(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> str:
        return f"{wrapped(*args, **kwargs)}-{fingerprint()}"

    def leave_out(wrapped: Any, output: Any, args: Any, kwargs: Any) -> Any:
        """Our operators are registered while tracing, which a process with a warm cache would skip."""
        if output.package and _our_code(targets(args[0])):
            variables.keep_in_process(output.root_tx)
        return wrapped(*args, **kwargs)

    if releases.current() >= (2, 9):
        yield wrap("torch._dynamo.output_graph", "OutputGraph.call_user_compiler", leave_out)
        yield wrap("torch._dynamo.package", "CompilePackage.source_id_from_fn", extend)


def _for_dynamo() -> Iterator[Undo]:
    yield from _precompile_keys()
    yield from claims.service()
    yield from exported.check_captures(_our_operators)


def _our_operators(graph: Any) -> list[str]:
    return sorted({str(target) for target in targets(graph) if str(target).startswith(f"{NAMESPACE}.")})


SERVICES: dict[str, Callable[[], Iterator[Undo]]] = {
    "torch._dynamo": _for_dynamo,
    "torch.export._trace": functools.partial(exported.check_programs, _our_operators),
    "torch._inductor.codecache": _graph_keys,
    "torch._functorch._aot_autograd.autograd_cache": _vouched_calls,
}
