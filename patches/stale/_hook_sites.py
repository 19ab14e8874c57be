"""Calls a module's backward hooks from the backward graph, as ordinary Python on the real gradients."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from dynamo_polyfills.hooks import queries, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _guards

Gradients = tuple["torch.Tensor | None", ...]

_sites: weakref.WeakValueDictionary[int, _Site] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class _Site:
    """One call of a module in a graph, with the hooks that it had then."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module = weakref.ref(module)
        self.hooks, _ = module._get_backward_hooks()
        self.pre_hooks = module._get_backward_pre_hooks()
        self.output_gradients: Gradients | None = None

    def at_outputs(self, gradients: Gradients, idle_inputs: int) -> Gradients:
        for hook in self.pre_hooks:
            gradients = _replaced(gradients, hook(self.module(), gradients), "pre hook")
        if idle_inputs < 0:
            self.output_gradients = gradients if self.hooks else None
            return gradients
        for hook in self.hooks:  # No input takes a gradient, so this is the only moment to call them.
            result = hook(self.module(), (None,) * idle_inputs, gradients)
            if result is not None and any(gradient is not None for gradient in result):
                raise RuntimeError("no input of the module requires grad, but its backward hook returned one")
        return gradients

    def at_inputs(self, gradients: Gradients) -> Gradients:
        outputs, self.output_gradients = self.output_gradients, None
        for hook in self.hooks if outputs is not None else ():
            gradients = _replaced(gradients, hook(self.module(), gradients, outputs), "hook")
        return gradients


def _replaced(gradients: Gradients, result: Any, what: str) -> Gradients:
    if result is not None and len(result) != len(gradients):
        raise RuntimeError(f"a backward {what} returned {len(result)} gradients in place of {len(gradients)}")
    return gradients if result is None else tuple(result)


@torch.library.custom_op(
    "dynamo_polyfills::backward_hooks",
    mutates_args=(),
    schema="(Tensor[] given, int[] slots, int[] spec) -> Tensor[]",
)
def _run_hooks(
    given: Sequence[torch.Tensor], slots: Sequence[int], spec: Sequence[int]
) -> list[torch.Tensor]:
    number, at_outputs, count, idle_inputs = spec
    site, by_slot = _sites[number], dict(zip(slots, given, strict=True))
    gradients = tuple(map(by_slot.get, range(count)))
    gradients = site.at_outputs(gradients, idle_inputs) if at_outputs else site.at_inputs(gradients)
    return [
        torch.zeros_like(old) if (new := gradients[slot]) is None else torch.empty_like(old).copy_(new)
        for slot, old in by_slot.items()
    ]


_run_hooks.register_fake(lambda given, slots, spec: [torch.empty_like(gradient) for gradient in given])


class _Tap(torch.autograd.Function):
    """The identity, whose gradients pass through the hooks."""

    @staticmethod
    def forward(ctx: Any, slots: list[int], spec: list[int], *tensors: torch.Tensor) -> Any:
        ctx.slots, ctx.spec = slots, spec
        # As in eager mode, a hook sees None for an unused output and zeros for an unused input.
        ctx.set_materialize_grads(not spec[1])
        ctx.mark_non_differentiable(*[tensor for tensor in tensors if not tensor.requires_grad])
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        # A backend may reuse a gradient's memory, and a hook may keep what it is given.
        given = {s: g.clone() for s, g in zip(ctx.slots, gradients, strict=True) if g is not None}
        results = _run_hooks(list(given.values()), list(given), ctx.spec) if given else []
        return None, None, *map(dict(zip(given, results, strict=True)).get, ctx.slots)


def _tap(slots: list[int], spec: list[int], *tensors: torch.Tensor) -> Any:
    return _Tap.apply(slots, spec, *tensors)


def _hook_handles(module: weakref.ref[torch.nn.Module]) -> Any:
    shared, own = torch.nn.modules.module, module()
    tables = (shared._global_backward_hooks, shared._global_backward_pre_hooks)
    return own is not None and [
        list(table) for table in (*tables, own._backward_hooks, own._backward_pre_hooks)
    ]


class _Traced(torch._dynamo.variables.UserDefinedObjectVariable):
    """Stands for the `BackwardHook` of one call."""

    def __init__(self, number: int) -> None:
        super().__init__(object.__new__(torch.utils.hooks.BackwardHook))
        self.number = number
        self.idle_inputs = -1
        """How many inputs the module has if none of them requires grad, else -1."""

    def var_getattr(self, tx: Tracer, name: str) -> Variable:
        return torch._dynamo.variables.LambdaVariable(lambda values: self._attach(tx, name, values.realize()))

    tp_getattro_impl = getattro_impl = var_getattr

    def _attach(self, tx: Tracer, method: str, values: Variable) -> Variable:
        kinds, at_outputs = torch._dynamo.variables, method == "setup_output_hook"
        is_tuple = issubclass(values.python_type(), tuple)
        items = [item.realize() for item in values.unpack_var_sequence(tx)] if is_tuple else [values]
        slots = [i for i, item in enumerate(items) if isinstance(item, kinds.TensorVariable)]
        if not any(items[slot].requires_grad for slot in slots) or not torch.is_grad_enabled():
            self.idle_inputs = len(items)
            return values
        spec = [self.number, int(at_outputs), len(items), self.idle_inputs]
        tensors = [items[slot] for slot in slots]
        tapped = variables.emit(tx, _tap, [variables.build(tx, slots), variables.build(tx, spec), *tensors])
        for slot, tensor in zip(slots, tapped.items, strict=True):
            items[slot] = tensor
        if not is_tuple:
            return items[0]
        if values.python_type() is tuple:
            return kinds.TupleVariable(items)
        return variables.build(
            tx, values.python_type(), variables.pin(tx, values.python_type())
        ).call_function(tx, items, {})


def trace(tx: Tracer, module: Variable) -> Variable:
    number, site = next(_numbers), _Site(module.value)
    _sites[number] = site
    variables.pin(tx, site)
    _guards.install(module.source, "ID_MATCH")
    queries.guard(tx, _hook_handles, site.module)
    return _Traced(number)
