"""Which jumps leave a statement, and which variables may still be read after it."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass, replace

Names = frozenset[str]

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def blocks(statement: ast.AST) -> list[list[ast.stmt]]:
    """The lists of statements that belong directly to a statement and to the same function."""
    if isinstance(statement, _SCOPES):
        return []
    clauses = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    fields = [getattr(clause, name, None) for clause in clauses for name in ("body", "orelse", "finalbody")]
    return [field for field in fields if isinstance(field, list)]


def jumps(statements: Iterable[ast.stmt]) -> set[type]:
    """The kinds of `return`, `break` and `continue` that can leave these statements."""
    found: set[type] = set()
    for statement in statements:
        if isinstance(statement, (ast.Return, ast.Break, ast.Continue)):
            found.add(type(statement))
        elif isinstance(statement, (ast.For, ast.While)):
            found |= jumps(statement.body) & {ast.Return} | jumps(statement.orelse)
        else:
            found = found.union(*map(jumps, blocks(statement)))
    return found


def always_leaves(statements: list[ast.stmt]) -> bool:
    return any(
        isinstance(statement, (ast.Return, ast.Break, ast.Continue, ast.Raise))
        or (isinstance(statement, ast.If) and all(map(always_leaves, blocks(statement))))
        or _never_ends(statement)
        for statement in statements
    )


def _never_ends(statement: ast.stmt) -> bool:
    """`while True:` without `break`."""
    is_endless = isinstance(statement, ast.While) and getattr(statement.test, "value", None) in (True, 1)
    return is_endless and ast.Break not in jumps(blocks(statement)[0])


def reads(*nodes: ast.AST | None) -> Names:
    inner = [part for node in nodes if node is not None for part in ast.walk(node)]
    names = [part for part in inner if isinstance(part, ast.Name) and not isinstance(part.ctx, ast.Store)]
    updated = [part.target for part in inner if isinstance(part, ast.AugAssign)]
    return frozenset(name.id for name in (*names, *updated) if isinstance(name, ast.Name))


def _writes(*targets: ast.expr) -> Names:
    names = {target.id for target in targets if isinstance(target, ast.Name)}
    return frozenset(names).union(
        *(_writes(*t.elts) for t in targets if isinstance(t, (ast.Tuple, ast.List)))
    )


@dataclass(frozen=True)
class Exits:
    """What is live where each kind of jump lands."""

    always: Names
    """Live whatever happens: on `return`, and in the handlers that an exception may reach."""
    on_break: Names = frozenset()
    on_continue: Names = frozenset()

    def live_after(self, kinds: set[type]) -> Names:
        targets: dict[type, Names] = {ast.Break: self.on_break, ast.Continue: self.on_continue}
        return self.always.union(*(targets.get(kind, ()) for kind in kinds))

    def inside(self, statement: ast.stmt, after: Names) -> Exits:
        """The exits for the body of a compound statement."""
        if isinstance(statement, (ast.For, ast.While)):
            return Exits(self.always, after, loop_head(statement, after, self))
        if hasattr(statement, "handlers"):
            handled = reads(*statement.handlers, *getattr(statement, "finalbody", ()))
            return replace(self, always=self.live_after(jumps([statement])) | after | handled)
        return replace(self, always=self.always | after) if isinstance(statement, ast.With) else self


def live_before(statements: list[ast.stmt], after: Names, exits: Exits) -> Names:
    for statement in reversed(statements):
        after = _live_before(statement, after, exits) | exits.always
    return after


def _live_before(statement: ast.stmt, after: Names, exits: Exits) -> Names:
    if isinstance(statement, ast.If):
        return reads(statement.test).union(*(live_before(arm, after, exits) for arm in blocks(statement)))
    if isinstance(statement, (ast.For, ast.While)):
        return loop_head(statement, after, exits) | reads(getattr(statement, "iter", None))
    if isinstance(statement, ast.With):
        return reads(*statement.items) | live_before(statement.body, after, exits.inside(statement, after))
    if isinstance(statement, ast.Assign):
        return after - _writes(*statement.targets) | reads(statement)
    landing = exits.live_after(jumps([statement])) | reads(statement)
    return landing if always_leaves([statement]) else landing | after


def loop_head(loop: ast.For | ast.While, after: Names, exits: Exits) -> Names:
    """What is live between two turns. One pass is enough, since a second turn reads nothing new."""
    leaving = live_before(loop.orelse, after, exits) | reads(getattr(loop, "test", None))
    turn = live_before(loop.body, leaving, Exits(exits.always, after, leaving))
    if isinstance(loop, ast.For):
        turn = turn - _writes(loop.target) | reads(loop.target)
    return leaving | turn
