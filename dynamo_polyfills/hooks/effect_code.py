"""The bytecode around a compiled frame that takes its locks and performs its effects.

run = {}
if stale(run, locals(), ...): return run[AGAIN]()    # only with locks
try:                                                 # only with locks or `at_exit`
    perform(run, early effects)
    <the graph>
    perform(run, the other effects)
    <Dynamo's replay of the frame's writes>
finally:
    close(run)
"""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from . import frames, variables
from .recipes import Recipe, Run
from .variables import Tracer, Variable

if TYPE_CHECKING:
    from .effects import Effect, Ledger

EXITS, _HELD, _AGAIN = "exits", "held", "again"


class Frame:
    def __init__(self, tx: Tracer, book: Ledger) -> None:
        self.tx, self.book = tx, book
        self.run = tx.output.new_var("effects")
        self.performed_by: Any = None
        self.guards: list[Any] = []
        """Holds the frame's guards once Dynamo has built them."""

    @contextlib.contextmanager
    def around(self) -> Iterator[None]:
        """Surround Dynamo's generation of the frame's code."""
        from .stand_ins import Code

        output, book = self.tx.output, self.book
        codegen = torch._dynamo.codegen.PyCodegen(output.root_tx)
        codegen.extend_output([_op("BUILD_MAP", arg=0), codegen.create_store(self.run)])
        protected = bool(book.locks) or any(effect.cleans_up for effect in (*book.prelude, *book.effects))
        if book.locks:
            self._lock(codegen)
        elif protected:
            self._call(codegen, _open)
            codegen.append_output(_op("POP_TOP"))
        start, end, handler = _op("NOP"), _op("NOP"), _op("NOP")
        if protected:
            codegen.extend_output(_try(start, end, handler))
        self._perform(codegen, [effect for effect in (*book.prelude, *book.effects) if effect.early])
        output.pregraph_bytecode.extend(codegen.get_instructions())

        def after_graph(suffix: Any) -> None:
            self._perform(suffix, [effect for effect in book.effects if not effect.early])
            self.performed_by = suffix
            suffix.append_output(suffix.create_load_const(0))
            suffix.append_output(suffix.create_load_attr("bit_length"))

        # Dynamo calls what is listed here right after the graph. The call itself is ours, so it gets a no-op.
        self.tx.debug_locals.insert(0, (Code(after_graph), []))
        yield
        codegen = torch._dynamo.codegen.PyCodegen(output.root_tx)
        if protected:
            done = _op("NOP")
            codegen.extend_output([end, *([_op("POP_BLOCK")] if sys.version_info < (3, 11) else [])])
            self._call(codegen, functools.partial(_close, [releases() for _, releases in book.locks]))
            codegen.extend_output([_op("POP_TOP"), _op("JUMP_FORWARD", target=done), handler])
            self._call(codegen, functools.partial(_close, [True] * len(book.locks)))
            codegen.extend_output([_op("POP_TOP"), _op("RERAISE", arg=0), done])
        output.add_output_instructions([*codegen.get_instructions(), codegen.create_delete(self.run)])

    def load(self, codegen: Any, recipe: Recipe) -> None:
        function = functools.partial(_evaluate, list(recipe.operands), recipe.make)
        self._call(codegen, function, list(recipe.operands.values()))

    def _perform(self, codegen: Any, effects: list[Effect]) -> None:
        if effects:
            operands = {slot: item for effect in effects for slot, item in effect.recipe.operands.items()}
            steps = [(effect.key, effect.recipe.make) for effect in effects]
            self._call(codegen, functools.partial(perform, list(operands), steps), list(operands.values()))
            codegen.append_output(_op("POP_TOP"))

    def _call(self, codegen: Any, function: Callable[..., Any], args: Sequence[Variable] = ()) -> None:
        """Call `function(run, *args)` where Dynamo will not compile it or what it calls."""
        source = variables.pin(self.tx, torch._dynamo.disable(function))
        codegen.add_push_null(lambda: codegen(source))
        codegen.append_output(codegen.create_load(self.run))
        codegen.foreach(args)
        codegen.call_function(len(args) + 1, False)

    def _lock(self, codegen: Any) -> None:
        from .stand_ins import Code

        root = self.tx.output.root_tx

        def scope(codegen: Any) -> None:
            codegen.add_push_null(lambda: codegen.load_import_from("builtins", "locals"))
            codegen.call_function(0, False)

        def cells(codegen: Any) -> None:
            codegen.extend_output([codegen.create_load_closure(name) for name in root.f_code.co_freevars])
            codegen.append_output(_op("BUILD_TUPLE", arg=len(root.f_code.co_freevars)))

        stale = functools.partial(_stale, self.guards, root.f_code, root.f_globals)
        self._call(codegen, stale, [Code(scope), Code(cells), *(lock for lock, _ in self.book.locks)])
        fresh = _op("NOP")
        jump = "POP_JUMP_FORWARD_IF_FALSE" if sys.version_info[:2] == (3, 11) else "POP_JUMP_IF_FALSE"
        codegen.append_output(_op(jump, target=fresh))
        codegen.add_push_null(lambda: self._call(codegen, lambda run: run[_AGAIN]))
        codegen.call_function(0, False)
        codegen.extend_output([_op("RETURN_VALUE"), fresh])


def _op(name: str, **fields: Any) -> Any:
    return torch._dynamo.bytecode_transformation.create_instruction(name, **fields)


def _try(start: Any, end: Any, handler: Any) -> list[Any]:
    if sys.version_info < (3, 11):
        return [_op("SETUP_FINALLY", target=handler)]
    entry = torch._dynamo.bytecode_transformation.InstructionExnTabEntry
    start.exn_tab_entry = entry(start, end, handler, 0, False)
    return [start]


def perform(slots: list[object], steps: list[tuple[object, Any]], run: Run, *values: Any) -> None:
    run.update(zip(slots, values, strict=True))
    for key, make in steps:
        run[key] = make(run)


def _evaluate(slots: list[object], make: Callable[[Run], Any], run: Run, *values: Any) -> Any:
    run.update(zip(slots, values, strict=True))
    return make(run)


def _open(run: Run) -> None:
    run[EXITS], run[_HELD] = [], []


def _close(releases: list[bool], run: Run) -> None:
    try:
        while run[EXITS]:
            run[EXITS].pop()()
    finally:
        held, run[_HELD] = run[_HELD], []
        kept = {id(lock) for lock, release in zip(held, releases, strict=False) if not release}
        for lock in {id(lock): lock for lock in held if id(lock) not in kept}.values():
            lock.release()


def _stale(
    guards: list[Any], code: types.CodeType, scope: Any, run: Run, values: Any, cells: Any, *locks: Any
) -> bool:
    """Take the locks, and see whether the guards still hold: they were checked without the locks.

    If they do not, nothing has happened yet, so the frame can start again and find the right code.
    """
    _open(run)
    _take_all(list({id(lock): lock for lock in locks}.values()))
    run[_HELD] = locks
    with contextlib.ExitStack() as unless_fresh:
        unless_fresh.callback(_close, [], run)
        if all(guard.check(dict(values)) for guard in guards):
            unless_fresh.pop_all()
            return False
    run[_AGAIN] = frames.as_call(code, scope, values, cells)
    return True


def _take_all(locks: list[Any]) -> None:
    """Never wait for one lock while holding another: eager code may hold them one at a time."""
    while True:
        with contextlib.ExitStack() as taken:
            locks[0].acquire()
            taken.callback(locks[0].release)
            for lock in locks[1:]:
                if not lock.acquire(blocking=False):
                    locks.sort(key=lambda other, busy=lock: other is not busy)  # type: ignore[misc]
                    break
                taken.callback(lock.release)
            else:
                taken.pop_all()
                return
