"""`itertools.starmap`, `takewhile`, `product(repeat=2)`, `operator.itemgetter` and others stop a trace."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from ._mirror import Rules, evaluate
from ._tracing import fall_back, is_a, run

Items = Iterable[Any]
Function = Callable[..., Any]


def starmap(function: Function, rows: Items, /) -> Items:
    for row in rows:
        yield function(*row)


def takewhile(wanted: Function, items: Items, /) -> Items:
    for item in items:
        if not wanted(item):
            return
        yield item


def dropwhile(unwanted: Function, items: Items, /) -> Items:
    dropping = True
    for item in items:
        if dropping and not unwanted(item):
            dropping = False
        if not dropping:
            yield item


def filterfalse(unwanted: Function | None, items: Items, /) -> Items:
    for item in items:
        if not (item if unwanted is None else unwanted(item)):
            yield item


def compress(data: Items, selectors: Items) -> Items:
    for item, chosen in zip(data, selectors):  # noqa: B905
        if chosen:
            yield item


def pairwise(items: Items, /) -> Items:
    window: tuple[Any, ...] = ()
    for item in items:
        window = (*window[-1:], item)
        if len(window) == 2:
            yield window


def itemgetter(first: Any, /, *more: Any) -> Function:
    return lambda source: tuple([source[key] for key in (first, *more)]) if more else source[first]


def attrgetter(first: str, /, *more: str) -> Function:
    def follow(source: Any, path: str) -> Any:
        for name in path.split("."):
            source = getattr(source, name)
        return source

    return lambda source: (
        tuple([follow(source, path) for path in (first, *more)]) if more else follow(source, first)
    )


def methodcaller(name: str, /, *args: Any, **kwargs: Any) -> Function:
    return lambda source: getattr(source, name)(*args, **kwargs)


def _twin(twin: Function, call: calls.Call) -> Variable | None:
    # Before 2.7 a generator runs to its end at once, which an iterator must not be made to do.
    is_lazy = getattr(torch._dynamo.config, "enable_faithful_generator_behavior", False)
    if not is_lazy and any(
        is_a(arg.realize(), "IteratorVariable", "ListIteratorVariable") for arg in call.args
    ):
        return None
    return run(call.tx, twin, call.args, call.kwargs)


def _rearrange(call: calls.Call) -> Variable | None:
    return evaluate(call.tx, call.function, call.args, call.kwargs, Rules(proxies=True))


def apply() -> Iterator[Undo]:
    twins: dict[Any, tuple[Function, ...]] = {
        itertools: (starmap, takewhile, dropwhile, filterfalse, compress, pairwise),
        operator: (itemgetter, attrgetter, methodcaller),
    }
    for module, functions in twins.items():
        for twin in functions:
            yield fall_back(getattr(module, twin.__name__), functools.partial(_twin, twin))
    for name in ("combinations", "combinations_with_replacement", "permutations", "product", "batched"):
        if hasattr(itertools, name):
            yield fall_back(getattr(itertools, name), _rearrange)


def probe() -> None:
    def fn(x: torch.Tensor) -> Any:
        pairs = list(itertools.combinations_with_replacement([x, -x], 2))
        return list(itertools.starmap(torch.add, pairs))

    assert_compiles(fn, (torch.ones(2),))


PATCH = Patch(
    id="python.iterators",
    summary="The rest of `itertools`, and the getters of `operator`",
    torch="2.5-2.13",
    native="2.14-2.16",
    apply=apply,
    probe=probe,
)
