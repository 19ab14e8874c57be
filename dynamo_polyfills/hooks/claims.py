"""Guards of ours that a compiled frame is wrong without, and that must therefore not be dropped.

A guard filter cannot remove them. Where no guards run, as under `aot_compile` or in an engine that calls the
compiled bytecode itself, the frame checks them before it does anything else:

    def compiled_frame(x, keep):
        if not the_guards_have_just_passed():
            if not claim.holds(keep):
                raise StaleError(...)
        return compiled_graph(x, keep)
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any, NamedTuple

import torch

from ..patch import Undo
from . import guards, tracing, variables
from .attributes import wrap
from .variables import Tracer

_PROLOGUE = ("COPY_FREE_VARS", "MAKE_CELL", "RESUME")


class StaleError(RuntimeError):
    """A frame was run without its guards, in a call that it was not compiled for."""


class _Claim(NamedTuple):
    holds: Callable[..., bool]
    arguments: list[str]
    """Expressions, as in Dynamo's guards."""
    text: str
    place: str


class _Check:
    """A constant of the frame's bytecode. It is saved and loaded with that."""

    def __init__(self) -> None:
        self.claims: list[_Claim] = []
        self.roots: list[tuple[str, str]] = []
        """The locals (`L`) and globals (`G`) that the frame passes in."""
        self.cleared: dict[int, bool] = {}
        """The threads for which the guards have just passed."""
        self.verify = torch._dynamo.disable(_verify)
        torch._dynamo.eval_frame.skip_code(_Check.__call__.__code__)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Check, (), {"claims": self.claims, "roots": self.roots}

    def clear(self) -> bool:
        self.cleared[get_ident()] = True
        return True

    def __call__(self, *roots: Any) -> None:
        if not self.cleared.pop(get_ident(), False):
            self.verify(self, roots)


def _verify(check: _Check, roots: Sequence[Any]) -> None:
    scope = {**guards.helpers(), "L": {}, "G": {}}
    for (kind, name), value in zip(check.roots, roots, strict=True):
        scope[kind][name] = value
    for claim in check.claims:
        cause = None
        try:
            with torch._C.DisableTorchFunction():  # As for a guard.
                if claim.holds(*(eval(_compiled(argument), scope) for argument in claim.arguments)):
                    continue
        except Exception as error:
            cause = error
        raise StaleError(
            f"dynamo-polyfills: the code at {claim.place} was compiled for other values than this call has. "
            f"The guard that fails is: {claim.text}. Dynamo cannot compile it again here, because it runs "
            "without that guard, as it does under aot_compile or in a serving engine. Nothing has run yet. "
            "Compile a function for each case, or decide outside the compiled code."
        ) from cause


@functools.cache
def _compiled(expression: str) -> Any:
    return compile(expression, "<guard>", "eval")


@dataclass
class _Ledger:
    check: _Check = field(default_factory=_Check)
    guards: list[Any] = field(default_factory=list)
    roots: dict[Any, None] = field(default_factory=dict)


def insist(
    tx: Tracer, guard: Any, holds: Callable[..., bool], sources: Sequence[Any], text: str, place: str = ""
) -> None:
    """Make an installed guard binding. `holds` tests the same thing, given the objects at `sources`."""
    if variables.is_export(tx):  # An exported program has no frame. It takes the process as it is now.
        return
    ledger, place = tracing.notes(tx, _Ledger), place or "{}:{}".format(*tracing.user_line(tx))
    ledger.guards.append(guard)
    ledger.check.claims.append(_Claim(holds, list(map(guards.name_of, sources)), text, place))
    ledger.roots.update(dict.fromkeys(root for source in sources for root in _roots(source)))


def _roots(source: Any) -> Iterator[Any]:
    """The variables that a source reads. An index may be a source too."""
    kinds = torch._dynamo.source
    if isinstance(source, kinds.LocalSource):
        yield source
    elif isinstance(source, (kinds.GlobalSource, kinds.GlobalWeakRefSource)):
        yield kinds.GlobalSource(source.global_name)
    for name in ("base", "index"):
        if isinstance(part := getattr(source, name, None), torch._guards.Source):
            yield from _roots(part)


def _write_check(stock: Any, output: Any, args: Any, kwargs: Any) -> Any:
    """Wraps the last step of a trace, so that no claim comes later. The call goes before all other code."""
    result = stock(*args, **kwargs)
    if (ledger := tracing.notes_if_any(output, _Ledger)) is not None:
        bytecode, check = torch._dynamo.bytecode_transformation, ledger.check
        codegen = torch._dynamo.codegen.PyCodegen(output.root_tx)
        codegen.append_output(bytecode.create_instruction("LOAD_CONST", argval=check))
        for root in ledger.roots:
            codegen(root)
        check.roots = [
            ("L", root.local_name) if hasattr(root, "local_name") else ("G", root.global_name)
            for root in ledger.roots
        ]
        codegen.extend_output(bytecode.create_call_function(len(check.roots), True))
        codegen.pop_top()
        code = output.output_instructions
        start = next((n for n, step in enumerate(code) if step.opname not in _PROLOGUE), len(code))
        code[start:start] = codegen.get_instructions()
    return result


def _keep_guards(stock: Any, manager: Any, args: Any, kwargs: Any) -> Any:
    if (ledger := tracing.notes_if_any(manager.output_graph, _Ledger)) is None:
        return stock(*args, **kwargs)
    builder, kept = args[0], {(guard.originating_source, guard.create_fn) for guard in args[1]}
    for guard in ledger.guards:
        if (guard.originating_source, guard.create_fn) not in kept:
            guard.create(builder)
        # These are the guards that still run under `skip_guard_eval_unsafe`.
        getattr(builder.guard_manager, "diff_guard_sources", set()).add(guard.name)
    result = stock(*args, **kwargs)
    guards.add_last_check(builder, ledger.check.clear, [], "tell the frame that its guards have passed")
    if hasattr(builder.guard_manager, "populate_diff_guard_manager"):
        builder.guard_manager.populate_diff_guard_manager()
    return result


def service() -> Iterator[Undo]:
    yield wrap("torch._dynamo.output_graph", "OutputGraph.compile_subgraph", _write_check)
    yield wrap("torch._dynamo.guards", "CheckFunctionManager.compile_check_fn", _keep_guards)
