"""Values as they were at one moment of a trace, to be rebuilt on every call of the compiled code."""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from . import guards, nodes, objects, tracing, variables
from .variables import Tracer, Variable

Run = dict[Any, Any]
"""The state of one call of the compiled code: the value of each slot, and the results of the effects."""

SNAPSHOT = "polyfills_snapshot"
"""Marks the nodes that only copy a tensor for an effect."""


@dataclass
class Recipe:
    make: Callable[[Run], Any]
    """Outlives the compile, so it holds no variable."""
    operands: dict[object, Variable] = field(default_factory=dict)
    """The slots that `make` reads, and what the compiled code puts there."""
    shared: tuple[Any, ...] = ()
    """The objects that are passed as they are, and so must not change while the graph runs."""
    needs_effects: bool = False
    """Whether `make` reads the result of an effect."""


def fixed(value: Any) -> Recipe:
    return Recipe(lambda run: value)


def operand(variable: Variable, *shared: Any) -> Recipe:
    """The variable's own object, not a snapshot."""
    slot = object()
    return Recipe(lambda run: run[slot], {slot: variable}, shared)


def call(function: Callable[..., Any], /, *args: Recipe, **kwargs: Recipe) -> Recipe:
    makers, named = [arg.make for arg in args], {name: arg.make for name, arg in kwargs.items()}
    parts = [*args, *kwargs.values()]

    def make(run: Run) -> Any:
        keywords = {name: make(run) for name, make in named.items()} if named else named
        return function(*[make(run) for make in makers], **keywords)

    return Recipe(
        make,
        {slot: variable for part in parts for slot, variable in part.operands.items()},
        tuple(item for part in parts for item in part.shared),
        any(part.needs_effects for part in parts),
    )


def of_call(tx: Tracer, function: Callable[..., Any], args: Any, kwargs: Any = None) -> Recipe:
    """A call on snapshots of the arguments."""
    named = {name: snapshot(tx, arg) for name, arg in (kwargs or {}).items()}
    return call(function, *[snapshot(tx, arg) for arg in args], **named)


def snapshot(tx: Tracer, variable: Variable) -> Recipe:
    """The variable's present value, whatever the rest of the frame does to it."""
    from .later import Later

    kinds = torch._dynamo.variables
    if objects.is_lazy(variable) and _can_share(tx, value := objects.behind(variable)):
        guards.install(variable.source, "TYPE_MATCH")
        return operand(variable, value)
    if (number := field_of(variable)) is not None:
        return call(number[0].format, operand(number[1]))
    variable = variable.realize()
    if isinstance(variable, Later):
        return variable.recipe
    if isinstance(variable, (kinds.SymNodeVariable, kinds.UnspecializedPythonVariable)):
        return operand(variable)
    if isinstance(variable, kinds.NumpyNdarrayVariable):
        copied = variables.emit(tx, torch.clone, [variable])
        copied.as_proxy().node.meta[SNAPSHOT] = True
        return call(torch.Tensor.numpy, operand(copied))
    if isinstance(variable, kinds.TensorVariable):
        return _tensor(tx, variable)
    if isinstance(variable, kinds.misc.StringFormatVariable):
        return _formatted(tx, variable)
    if isinstance(variable, kinds.ConstantVariable):
        return fixed(variable.as_python_constant())
    if (value := objects.tracked(tx, variable)) is not objects.UNKNOWN and _can_share(tx, value):
        return operand(variable, value)
    return _structure(tx, variable, value)


def field_of(variable: Variable) -> tuple[str, Variable] | None:
    """The format and the number of an f-string's symbolic field. Realising it would fix the number."""
    waiting = getattr(vars(variable).get("_cache"), "value", None)
    if type(waiting).__name__ != "LazySymNodeFormatString":
        return None
    return waiting.fmt_var.as_python_constant(), waiting.sym_node_var  # type: ignore[union-attr]


def kind_of(variable: Variable) -> type:
    """The value's type, or `object` if the trace does not know it. Nothing gets guarded or fixed."""
    if objects.is_lazy(variable):
        return type(objects.behind(variable))
    if field_of(variable) or type(variable).__name__ == "StringFormatVariable":
        return str
    if "recipe" in vars(variable):
        return variable.kind or object
    try:
        return vars(variable.realize()).get("exc_type") or variable.python_type()
    except NotImplementedError:
        return object


class _Formats(dict[int, Any]):
    """By the id of an f-string: itself, the last node before it, and its tensors as they were."""


def note_format(stock: Any, text: Variable, args: Any, kwargs: Any) -> None:
    """Wraps the constructor of Dynamo's f-strings, which keep their tensors and not the tensors' values."""
    stock(*args, **kwargs)
    fields = [field.unwrap() for field in (*text.sym_args, *text.sym_kwargs.values())]
    tx = tracing.current()
    if tx is not None and any(map(_is_tensor, fields)):
        then = {
            id(field): (field.clone(), nodes.writes(tx, variables.example(field)))
            for field in fields
            if _is_tensor(field)
        }
        last = next(iter(reversed(tx.output.graph.nodes)), None)
        tracing.notes(tx, _Formats)[id(text)] = text, last, then


def _is_tensor(variable: Variable) -> bool:
    return type(variable) is torch._dynamo.variables.TensorVariable


def _formatted(tx: Tracer, text: Variable) -> Recipe:
    _, last, then = tracing.notes(tx, _Formats).get(id(text), (text, None, {}))

    def as_then(field: Variable) -> Recipe:
        old, version = then.get(id(field.unwrap()), (None, 0))
        if old is None or nodes.writes(tx, variables.example(old)) == version:
            return snapshot(tx, field)
        if last.graph is not tx.output.graph:
            variables.decline(
                "a tensor is updated between its f-string and this use of the text. Use it at once."
            )
        after = last.next
        while after.op == "placeholder":
            after = after.next
        with last.graph.inserting_before(after):
            return snapshot(tx, old)

    named = {name: as_then(field) for name, field in text.sym_kwargs.items()}
    return call(text.format_string.format, *map(as_then, text.sym_args), **named)


def _can_share(tx: Tracer, value: Any) -> bool:
    """Effects run before Dynamo replays the frame's writes, but after the graph has updated its tensors."""
    if (
        isinstance(value, (torch.Tensor, list, tuple, dict, collections.deque))
        or type(value).__module__ == "numpy"
    ):
        if any(
            isinstance(item, torch.Tensor) or type(item).__module__ == "numpy"
            for item in objects.reach([value])
        ):
            return False
    return not objects.changed(tx, [value])


def _structure(tx: Tracer, variable: Variable, value: Any) -> Recipe:
    kinds = torch._dynamo.variables
    kind = kind_of(variable)
    if kind in (dict, collections.OrderedDict):
        return call(kind, snapshot(tx, variables.inline(tx, _pairs, [variable])))
    if kind is collections.Counter:
        return call(kind, call(dict, snapshot(tx, variables.inline(tx, _pairs, [variable]))))
    if kind is collections.deque:
        members = snapshot(tx, variables.inline(tx, _members, [variable]))
        return call(kind, members, snapshot(tx, variables.attribute(tx, variable, "maxlen")))
    if kind in (set, frozenset):
        return call(kind, snapshot(tx, variables.inline(tx, _members, [variable])))
    if kind in (list, tuple, torch.Size) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        pack = getattr(kind, "_make", kind)
        items = variables.inline(tx, _members, [variable]).items
        return of_call(tx, lambda *members: pack(members), items)
    if issubclass(kind, BaseException):
        made: Variable = getattr(variable, "exc_vt", variable)
        return of_call(tx, functools.partial(_exception, kind), made.args)
    if isinstance(variable, kinds.UserDefinedObjectVariable) and type(variable).__name__.startswith(
        ("UserDefinedObject", "FrozenData")
    ):
        return _instance(tx, variable, kind, value)
    if variable.is_python_constant() and not isinstance(variable, kinds.UserDefinedObjectVariable):
        return fixed(variable.as_python_constant())
    if variable.source is not None and not objects.changed(tx, [value]):
        return operand(variable, value)
    variables.decline(f"this {kind.__name__} cannot be kept as it is now for a side effect. Pass its parts.")


def _pairs(mapping: Any) -> Any:
    return [(key, value) for key, value in mapping.items()]


def _members(collection: Any) -> Any:
    return [*collection]


def _exception(kind: type[BaseException], *args: Any) -> BaseException:
    return kind.__new__(kind, *args)


def _instance(tx: Tracer, variable: Variable, kind: type, value: Any) -> Recipe:
    """A copy with the attributes that the trace has set so far."""
    written = objects.stores(tx, variable)
    if value is objects.UNKNOWN and variable.source is None and written:
        blank = call(object.__new__, fixed(kind))
    elif value is objects.UNKNOWN and variable.source is None:
        return fixed(variable.value)
    else:
        kept = [item for name, item in getattr(value, "__dict__", {}).items() if name not in written]
        if objects.changed(tx, kept):
            variables.decline(
                f"a part of this {kind.__name__} was changed earlier in the call. Pass that part."
            )
        blank = call(copy.copy, operand(variable, *kept))
    return call(_filled, blank, **{name: snapshot(tx, item) for name, item in written.items()})


def _filled(instance: Any, /, **fields: Any) -> Any:
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance


def _tensor(tx: Tracer, variable: Variable) -> Recipe:
    example = variables.example(variable)
    if torch._C._functorch.is_functorch_wrapped_tensor(example):
        variables.decline(
            "a tensor cannot leave a torch.func transform for a side effect. Return it instead."
        )
    # Detached, so that the backward graph stays as it is without the effect.
    copied = variables.inline(tx, _copy, [variable])
    for node in (copied.as_proxy().node, copied.as_proxy().node.prev):
        node.meta[SNAPSHOT] = True
    producer = example.grad_fn and type(example.grad_fn).__name__
    if (
        variable.source is not None
        and isinstance(real := _input(tx, variable), torch.Tensor)
        and not nodes.writes(tx, example)
    ):
        producer = real.grad_fn and type(real.grad_fn).__name__
    is_parameter = variable.python_type() is torch.nn.Parameter
    return call(_dressed, operand(copied), *map(fixed, (example.requires_grad, producer, is_parameter)))


def _input(tx: Tracer, variable: Variable) -> Any:
    return getattr(variable.as_proxy().node.meta.get("grapharg"), "example", None)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()


def _dressed(
    tensor: torch.Tensor, requires_grad: bool, producer: str | None, is_parameter: bool
) -> torch.Tensor:
    """The copy, made to print as the original does."""
    if tensor.is_cuda:
        tensor = tensor.clone()  # The next replay of a CUDA graph overwrites its outputs.
    if is_parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    if not requires_grad or tensor.is_inference():
        return tensor
    with torch.enable_grad():
        tensor = tensor.detach().requires_grad_()
        return _named(producer).apply(tensor) if producer else tensor


@functools.cache
def _named(producer: str) -> Any:
    class Snapshot(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach()

    Snapshot._backward_cls.__name__ = producer
    return Snapshot
