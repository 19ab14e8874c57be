"""Puts markers around a function's control flow, so that each branch has one start and one end.

    if COND: A            if <test>(site, COND): A
    else: B        ->     else: B
                          <join>(site)

`return`, `break` and `continue` become flags, so nothing skips a `<join>`. Everything stays in one frame:
scopes, line numbers and exception handlers mean what they did. A marker is a global name that no module can
define. `_markers` gives each its meaning while Dynamo traces; the rewritten code itself never runs.
"""

from __future__ import annotations

import ast
import copy
import itertools
from dataclasses import dataclass, replace
from typing import Any

from ._liveness import Exits, Names, always_leaves, blocks, jumps, live_before, reads

PREFIX = "<flow>"

_RESULT, _RETURNED = "_flow_result", "_flow_returned"
_SEQUENCES = ("range", "reversed", "enumerate", "zip")


class Unconvertible(Exception):
    """Says why, in words that complete "The function is not converted because ..."."""


def rewrite(definition: ast.FunctionDef | ast.Lambda) -> None:
    """Rewrite a function in place, along with those defined inside it."""
    rewriter = _Rewriter()
    if isinstance(definition, ast.Lambda):
        definition.body = rewriter.visit(definition.body)
    else:
        rewriter.function(definition)
    ast.fix_missing_locations(definition)


def _marker(name: str, *args: Any) -> ast.expr:
    values = [arg if isinstance(arg, ast.expr) else ast.Constant(arg) for arg in args]
    return ast.Call(ast.Name(PREFIX + name, ast.Load()), values, [])


def _load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _assign(value: ast.expr | bool, *names: str) -> ast.stmt:
    targets: list[ast.expr] = [ast.Name(name, ast.Store()) for name in names]
    return ast.Assign(targets, value if isinstance(value, ast.expr) else ast.Constant(value))


def _at(origin: ast.AST, *statements: ast.stmt) -> list[ast.stmt]:
    """Give new statements the first line of the one that they come from."""
    for statement in statements:
        if not hasattr(statement, "lineno"):
            ast.copy_location(statement, getattr(origin, "test", None) or getattr(origin, "iter", origin))
    return list(statements)


@dataclass(frozen=True)
class _Place:
    """Where in its function a statement lies."""

    exits: Exits
    loops: tuple[tuple[str, str], ...] = ()
    """For each enclosing loop, the flags that say to stop it and to skip the rest of this turn."""

    @property
    def flags(self) -> tuple[str, ...]:
        return (_RETURNED, *itertools.chain(*self.loops))

    def keep(self, live: Names, kinds: set[type]) -> tuple[str, ...]:
        return (*sorted(live | self.exits.live_after(kinds)), _RESULT, *self.flags)


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self.sites = itertools.count()
        self.written: set[ast.expr] = set()
        """The `a[i]` in `a[i][j] = v` and in `a[i].add_(v)`."""

    def function(self, node: ast.FunctionDef) -> None:
        used = reads(node)
        # `super()` reads the first argument without naming it.
        always = {arg.arg for arg in (*node.args.posonlyargs, *node.args.args)[:1] if "super" in used}
        if used & {"locals", "vars", "eval", "exec"}:
            always |= {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}
            always |= {arg.arg for arg in ast.walk(node) if isinstance(arg, ast.arg)}
        last = node.body[-1]
        body = node.body if always_leaves(node.body) else [*node.body, *_at(last, ast.Return(None))]
        start = _at(node.body[0], _assign(False, _RETURNED), _assign(_marker("nothing"), _RESULT))
        lowered = self.block(body, frozenset(), _Place(Exits(frozenset(always))))
        node.body = [*start, *lowered, *_at(last, ast.Return(_load(_RESULT)))]

    def block(self, statements: list[ast.stmt], after: Names, place: _Place) -> list[ast.stmt]:
        """`after` is what is live when the block ends without a jump."""
        first_jump = next(
            (i for i, statement in enumerate(statements) if jumps([statement])), len(statements)
        )
        head, rest = statements[: first_jump + 1], statements[first_jump + 1 :]
        if rest and isinstance(branch := head[-1], ast.If) and any(map(always_leaves, blocks(branch))):
            # What follows belongs to the arm that stays, which saves a second branch.
            (branch.orelse if always_leaves(branch.body) else branch.body).extend(rest)
            rest = []
        if rest and always_leaves(head):
            # Unreachable, but it still decides which variables are local.
            unreachable = ast.If(ast.Constant(False), [ast.While(ast.Constant(False), rest, [])], [])
            return [*self.block(head, after, place), *_at(rest[0], unreachable)]
        live, kinds = live_before(rest, after, place.exits), jumps(head)
        lowered = self.unless_jumped(rest, after, place, kinds)
        for statement in reversed(head):
            before = live_before([statement], live, place.exits)
            lowered[:0] = _at(statement, *self.statement(statement, live, place))
            live = before
        return lowered

    def unless_jumped(
        self, rest: list[ast.stmt], after: Names, place: _Place, kinds: set[type]
    ) -> list[ast.stmt]:
        if not rest:
            return []
        site, keep = next(self.sites), place.keep(after, kinds | jumps(rest))
        body = [*self.resume(place), *self.block(rest, after, place)]
        skip = [ast.Expr(_marker("leave", place.keep(frozenset(), kinds)))]
        flag = place.loops[-1][1] if place.loops else _RETURNED
        return _at(rest[0], ast.If(_marker("test", site, _load(flag), keep), [*skip], body), self.join(site))

    def resume(self, place: _Place) -> list[ast.stmt]:
        """Code that runs has not jumped, whatever the tracer has come to know of the flags."""
        return [_assign(False, *place.flags), _assign(_marker("nothing"), _RESULT)]

    def join(self, site: int, *value: ast.expr) -> ast.stmt:
        return ast.Expr(_marker("join", site, *value))

    def statement(self, node: ast.stmt, after: Names, place: _Place) -> list[ast.stmt]:
        if isinstance(node, ast.Assert):
            error = ast.Call(_marker("assertion"), [node.msg] if node.msg else [], [])
            failure = ast.If(node.test, _at(node, ast.Pass()), _at(node, ast.Raise(error, None)))
            checked = self.statement(ast.copy_location(failure, node), after, place)
            return [ast.If(_load("__debug__"), checked, [])]
        if isinstance(node, ast.If):
            site, keep = next(self.sites), place.keep(after, jumps([node]))
            test = ast.copy_location(_marker("test", site, self.condition(node.test), keep), node.test)
            arms = [self.block(arm, after, place) for arm in (node.body, node.orelse)]
            return [ast.If(test, *arms), self.join(site)]
        if isinstance(node, (ast.For, ast.While)):
            return self.loop(node, after, place)
        if isinstance(node, (ast.Return, ast.Break, ast.Continue)):
            return self.jump(node, place)
        if blocks(node):
            return [self.compound(node, after, place)]
        return [self.visit(node)]

    def jump(self, node: ast.stmt, place: _Place) -> list[ast.stmt]:
        leave = ast.Expr(_marker("leave", place.keep(frozenset(), {type(node)})))
        if isinstance(node, ast.Return):
            value = self.visit(node.value) if node.value else ast.Constant(None)
            return [_assign(value, _RESULT), _assign(True, *place.flags), leave]
        return [_assign(True, *place.loops[-1][isinstance(node, ast.Continue) :]), leave]

    def compound(self, node: Any, after: Names, place: _Place) -> ast.stmt:
        """`with`, `try` and `match`."""
        if jumps(getattr(node, "finalbody", ())):
            raise Unconvertible("it jumps out of a `finally` block. Move the jump after the `try` statement")
        inner = replace(place, exits=place.exits.inside(node, after))
        kinds, orelse = jumps(getattr(node, "body", ())), getattr(node, "orelse", [])
        before_else = live_before(orelse, after, inner.exits)
        for clause in (*getattr(node, "handlers", ()), *getattr(node, "cases", ())):
            # An exception cancels a jump that was on its way out.
            clause.body = [*self.resume(place), *self.block(clause.body, after, inner)]
        if hasattr(node, "body"):
            node.body = self.block(node.body, before_else, inner)
        if hasattr(node, "finalbody"):
            node.orelse = self.unless_jumped(orelse, after, inner, kinds)
            node.finalbody = [self.visit(statement) for statement in node.finalbody]
        return node

    def loop(self, node: ast.For | ast.While, after: Names, place: _Place) -> list[ast.stmt]:
        site = next(self.sites)
        stop, skip, go = (f"_flow_{word}{site}" for word in ("stop", "skip", "go"))
        inner = _Place(place.exits.inside(node, after), (*place.loops, (stop, skip)))
        kinds, between = jumps(node.body), inner.exits.on_continue
        keep = tuple(name for name in inner.keep(between, kinds) if name != skip)
        body = [*self.resume(inner), *self.block(node.body, between, inner)]
        if isinstance(node, ast.While):
            first = self.truth(copy.deepcopy(node.test))
            again = self.choose(_load(stop), ast.Constant(False), self.truth(node.test))
            body += [_assign(again, go), self.join(site, _load(go))]
            lowered = [_assign(first, go), ast.While(_marker("spin", site, _load(go), keep), body, [])]
        else:
            turn = _marker("turn", site, _load(go), stop, keep)
            body = [
                ast.If(turn, [ast.Assign([node.target], _marker("held", site)), *body], []),
                self.join(site),
                ast.If(_marker("surely", _load(stop)), [ast.Break()], []),
            ]
            items = _marker("iterate", self.sequence(node.iter), bool(kinds - {ast.Continue}))
            lowered = [ast.For(ast.Name(go, ast.Store()), items, body, [ast.Expr(_marker("exhausted"))])]
        if node.orelse:
            site, keep = next(self.sites), place.keep(after, kinds & {ast.Return} | jumps(node.orelse))
            otherwise = [*self.resume(place), *self.block(node.orelse, after, place)]
            lowered += [
                ast.If(_marker("test", site, _load(stop), keep), [ast.Pass()], otherwise),
                self.join(site),
            ]
        return [_assign(False, stop), *lowered]

    def sequence(self, node: ast.expr) -> ast.expr:
        """`range` and its kin must not be called before it is known whether the length depends on data."""
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in _SEQUENCES:
            call = ast.Call(_load(PREFIX + "sequence"), [node.func, *map(self.sequence, node.args)], [])
            call.keywords = [self.visit(keyword) for keyword in node.keywords]
            return ast.copy_location(call, node)
        return self.visit(node)

    def choose(self, test: ast.expr, then: ast.expr, otherwise: ast.expr) -> ast.expr:
        site = next(self.sites)
        return _marker("join", site, ast.IfExp(_marker("test", site, test, None), then, otherwise))

    def condition(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters, so that `None or tensor` needs no common type."""
        if not isinstance(node, ast.BoolOp):
            return self.visit(node)
        first, rest = self.condition(node.values[0]), self.truth(_without_first(node))
        arms = (rest, ast.Constant(False)) if isinstance(node.op, ast.And) else (ast.Constant(True), rest)
        return ast.copy_location(self.choose(first, *arms), node)

    def truth(self, node: ast.expr) -> ast.expr:
        return ast.copy_location(_marker("truth", self.condition(node)), node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        self.function(node)
        return node

    def visit_ClassDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        chosen = self.choose(self.condition(node.test), self.visit(node.body), self.visit(node.orelse))
        return ast.copy_location(chosen, node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        site = next(self.sites)
        first, rest = _marker("hold", site, self.visit(node.values[0])), self.visit(_without_first(node))
        arms = (
            (rest, _marker("held", site)) if isinstance(node.op, ast.And) else (_marker("held", site), rest)
        )
        return ast.copy_location(self.choose(first, *arms), node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return ast.copy_location(_marker("negate", self.condition(node.operand)), node)
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if len(node.ops) > 1:  # `a < b < c` is `a < b and b < c`, with `b` evaluated once.
            site = next(self.sites)
            first = ast.Compare(node.left, node.ops[:1], [_marker("hold", site, node.comparators[0])])
            rest = ast.Compare(_marker("held", site), node.ops[1:], node.comparators[1:])
            return self.visit(
                ast.fix_missing_locations(ast.copy_location(ast.BoolOp(ast.And(), [first, rest]), node))
            )
        self.generic_visit(node)
        if not isinstance(node.ops[0], (ast.In, ast.NotIn)):
            return node
        found = _marker("contains", node.left, node.comparators[0])
        return ast.copy_location(found if isinstance(node.ops[0], ast.In) else _marker("negate", found), node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr.endswith("_"):
            self.written.add(node.value)
        return self.generic_visit(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if (is_written := node in self.written) or isinstance(node.ctx, ast.Store):
            self.written.add(node.value)
        self.generic_visit(node)
        if isinstance(node.slice, (ast.Constant, ast.Slice, ast.Tuple)):
            return node
        if isinstance(node.ctx, ast.Load):
            return ast.copy_location(_marker("subscript", node.value, node.slice, is_written), node)
        site = next(self.sites)
        node.value = _marker("hold", site, node.value)
        node.slice = _marker("index", _marker("held", site), node.slice)
        return node

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        """The text of an object that holds tensors can only be made when the graph runs."""
        self.generic_visit(node)
        for part in (part for part in ast.walk(node) if isinstance(part, ast.FormattedValue)):
            value = part.value
            if (
                isinstance(value, ast.Call)
                and getattr(value.func, "id", None) == "repr"
                and part.conversion < 0
            ):
                value, part.conversion = value.args[0], ord("r")
            part.value = _marker("later", value)
        if isinstance(node.exc, ast.Call):
            node.exc.func = _marker("error", node.exc.func)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if getattr(node.func, "id", None) == "bool" and not node.keywords:
            return ast.copy_location(_marker("bool", node.func, *node.args), node)
        return node


def _without_first(node: ast.BoolOp) -> ast.expr:
    rest = node.values[1:]
    return rest[0] if len(rest) == 1 else ast.copy_location(ast.BoolOp(node.op, rest), rest[0])
