"""`int(pred == label)` and `hits += flag.item()` make torch ask for a bool that it cannot know."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Node

from dynamo_polyfills.hooks import fixes, nodes, retry, tensors
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

_ON_TENSORS = (operator.add, operator.iadd, operator.mul, operator.imul)
_ON_NUMBERS = (
    *(torch.sym_int, torch.sym_float, operator.neg, operator.sub, operator.isub, operator.pow),
    *(operator.truediv, operator.itruediv, operator.floordiv, operator.mod, *_ON_TENSORS),
)


def _counted(node: Node) -> list[Node]:
    """The unknown bools that this call takes as 0 or 1. Beside a boolean tensor they stay bools."""
    if node.target not in _ON_NUMBERS:
        return []
    fakes = {arg: arg.meta.get("example_value") for arg in node.all_input_nodes}
    dtypes = [fake.dtype for fake in fakes.values() if isinstance(fake, torch.Tensor)]
    if dtypes and (node.target not in _ON_TENSORS or torch.bool in dtypes):
        return []
    unknowns = torch.fx.experimental.symbolic_shapes.free_unbacked_symbols
    return [arg for arg, fake in fakes.items() if isinstance(fake, torch.SymBool) and unknowns(fake)]


@nodes.only_computes
def zero_or_one(truth: Any) -> Any:
    number = torch.scalar_tensor(truth, dtype=torch.bool, device="cpu").long().item()
    torch._check(number >= 0)
    torch._check(number <= 1)
    return number


def _count_first(tx: Tracer, node: Node, stock: Callable[[], Variable]) -> Variable:
    for truth in _counted(node):
        node.replace_input_with(truth, tensors.insert_before(tx, node, zero_or_one, truth))
    return stock()


def _create_number(stock: Any, _: Any, args: Any, kwargs: Any) -> Variable:
    """Later releases run arithmetic on numbers from here."""
    tx, proxy, *known = args
    if next(iter(known), kwargs.get("sym_num")) is not None:
        return stock(*args, **kwargs)
    return _count_first(tx, proxy.node, lambda: stock(*args, **kwargs))


def changes() -> Iterator[Undo]:
    yield fixes.data_dependent_sizes()
    yield tensors.intercept_nodes(_count_first)
    yield wrap(torch._dynamo.variables.SymNodeVariable, "create", _create_number)


def _concerned(failure: retry.Failure) -> bool:
    if (node := failure.operator()) is not None:
        return bool(_counted(node))
    # Later releases trace `float` of such a bool, and their backends then fail on it.
    return failure.mentions("BackendCompilerFailed", "InductorError") and failure.mentions("KeyError: u")


def apply() -> Iterator[Undo]:
    yield fixes.when(_concerned, "counting data-dependent bools as 0 or 1", changes)


def probe() -> None:
    def program(x: torch.Tensor) -> torch.Tensor:
        return x * int(torch.rand(()) < x.sum())  # A draw, which cannot be specialised on.

    assert_compiles(program, (torch.ones(2),), (-torch.ones(2),))


PATCH = Patch(
    id="torch_api.bool_as_number",
    summary="Give a bool from a tensor to `int`, `float` and arithmetic",
    torch="2.6-2.16",
    apply=apply,
    probe=probe,
)
