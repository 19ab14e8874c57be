"""The variable behind `scopes.support`. Imports Dynamo."""

from __future__ import annotations

import contextlib
from typing import Any

from torch._dynamo.variables.ctx_manager import ContextWrappingVariable

from . import scopes, tracing, variables
from .variables import Tracer, Variable


class Scope(ContextWrappingVariable):
    _nonvar_fields = {"finish", "entries", *ContextWrappingVariable._nonvar_fields}

    def __init__(self, spec: str, finish: scopes.Finish | None, **options: Any) -> None:
        super().__init__(target_values=[spec], initial_values=None, **options)
        self.finish = finish
        self.entries: list[tuple[Any, contextlib.ExitStack]] = []

    def enter(self, tx: Tracer) -> Variable:
        (spec,), output = self.target_values, tx.output
        undo = contextlib.ExitStack()
        try:
            result = undo.enter_context(scopes.manager(spec))
        except Exception as error:
            variables.throw(tx, type(error), *error.args)
        output.add_cleanup_hook(undo.close)
        traced = tracing.notes(tx, scopes.Traced)
        traced.open.append(spec)
        traced.count += 1
        node = output.create_node("call_function", scopes.enter_scope, (traced.count, spec), {})
        self.entries.append((node, undo))
        return (
            variables.build(tx, dict).call_function(tx, [], {})
            if result == {}
            else variables.constant(result)
        )

    def exit(self, tx: Tracer, *exception: Variable) -> Variable:
        first, undo = self.entries.pop()
        last = tx.output.create_node("call_function", scopes.exit_scope, first.args[:1], {})
        specs = tracing.notes(tx, scopes.Traced).open
        if self.finish:
            nodes = list(last.graph.nodes)
            self.finish(tx, nodes[nodes.index(first) + 1 : -1], list(specs))
        specs.pop()
        undo.close()
        return variables.constant(None)

    def python_type(self) -> type:
        return contextlib._GeneratorContextManager

    def module_name(self) -> str:
        return scopes.__name__

    def fn_name(self) -> str:
        return scopes.manager.__name__
