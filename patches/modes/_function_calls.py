"""Hands traced calls to the innermost function mode, on the release whose Dynamo does not.

Modes that the caller of the region entered stay on the real stack there, and see the graph as it runs.
"""

from __future__ import annotations

import contextvars
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._dynamo import variables as kinds
from torch._dynamo.source import TorchFunctionModeStackSource
from torch._dynamo.variables import torch_function
from torch._dynamo.variables.ctx_manager import GenericContextWrappingVariable
from torch._higher_order_ops.flex_attention import TransformGetItemToIndex
from torch.utils import _pytree as pytree

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _stack


class _Offer(NamedTuple):
    """The call that a mode is handling, and how stock torch would have traced it."""

    function: Any
    args: list[Variable]
    kwargs: dict[str, Variable]
    stock: Callable[[], Variable]
    method_name: str | None


_offer: contextvars.ContextVar[_Offer | None] = contextvars.ContextVar("offer", default=None)


def existing_mode(value: Any, source: Any) -> Variable:
    """Stock's variable for a mode that was made outside can neither be entered nor read."""
    if isinstance(source, TorchFunctionModeStackSource):
        return torch_function.TorchFunctionModeVariable(value, source=source)
    return GenericContextWrappingVariable(value, source=source)


def function(stock: Any, variable: Variable, args: Any, kwargs: Any) -> Variable:
    tx, operands, keywords = _bind(*args, **kwargs)
    offer = _offer.get()
    if offer is not None and offer.function is variable.value:
        if _are_same(operands, offer.args) and keywords.keys() == offer.kwargs.keys():
            if _are_same([keywords[name] for name in offer.kwargs], list(offer.kwargs.values())):
                return _to_mode(tx, offer)
        if offer.method_name:
            return operands[0].call_method(tx, offer.method_name, operands[1:], keywords)
    if _stack.has_own_mode_on_top(tx) and _stack.reaches_modes(variable.value):
        return _to_mode(tx, _Offer(variable.value, operands, keywords, lambda: stock(*args, **kwargs), None))
    return stock(*args, **kwargs)


def method(stock: Any, tensor: Variable, args: Any, kwargs: Any) -> Variable:
    tx, name, operands, keywords = _bind_method(*args, **kwargs)
    if _stack.has_own_mode_on_top(tx) and type(tensor) is not kinds.NumpyNdarrayVariable:
        if _stack.reaches_modes(target := getattr(torch.Tensor, name, None)):
            return _to_mode(
                tx, _Offer(target, [tensor, *operands], keywords, lambda: stock(*args, **kwargs), name)
            )
    return stock(*args, **kwargs)


def operation(stock: Any, builtin: Variable, args: Any, kwargs: Any) -> Variable:
    tx, operands, keywords = _bind(*args, **kwargs)
    if builtin.fn in builtin._fx_graph_functions() and not keywords and _stack.has_own_mode_on_top(tx):
        tensors = tuple(_is_tensor(operand) for operand in operands)
        if seen := _stack.as_method(builtin.fn, tensors):
            target, name, order = seen
            ordered = [operands[index] for index in order]
            return _to_mode(tx, _Offer(target, ordered, {}, lambda: stock(*args, **kwargs), name))
    return stock(*args, **kwargs)


def comparison(builtin: Variable) -> Callable[..., Variable]:
    """Stock's table of comparisons holds methods that were bound before ours was installed."""
    return lambda *args: builtin.call_function(*args)


def _bind(tx: Tracer, args: Any, kwargs: Any) -> tuple[Tracer, list[Variable], dict[str, Variable]]:
    return tx, list(args), kwargs


def _bind_method(tx: Tracer, name: str, args: Any, kwargs: Any) -> tuple[Tracer, str, Any, Any]:
    return tx, name, args, kwargs


def _are_same(some: list[Variable], others: list[Variable]) -> bool:
    return len(some) == len(others) and all(
        a.realize() is b.realize() for a, b in zip(some, others, strict=True)
    )


def _is_tensor(variable: Variable) -> bool:
    return type(variable.realize()) in (kinds.TensorVariable, torch_function.TensorWithTFOverrideVariable)


def _to_mode(tx: Tracer, offer: _Offer) -> Variable:
    """Trace the innermost mode's `__torch_function__` with that mode off the stack, as eager runs it."""
    if not _stack.has_own_mode_on_top(tx) or not tx.output.torch_function_enabled:
        return offer.stock()
    activity.fired("modes.function")
    stack = _stack.of(tx)
    mode = stack.pop()
    token = _offer.set(offer)
    try:
        subclasses = {
            operand.python_type(): operand.class_type_var(tx)
            for operand in torch_function._get_all_args(offer.args, offer.kwargs)
            if isinstance(operand, torch_function.TensorWithTFOverrideVariable)
        }
        handler_args = [
            kinds.TorchInGraphFunctionVariable(offer.function),
            kinds.TupleVariable(list(subclasses.values())),
            kinds.TupleVariable(list(offer.args)),
            variables.build(tx, dict(offer.kwargs)),
        ]
        handler = inspect.getattr_static(mode.python_type(), "__torch_function__")
        if not inspect.isfunction(handler):
            variables.decline("a function mode's `__torch_function__` must be a plain method")
        if handler is TransformGetItemToIndex.__torch_function__:
            handler = _index_without_item
        result = variables.inline(tx, handler, [mode, *handler_args])
        if result.is_python_constant() and result.as_python_constant() is NotImplemented:
            variables.decline("the function mode returned NotImplemented. Return `func(*args, **kwargs)`")
        return result
    finally:
        _offer.reset(token)
        stack.append(mode)


def _index_without_item(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Does the work of the mode in `create_block_mask`, whose own code lies in a file that Dynamo skips."""
    if func != torch.Tensor.__getitem__:
        return func(*args, **kwargs)
    indices = pytree.tree_leaves(args[1])
    only_tensors = all(isinstance(index, torch.Tensor) for index in indices)
    return torch.ops.aten.index(args[0], indices) if only_tensors else func(*args, **kwargs)
