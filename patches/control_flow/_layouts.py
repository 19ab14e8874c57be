"""A joined tensor has one layout in the graph, and in eager mode that of the arm which ran.

    y = x.t() if x.sum() > 0 else x * 2     # the strides are (1, 2) or (2, 1)
    z = y + 1                               # and so are these
    w = z @ z                               # (2, 1) on both paths

So each node that takes such a tensor is run on the other layouts too, to see whether the doubt lasts.
What would show it is declined: a question about strides, a draw, `as_strided`, and handing it to the caller.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch.fx import Node

from dynamo_polyfills.hooks import nodes, schemas
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _aliases
from ._graph import Layouts, call, decline, fake, line, notes, storage, tensors
from ._strides import dense_order, is_laid_out_like, offset, strides

_MOST_COMBINATIONS = 32


def of(tx: Tracer, tensor: torch.Tensor) -> list[torch.Tensor]:
    """A fake tensor for each layout that this one may have in eager mode."""
    noted = notes(tx).layouts.get(id(tensor))
    return noted.options if noted else [tensor]


def is_in_doubt(tx: Tracer, tensor: torch.Tensor) -> bool:
    return id(tensor) in notes(tx).layouts


def note(tx: Tracer, tensor: torch.Tensor, options: Iterable[torch.Tensor], where: str = "") -> None:
    """In eager mode, `tensor` is laid out like one of the options, which may have other sizes."""
    found = {_key(option): option for option in (_resized(each, tensor) for each in options)}
    notes(tx).layouts.pop(id(tensor), None)
    if found.keys() - {_key(tensor)}:
        notes(tx).layouts[id(tensor)] = Layouts(tensor, list(found.values()), where or line(tx))


def check_result(tx: Tracer, tensor: torch.Tensor, swapped: list[torch.Tensor]) -> None:
    """On some paths, the caller gets one of `swapped` in place of this result."""
    exact = [strides(other) for each in swapped for other in of(tx, each)]
    if any(strides(option) not in (strides(tensor), *exact) for option in of(tx, tensor)):
        refuse(tx, tensor, "The caller would see that")
    if strides(tensor) not in exact and any(is_in_doubt(tx, each) for each in swapped):
        for each in swapped:
            check_result(tx, each, [])


def refuse(tx: Tracer, tensor: torch.Tensor, consequence: str) -> NoReturn:
    decline(
        f"after the data-dependent branch or loop at {notes(tx).layouts[id(tensor)].where}, a tensor's "
        f"strides or offset depend on the path. {consequence}. Make it `.contiguous()` on each path."
    )


def follow(tx: Tracer, node: Node, stock: Callable[[], Variable]) -> Variable:
    """Trace a node, and pass on the doubts about its arguments to its results."""
    if not notes(tx).layouts or node in notes(tx).lowered:
        return stock()
    given = {id(t): t for arg in node.all_input_nodes for t in tensors(arg) if is_in_doubt(tx, t)}
    before, result = [*map(_key, given.values())], stock()
    if not given or node.meta.get("unbacked_bindings"):
        return result
    first, does = next(iter(given.values())), nodes.behaviour(tx, node)
    differ = [t for t in given.values() if any(strides(option) != strides(t) for option in of(tx, t))]
    if differ and does.draws:
        refuse(tx, differ[0], "They decide which element gets which random number")
    reads_memory = any(schemas.addresses_memory(each.operator) for each in nodes.operations(tx, node))
    if reads_memory or before != [*map(_key, given.values())]:
        refuse(tx, first, "A later operator addresses its memory")
    made = [tensor for tensor in tensors(node) if storage(tensor) not in does.writes]
    where = notes(tx).layouts[id(first)].where
    if does.opaque or does.writes or not nodes.is_plain_call(node):  # It cannot be run again.
        for tensor in made if differ else ():
            note(tx, tensor, [tensor, _spread(tensor)], where)
        return result
    outcomes = _run_on_each_layout(tx, node, list(given.values()))
    if not tensors(node):
        return result  # `_questions` sees to numbers.
    inputs = [tensor for arg in node.all_input_nodes for tensor in tensors(arg)]
    is_view = storage(made[0]) in map(storage, inputs)
    if len(made) == 1 and any(is_alias != is_view for _, is_alias in outcomes):
        # Such as `reshape` and `contiguous`, which copy on some paths only.
        result = call(tx, "clone", result) if is_view else result
        made = [fake(result)]
        _aliases.note_copy(tx, result, given.values())
    for index, tensor in enumerate(made):
        if not any(tensor is each for each in inputs):
            note(tx, tensor, [results[index] for results, _ in outcomes], where)
    return result


def _run_on_each_layout(tx: Tracer, node: Node, given: list[torch.Tensor]) -> list[tuple[list[Any], bool]]:
    """The node's tensors for each combination, and whether the first is a view of an argument."""
    combinations = [*itertools.islice(itertools.product(*(of(tx, t) for t in given)), _MOST_COMBINATIONS + 1)]
    if len(combinations) > _MOST_COMBINATIONS:
        refuse(tx, given[0], "Too many such tensors meet in one operator")
    outcomes, sizes = [], tx.output.shape_env
    for combination in combinations:
        swaps = dict(zip(map(id, given), combination, strict=True))
        args, kwargs = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda tensor, swaps=swaps: swaps.get(id(tensor), tensor),
            torch.fx.map_arg((node.args, node.kwargs), fake),
        )
        function = getattr(torch.Tensor, node.target) if node.op == "call_method" else node.target
        try:
            with tx.fake_mode, torch._dispatch.python.enable_python_dispatcher():
                with sizes.suppress_guards(), sizes.ignore_fresh_unbacked_symbols():
                    results = tensors(function(*args, **kwargs))
        except RuntimeError as error:
            refuse(tx, given[0], f"On one path a later operator fails ({error})")
        outcomes.append((results, bool(results) and storage(results[0]) in nodes.storages((args, kwargs))))
    return outcomes


def _key(tensor: torch.Tensor) -> Any:
    return strides(tensor), offset(tensor)


def _resized(option: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The option's layout at the other's sizes, in a fake that no later operator changes."""
    with like.fake_mode, torch.no_grad():
        if is_laid_out_like(option, like) and offset(option) == offset(like):
            return like.detach()
        if [*map(str, option.shape)] == [*map(str, like.shape)]:
            return option.detach()
        order = dense_order(option, exactly=False)
        if order is None:
            return _spread(like)
        return torch.empty_permuted(like.shape, order, dtype=like.dtype, device=like.device)


def _spread(like: torch.Tensor) -> torch.Tensor:
    """Stands for any layout: the dimensions are reversed, with gaps, at an offset."""
    with like.fake_mode, torch.no_grad():
        backwards = torch.empty([*like.shape[::-1], 2], dtype=like.dtype, device=like.device)
        return backwards.select(-1, 1).permute([*range(like.dim())][::-1])
