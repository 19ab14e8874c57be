"""A joined tensor has one layout in the graph, and in eager mode that of the arm which ran.

    y = x.t() if x.sum() > 0 else x * 2     # the strides are (1, 2) or (2, 1)
    z = y + 1                               # and so are these
    w = z @ z                               # (2, 1) on both paths

So each node that takes such a tensor is run on the other layouts too, to see whether the doubt lasts.
A result gets its strides back after the graph. Whatever else would show them is declined: a question about
them, a draw, `as_strided`.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch.fx import Node

from dynamo_polyfills.hooks import nodes, schemas
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _aliases
from ._graph import Layouts, Option, Relation, call, decline, fake, is_tensor, line, notes, storage, tensors
from ._logic import Condition
from ._strides import Recipe, dense_order, is_laid_out_like, offset, recipe, strides
from ._symbols import StandIns

_MOST_COMBINATIONS = 32


def of(tx: Tracer, tensor: torch.Tensor) -> list[Option]:
    """Each layout that a tensor may have in eager mode."""
    noted = notes(tx).layouts.get(id(tensor))
    return noted.options if noted else [Option(tensor, True)]


def _has_other_strides(tx: Tracer, tensor: torch.Tensor) -> bool:
    return any(strides(option.like) != strides(tensor) for option in of(tx, tensor))


def is_in_doubt(tx: Tracer, tensor: torch.Tensor) -> bool:
    return id(tensor) in notes(tx).layouts


def note(tx: Tracer, tensor: torch.Tensor, options: Iterable[Option], where: str = "") -> None:
    """In eager mode, `tensor` is laid out like one of the options, which may have other sizes."""
    found: dict[Any, Option] = {}
    for like, when in ((_resized(like, tensor), when) for like, when in options):
        before = found.get(_key(like), Option(like, False)).when
        found[_key(like)] = Option(like, _combined(notes(tx).logic.either, [before, when]))
    notes(tx).layouts.pop(id(tensor), None)
    if found.keys() - {_key(tensor)}:
        kept = [Option(like, True if len(found) == 1 else when) for like, when in found.values()]
        notes(tx).layouts[id(tensor)] = Layouts(tensor, kept, where or line(tx))


def _combined(join: Callable[[Any, Any], Condition], conditions: list[Condition | None]) -> Condition | None:
    return None if any(when is None for when in conditions) else functools.reduce(join, conditions)


def note_row(tx: Tracer, row: Variable, matrix: Variable) -> None:
    """`row` is a copy, where eager mode takes a view at an index that depends on data."""
    whole = fake(matrix)
    _aliases.note_copy(tx, row, [whole])
    with whole.fake_mode, torch.no_grad():
        options = [
            Option(whole.new_empty_strided((2, *whole.shape[1:]), like.stride())[1], when)
            for like, when in of(tx, whole)
        ]
    note(tx, fake(row), options)


def note_stand_ins(tx: Tracer, stand_ins: StandIns) -> None:
    for copy, original in stand_ins.originals.values():
        if is_tensor(copy) and copy is not original:
            note(tx, fake(copy), of(tx, fake(original)))
            _aliases.note_candidates(tx, copy, [original], may_be_new=False)


def of_result(tx: Tracer, tensor: torch.Tensor, swaps: Relation, is_alone: bool) -> list[tuple[Recipe, Any]]:
    """The layouts to copy a result into after the graph, each with its condition.

    On the paths of `swaps`, the caller gets an older tensor instead. `is_alone`: nothing shares its memory.
    """
    logic, found = notes(tx).logic, []
    for old in (fake(old) for old, _ in swaps if _has_other_strides(tx, fake(old))):
        refuse(tx, old, "The caller would see that")
    is_swapped = logic.any(when for _, when in swaps)
    for like, when in of(tx, tensor):
        if when is not None:
            when = logic.choose(is_swapped, False, when)
        if strides(like) != strides(tensor) and when is not False:
            if when is None or not is_alone or (how := recipe(like)) is None:
                refuse(tx, tensor, "The caller would see that")
            found.append((how, when))
    return found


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
    differ = [tensor for tensor in given.values() if _has_other_strides(tx, tensor)]
    for tensor in differ if does.draws else ():
        with tx.fake_mode:
            orders = {strides(torch.empty_like(like)) for like in (tensor, *(o.like for o in of(tx, tensor)))}
        if does.writes or len(orders) > 1:
            refuse(tx, tensor, "They decide which element gets which random number")
    reads_memory = any(schemas.addresses_memory(each.operator) for each in nodes.operations(tx, node))
    if reads_memory or before != [*map(_key, given.values())]:
        refuse(tx, first, "A later operator addresses its memory")
    made = [tensor for tensor in tensors(node) if storage(tensor) not in does.writes]
    where = notes(tx).layouts[id(first)].where
    if not made:
        return result  # `_questions` sees to numbers.
    if (
        does.opaque or len(made) < len(tensors(node)) or not nodes.is_plain_call(node)
    ):  # It cannot be run again.
        for tensor in made if differ else ():
            note(tx, tensor, [Option(tensor, None), Option(_spread(tensor), None)], where)
        return result
    outcomes = _run_on_each_layout(tx, node, list(given.values()))
    inputs = [tensor for arg in node.all_input_nodes for tensor in tensors(arg)]
    is_view = storage(made[0]) in map(storage, inputs)
    if len(made) == 1 and any(is_alias != is_view for _, is_alias, _ in outcomes):
        # Such as `reshape` and `contiguous`, which copy on some paths only.
        result = call(tx, "clone", result) if is_view else result
        made = [fake(result)]
        _aliases.note_copy(tx, result, given.values())
    for index, tensor in enumerate(made):
        if not any(tensor is each for each in inputs):
            note(tx, tensor, [Option(results[index], when) for results, _, when in outcomes], where)
    return result


def _run_on_each_layout(tx: Tracer, node: Node, given: list[torch.Tensor]) -> list[tuple[Any, bool, Any]]:
    """The node's tensors for each combination, whether the first is a view of an argument, and when."""
    combinations = [*itertools.islice(itertools.product(*(of(tx, t) for t in given)), _MOST_COMBINATIONS + 1)]
    if len(combinations) > _MOST_COMBINATIONS:
        refuse(tx, given[0], "Too many such tensors meet in one operator")
    outcomes, sizes = [], tx.output.shape_env
    for combination in combinations:
        if (when := _combined(notes(tx).logic.both, [option.when for option in combination])) is False:
            continue
        swaps = {id(tensor): option.like for tensor, option in zip(given, combination, strict=True)}
        args, kwargs = torch.utils._pytree.tree_map_only(
            torch.Tensor,
            lambda tensor, swaps=swaps: swaps.get(id(tensor), tensor),
            torch.fx.map_arg((node.args, node.kwargs), fake),
        )
        function = getattr(torch.Tensor, node.target) if node.op == "call_method" else node.target
        try:
            with tx.fake_mode, torch.no_grad(), torch._dispatch.python.enable_python_dispatcher():
                with sizes.suppress_guards(), sizes.ignore_fresh_unbacked_symbols():
                    results = tensors(function(*args, **kwargs))
        except (RuntimeError, ValueError) as error:
            refuse(tx, given[0], f"On one path a later operator fails ({error})")
        outcomes.append(
            (results, bool(results) and storage(results[0]) in nodes.storages((args, kwargs)), when)
        )
    return outcomes


def _key(tensor: torch.Tensor) -> Any:
    return strides(tensor), offset(tensor), tensor.is_conj(), tensor.is_neg()


def _resized(option: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The option's layout at the other's sizes, in a fake that no later operator changes."""
    with like.fake_mode, torch.no_grad():
        if is_laid_out_like(option, like) and _key(option)[1:] == _key(like)[1:]:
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
