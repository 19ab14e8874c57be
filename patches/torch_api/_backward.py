"""Runs the user's own Python hooks in the middle of a compiled backward pass. Imported at first use.

Each call of the region makes a carrier tensor and loads the hook onto it once the graph has run. The
backward graph saves the carrier and hands it to an operator, together with the gradients.
"""

from __future__ import annotations

import collections
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.hooks import BackwardHook, RemovableHandle

from dynamo_polyfills.hooks import boundary, calls, nodes, tensors, tracing, variables
from dynamo_polyfills.hooks.operators import define
from dynamo_polyfills.hooks.stand_ins import StandIn
from dynamo_polyfills.hooks.variables import Tracer, Variable

from ._leaves import Made
from ._operators import carrier, emit_opaque, load, unload
from .retain_grad import Retained

Gradients = Sequence["torch.Tensor | None"]


def _run(hook: torch.Tensor, grads: list[torch.Tensor], places: list[int], count: int) -> list[torch.Tensor]:
    # Copies, because a hook may keep or change what it gets and the graph reuses its buffers.
    given = {place: grad.clone() for place, grad in zip(places, grads, strict=True)}
    results = unload(hook)(tuple(given.get(place) for place in range(count)))
    for place, grad in zip(places, grads, strict=True):
        new = results[place]
        if new is not None and (new.shape, new.dtype, new.device) != (grad.shape, grad.dtype, grad.device):
            raise RuntimeError("a hook has changed the size, type or device of a gradient")
    return [
        torch.zeros_like(grad, memory_format=torch.contiguous_format)
        if results[place] is None
        else results[place].detach().clone(memory_format=torch.contiguous_format)
        for place, grad in zip(places, grads, strict=True)
    ]


_run_hook = define(
    "run_hook(Tensor hook, Tensor[] grads, int[] places, int count) -> Tensor[]",
    _run,
    lambda hook, grads, places, count: [grad.new_empty(grad.shape) for grad in grads],
    pure=False,
)


def _through(hook: torch.Tensor, grads: Gradients) -> Gradients:
    present = {place: grad for place, grad in enumerate(grads) if grad is not None}
    results = iter(_run_hook(hook, list(present.values()), list(present), len(grads)) if present else ())
    return [None if grad is None else next(results) for grad in grads]


@torch.fx.node.has_side_effect
def add_hook(tensor: torch.Tensor, hook: torch.Tensor) -> None:
    tensor.register_hook(lambda grad: _through(hook, [grad])[0])


@torch.fx.node.has_side_effect
def add_last_hook(tensor: torch.Tensor, hook: torch.Tensor) -> None:
    """Sees the gradient after all the tensor's own hooks, as `retain_grad` does."""
    place = tensor.output_nr
    tensor.grad_fn.register_prehook(
        lambda grads: (*grads[:place], *_through(hook, [grads[place]]), *grads[place + 1 :])
    )


class _Gate(torch.autograd.Function):
    """Collects the gradients of a module's inputs, or of its outputs."""

    @staticmethod
    def forward(
        ctx: Any, hook: torch.Tensor, at_inputs: bool, *values: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.hook = hook
        ctx.set_materialize_grads(at_inputs)  # Eager gives zeros for an unused input, None for an output.
        results = tuple(value.view_as(value) for value in values)
        ctx.mark_non_differentiable(*(r for r, v in zip(results, values, strict=True) if not v.requires_grad))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[Any, ...]:
        return None, None, *_through(ctx.hook, grads)


def gate(hook: torch.Tensor, at_inputs: bool, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return _Gate.apply(hook, at_inputs, *values)


def _new_carrier(tx: Tracer) -> Variable:
    boundary.require_top_level(tx, "a backward hook")
    return boundary.before(tx, _idle_carrier, example=carrier())


def _idle_carrier() -> torch.Tensor:
    return carrier(_TensorHook())


class _TensorHook:
    def __init__(self) -> None:
        self.hooks: collections.OrderedDict[int, Any] = collections.OrderedDict()
        self.handle = RemovableHandle(self.hooks)

    def __call__(self, grads: Gradients) -> Gradients:
        results = [hook(*grads) for hook in list(self.hooks.values())]
        return results if results and results[0] is not None else grads


def _attach(hook: torch.Tensor, function: Callable[..., Any]) -> None:
    unload(hook).hooks[unload(hook).handle.id] = function


def _handle_of(hook: torch.Tensor) -> RemovableHandle:
    return unload(hook).handle


class _Handle(StandIn):
    kind = RemovableHandle

    def __init__(self, hook: Variable, cancel: Callable[[], None]) -> None:
        super().__init__()
        self.hook, self.cancel = hook, cancel

    def recipe(self) -> tuple[Callable[..., Any], list[Variable]]:
        return _handle_of, [self.hook]

    def do_remove(self, tx: Tracer) -> None:
        self.cancel()


def _check_outputs(tx: Tracer, tensor: Variable) -> None:
    """AOTAutograd rebuilds an output that is a view from its base, so its gradient would miss the hook."""
    fake = variables.example(tensor)

    def test(outputs: list[torch.fx.Node]) -> None:
        def aliases(among: list[torch.fx.Node]) -> int:
            return sum(tensors.share_storage(fake, node.meta.get("example_value")) for node in among)

        if aliases(outputs) and aliases(outputs) + aliases(tensors.graph_inputs(tx)) > 1:
            variables.decline("a hooked view leaves the region beside another view of its data. Clone it")

    if fake._is_view():
        boundary.check(tx, test)


def register_hook(call: calls.Call) -> Variable | None:
    tx, (tensor, function) = call.tx, (*call.args, *call.kwargs.values())
    if tensor.source is not None or not variables.example(tensor).requires_grad:
        return None
    node = tensors.input_node(tx, tensor)
    if node and node not in tracing.notes(tx, Made).nodes:  # The hook has to stay on it after this call.
        return tx.output.input_source_to_var[node.meta["grapharg"].source].call_method(
            tx, call.function, [function], {}
        )
    hook = _new_carrier(tx)
    emit_opaque(tx, add_hook, tensor, hook)
    _check_outputs(tx, tensor)
    return _Handle(hook, boundary.after(tx, _attach, hook, function))


def _retain(hook: torch.Tensor, tensor: torch.Tensor) -> None:
    """Torch retains what comes from outside the region. The hook replaces that with the whole gradient."""
    reference, version = weakref.ref(tensor), tensor._version
    earlier: list[Any] = []

    def remember(grad: Any) -> None:
        earlier[:] = [getattr(reference(), "grad", None)]

    def accumulate(grads: Any) -> Gradients:
        # After a change in place, the gradient to keep is that of the new values.
        if (owner := reference()) is not None and owner._version == version:
            so_far = earlier.pop() if earlier else owner.grad
            owner.grad = grads[0] if so_far is None else so_far + grads[0]
        return grads

    tensor.retain_grad()
    tensor.register_hook(remember)
    load(hook, accumulate)


def _retain_grad(tensor: torch.Tensor) -> None:
    tensor.retain_grad()


def retain_grad(call: calls.Call) -> Variable:
    tx, tensor = call.tx, call.args[0]
    fake, node = variables.example(tensor), tensor.as_proxy().node
    if not fake.requires_grad:
        variables.throw(tx, RuntimeError, "can't retain_grad on Tensor that has requires_grad=False")
    boundary.require_top_level(tx, "retain_grad")
    retained = tracing.notes(tx, Retained)
    is_retained = id(fake) in retained
    if not fake.is_leaf:
        retained[id(fake)] = fake
    if tensors.input_node(tx, tensor):
        _retain_input(tx, tensor)
        return variables.constant(None)
    if not is_retained:
        hook = _new_carrier(tx)
        emit_opaque(tx, add_last_hook, tensor, hook)
        added = tensors.last_node(node.graph)
        # The gradient that eager keeps is that of the tensor after all changes in place.
        boundary.check(tx, lambda outputs: added.graph.find_nodes(op="output")[0].prepend(added))
        _check_outputs(tx, tensor)
        boundary.after(tx, _retain, hook, tensor)
    return variables.constant(None)


def _retain_input(tx: Tracer, tensor: Variable) -> None:
    fake = variables.example(tensor)
    before = nodes.writes(tx, fake)

    def test(outputs: list[torch.fx.Node]) -> None:
        if nodes.writes(tx, fake) != before:
            variables.decline("an input is changed in place after retain_grad(). Change a clone instead")

    boundary.check(tx, test)
    boundary.after(tx, _retain_grad, tensor)


class _Wiring(BackwardHook):
    """Torch's own bookkeeping for module hooks. Its closures go onto carriers instead of nodes."""

    def _apply_on_tensors(self, register: Any, args: Any) -> tuple[Any, list[int] | None]:
        hook, places = self.sides.pop(0)
        if hook is None:
            return args, None

        def capture(closure: Callable[..., Any]) -> None:
            load(hook, lambda grads: closure(grads, grads) or grads)

        register(types.SimpleNamespace(register_hook=capture))
        return args, list(places)

    sides: list[Any]


def _wire(module: Any, hooks: Any, pre_hooks: Any, *sides: Any) -> None:
    wiring = _Wiring(module, hooks, pre_hooks)
    wiring.sides = [sides[0:2], sides[3:5]]
    wiring.setup_input_hook((None,) * sides[2])
    wiring.setup_output_hook((None,) * sides[5])


class ModuleHooks(StandIn):
    kind = BackwardHook

    def __init__(self, *args: Variable) -> None:
        super().__init__()
        self.arguments = list(args)

    def as_python_constant(self) -> Any:
        return self  # `Module.__call__` tests its truth, which older releases can do for constants only.

    def _gated(self, tx: Tracer, values: Variable, at_inputs: bool = False) -> Variable:
        items = [item.realize() for item in values.items]
        places = tuple(place for place, item in enumerate(items) if tensors.is_tensor(item))
        hook = variables.constant(None)
        if torch.is_grad_enabled() and any(variables.example(items[place]).requires_grad for place in places):
            hook = _new_carrier(tx)
            gated = emit_opaque(
                tx, gate, hook, variables.constant(at_inputs), *(items[place] for place in places)
            )
            for place, item in zip(places, gated.items, strict=True):
                items[place] = item
                _check_outputs(tx, item)
            kind = values.python_type()
            values = torch._dynamo.variables.TupleVariable(items)
            if kind is not tuple:
                values = variables.build(tx, kind, variables.pin(tx, kind)).call_function(tx, items, {})
        self.arguments += [hook, variables.constant(places), variables.constant(len(items))]
        return values

    def do_setup_input_hook(self, tx: Tracer, args: Variable) -> Variable:
        return self._gated(tx, args, at_inputs=True)

    def do_setup_output_hook(self, tx: Tracer, result: Variable) -> Variable:
        if issubclass(result.python_type(), tuple):
            result = self._gated(tx, result)
        else:
            result = self._gated(tx, torch._dynamo.variables.TupleVariable([result])).items[0]
        boundary.after(tx, _wire, *self.arguments)
        return result
