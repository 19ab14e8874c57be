"""A loop runs over a copy of its list, and so misses the items that its body adds or removes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def _is_list(variable: Variable) -> bool:
    return type(variable.realize()) is torch._dynamo.variables.ListVariable


def _iter(stock: Any, builtin: Variable, args: Any, kwargs: Any) -> Variable:
    result = stock(*args, **kwargs)
    if builtin.fn is iter and result is not None and _is_list(args[1]):
        result.items = args[1].items
    return result


def _next(stock: Any, iterator: Variable, args: Any, kwargs: Any) -> Variable:
    if iterator.index >= len(iterator.items):
        iterator.items = list(iterator.items)  # A finished iterator stays finished when its list grows.
    return stock(*args, **kwargs)


def _zip(call: calls.Call) -> Variable | None:
    if not _is_looped_over(call) or not any(map(_is_list, call.args)):
        return None
    result = call.stock()
    if type(result.strict) is not bool:  # 2.5 keeps the variable, which counts as true.
        result.strict = result.strict.as_python_constant()
    for position, arg in enumerate(call.args):
        if _is_list(arg) and type(result.iterables[position]) is list:
            result.iterables[position] = arg.items
    return result


def _enumerate(call: calls.Call) -> Variable | None:
    """Where generators are traced to their end at once, so is the polyfill of `enumerate`."""
    if hasattr(torch._dynamo.config, "enable_faithful_generator_behavior"):
        return None
    if not _is_looped_over(call) or not call.args or not _is_list(call.args[0]):
        return None
    return variables.inline(call.tx, _numbered, call.args, call.kwargs)


def _numbered(iterable: list[Any], start: int = 0) -> Any:
    return iter(zip(itertools.count(start), iterable, strict=False))


def _is_looped_over(call: calls.Call) -> bool:
    return call.tx.f_code is _numbered.__code__ or call.tx.next_instruction.opname == "GET_ITER"


def apply() -> Iterator[Undo]:
    kinds = torch._dynamo.variables
    yield wrap(kinds.BuiltinVariable, "_call_iter_tuple_list", _iter)
    yield wrap(kinds.ListIteratorVariable, "next_variable", _next)
    yield calls.intercept(zip, _zip)
    yield calls.intercept(enumerate, _enumerate)


def probe() -> None:
    def program(x: torch.Tensor) -> list[torch.Tensor]:
        pending = [x]
        for item in pending:
            if len(pending) < 3:
                pending.append(item / 2)
        return pending

    assert_compiles(program, (torch.ones(2),))


PATCH = Patch(
    id="stale.growing_lists",
    summary="Follow a list that changes during a loop over it",
    torch="2.5-2.9",
    native="2.10-2.16",
    mends="compiled",
    apply=apply,
    probe=probe,
)
