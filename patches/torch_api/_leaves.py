"""Tensors that start to require grad inside a region.

AOTAutograd differentiates with respect to graph inputs only. So a new leaf either hangs from a scalar input
that requires grad, or, if it outlives the call, is itself an input that the graph fills.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import boundary, calls, fixes, nodes, tensors, tracing, variables
from dynamo_polyfills.hooks.attributes import shared, wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Undo

OUTLIVES = "a leaf made inside the region outlives it"
_OF_A_LEAF = {"grad": None, "grad_fn": None, "is_leaf": True}
_WHAT = "a new tensor that requires grad"


class _Hang(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        ctx.dtype = anchor.dtype
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, torch.Tensor]:
        # Nobody reads this gradient. It keeps the hooks on the way here in the backward graph.
        return None, grad.sum().real.to(ctx.dtype)


@nodes.only_computes
def new_leaf(value: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
    with torch.enable_grad():
        return _Hang.apply(value.detach(), anchor)


@nodes.only_computes
def filled_leaf(leaf: torch.Tensor, value: torch.Tensor) -> None:
    with torch.no_grad():
        leaf.copy_(value)


def _allocate(size: Any, stride: Any, dtype: Any, device: Any, grad: bool, parameter: bool) -> torch.Tensor:
    tensor = torch.empty_strided(size, stride, dtype=dtype, device=device, requires_grad=grad)
    return torch.nn.Parameter(tensor, grad) if parameter else tensor


def _input(tx: Tracer, *recipe: Any) -> Variable:
    return boundary.before(tx, _allocate, *map(variables.constant, recipe), example=_allocate(*recipe))


def as_inputs() -> Iterator[Undo]:
    """The second attempt, for leaves that outlive the call. It fixes their sizes."""
    yield install()


def make(tx: Tracer, value: Variable, *, requires_grad: bool = True, parameter: bool = False) -> Variable:
    """A leaf with the contents of `value`."""
    boundary.require_top_level(tx, _WHAT)
    fake = variables.example(value)
    if requires_grad and not (fake.is_floating_point() or fake.is_complex()):
        variables.throw(tx, RuntimeError, "only Tensors of floating point dtype can require gradients")
    if fixes.active(as_inputs):
        with tx.fake_mode:
            layout = [tuple(map(int, numbers)) for numbers in (fake.shape, torch.empty_like(fake).stride())]
        leaf = _input(tx, *layout, fake.dtype, fake.device, requires_grad, parameter)
        variables.emit(tx, torch.fx.node.has_side_effect(filled_leaf), [leaf, value])
    elif requires_grad:
        anchor = _input(tx, (), (), torch.float32, fake.device, True, False)
        leaf = variables.emit(tx, new_leaf, [value, anchor])
    else:
        leaf = variables.emit(tx, torch.clone, [variables.emit(tx, torch.detach, [value])])
    if parameter:
        leaf.class_type = torch.nn.Parameter
    tracing.notes(tx, Made).nodes.add(leaf.as_proxy().node)
    _check_later(tx, leaf, fake)
    return leaf


class Made:
    def __init__(self) -> None:
        self.nodes: set[torch.fx.Node] = set()


def _check_later(tx: Tracer, leaf: Variable, original: torch.Tensor) -> None:
    """In eager mode the leaf shares memory with its source. Here it is a copy, which must not show."""
    copy, is_input = variables.example(leaf), leaf.source is not None
    before = nodes.writes(tx, original), nodes.writes(tx, copy)
    node = leaf.as_proxy().node

    def test(outputs: list[torch.fx.Node]) -> None:
        values = [output.meta.get("example_value") for output in outputs]
        if not is_input and any(value is copy for value in values):
            if any(
                tensors.share_storage(original, n.meta["example_value"]) for n in tensors.graph_inputs(tx)
            ):
                variables.decline("a new leaf that shares an input's memory cannot be kept. Clone it first")
            variables.decline(OUTLIVES)
        seen = [n.meta.get("example_value") for n in (*_read_after(last), *tensors.graph_inputs(tx))]
        visible = any(tensors.share_storage(original, value) for value in seen)
        if nodes.writes(tx, original) != before[0] or (nodes.writes(tx, copy) != before[1] and visible):
            variables.decline("a new leaf or the tensor that it was made from is changed in place. Clone it")

    last = tensors.last_node(node.graph)
    boundary.check(tx, test)


def _flag(call: calls.Call, position: int) -> bool:
    flag = call.args[position] if len(call.args) > position else call.kwargs.get("requires_grad")
    return flag is None or bool(flag.as_python_constant())


def _requires_grad_(call: calls.Call) -> Variable | None:
    tx, tensor = call.tx, call.args[0]
    if not _flag(call, 1) or variables.example(tensor).requires_grad:
        return None
    if node := tensors.input_node(tx, tensor):
        _promote_input(tx, node)
    else:
        _promote_result(tx, tensor)
    tensor.requires_grad = True
    return tensor


def _require_grad(tensor: torch.Tensor) -> None:
    tensor.requires_grad_()


def _promote_result(tx: Tracer, tensor: Variable) -> None:
    fake = variables.example(tensor)
    tensor.proxy = make(tx, tensor).as_proxy()
    last = tensors.last_node(tx.output.graph)

    def test(outputs: list[torch.fx.Node]) -> None:
        if any(node.meta.get("example_value") is fake for node in _read_after(last)):
            variables.decline("requires_grad_() cannot reach another name of this tensor. Use its result")

    boundary.check(tx, test)


def _read_after(last: torch.fx.Node) -> list[torch.fx.Node]:
    every = list(last.graph.nodes)
    return [node for user in every[every.index(last) + 1 :] for node in user.all_input_nodes]


def _is_used(node: torch.fx.Node) -> bool:
    """By more than a question about its size or a conversion that changes nothing."""
    fake = node.meta["example_value"]
    return any(
        _is_used(user) if result is fake else not isinstance(result, (int, torch.SymInt, torch.Size))
        for user in node.users
        for result in [user.meta.get("example_value")]
    )


def _promote_input(tx: Tracer, node: torch.fx.Node) -> None:
    """Set the flag of an input before the graph runs, which is the same unless it has been used already."""
    boundary.require_top_level(tx, _WHAT)
    if nodes.writes(tx, node.meta["example_value"]) or _is_used(node):
        variables.decline("requires_grad_() comes after a use of this input. Call it first, or on x.detach()")
    argument = node.meta["grapharg"]
    real = argument.example
    promoted = real.detach().requires_grad_()
    contexts = tx.output.tracing_context.tensor_to_context
    if real in contexts:
        contexts[promoted] = contexts[real]
    argument._example, argument.example_strong_ref = torch.utils.weak.TensorWeakRef(promoted), promoted
    node.meta["example_value"].requires_grad_()
    tensor = tx.output.input_source_to_var[argument.source]
    tensor.requires_grad = True
    boundary.before(tx, _require_grad, tensor)


def _parameter(call: calls.Call) -> Variable | None:
    data: Variable = call.args[0] if call.args else call.kwargs.get("data")
    if not tensors.is_tensor(data) or data.python_type() not in (torch.Tensor, torch.nn.Parameter):
        return None
    return make(call.tx, data, requires_grad=_flag(call, 1), parameter=True)


def _set_flag(call: calls.Call) -> Variable | None:
    target, name, value = call.args
    if not tensors.is_tensor(target) or name.as_python_constant() != "requires_grad":
        return None
    done = _requires_grad_(dataclasses.replace(call, args=[target, value]))
    return None if done is None else variables.constant(None)


def _legacy_variable(data: torch.Tensor, requires_grad: bool = False) -> torch.Tensor:
    return data.detach().requires_grad_() if requires_grad else data.detach()


def _attribute(stock: Any, tensor: Variable, args: Any, kwargs: Any) -> Variable:
    tx, name = args
    if name in _OF_A_LEAF and tensor.as_proxy().node in tracing.notes(tx, Made).nodes:
        return variables.constant(_OF_A_LEAF[name])
    return stock(*args, **kwargs)


@shared
def install() -> Iterator[Undo]:
    def factory(stock: Any, function: Variable, args: Any, kwargs: Any) -> Variable:
        def describe(tx: Tracer, args: Any, kwargs: Any) -> tuple[Tracer, Any, dict[str, Variable]]:
            return tx, args, dict(kwargs)

        tx, positional, named = describe(*args, **kwargs)
        flag = named.pop("requires_grad", None)
        if flag is None or not flag.as_python_constant() or not inspect.isbuiltin(function.value):
            return stock(*args, **kwargs)
        return make(tx, stock(tx, positional, named))

    yield boundary.install()
    yield nodes.install()
    yield tensors.wrap_attributes(_attribute)
    yield wrap(torch._dynamo.variables.TorchInGraphFunctionVariable, "call_function", factory)
    yield tensors.intercept_method("requires_grad_", _requires_grad_)
    yield calls.intercept(torch.nn.Parameter, _parameter)
    yield calls.intercept(setattr, _set_flag)
    yield calls.redirect(torch.autograd.Variable, _legacy_variable)
