"""`try: weight @ x` with `except RuntimeError` fails the compile instead of entering the handler.

Fake tensors often raise another class and text than real ones, so a real call on blank tensors decides.
"""

from __future__ import annotations

import dis
import logging
import types
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import tracing, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from ._tracing import call, is_a, kind_of

ID = "python.caught_errors"


def _protected_code(tx: Tracer) -> list[types.CodeType]:
    """The functions on the traced stack that may catch an exception from here."""
    found = []
    for frame in tracing.stack(tx):
        handlers = tracing.handlers(frame)
        if "except" in handlers or ("with" in handlers and "suppress" in frame.f_code.co_names):
            found.append(frame.f_code)
    return found


def _reads_the_error(code: types.CodeType) -> bool:
    """`except ... as error` ends by deleting the name."""
    deletes = any(each.opname in ("DELETE_FAST", "DELETE_DEREF") for each in dis.get_instructions(code))
    return deletes or bool({"exc_info", "exception", "format_exc", "print_exc"} & set(code.co_names))


class _Rehearsal:
    """Blank real arguments for a node, with the sizes of this trace."""

    def __init__(self) -> None:
        self.sizes: list[Any] = []

    def number(self, size: Any) -> Any:
        if not isinstance(size, (torch.SymInt, torch.SymFloat, torch.SymBool)):
            return size
        if not size.node.has_hint():
            raise LookupError
        self.sizes.append(size)
        return size.node.hint

    def argument(self, node: torch.fx.Node) -> Any:
        fake = node.meta["example_value"]
        if not isinstance(fake, torch.Tensor):
            return torch.utils._pytree.tree_map(self.number, fake)
        if not isinstance(fake, torch._subclasses.FakeTensor) or fake.layout is not torch.strided:
            raise LookupError
        shape, strides = ([self.number(size) for size in sizes] for sizes in (fake.shape, fake.stride()))
        extent = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        real = torch.zeros(extent, dtype=fake.dtype, device=fake.device).as_strided(shape, strides).detach()
        if fake.requires_grad and not fake.is_leaf:
            return real.copy_(real.clone().requires_grad_())
        return real.requires_grad_(fake.requires_grad)

    def error(self, op: str, target: Any, inputs: Any) -> Exception | None:
        try:
            args, kwargs = torch.fx.node.map_arg(inputs, self.argument)
        except (LookupError, RuntimeError):
            return None
        try:
            getattr(args[0], target)(*args[1:], **kwargs) if op == "call_method" else target(*args, **kwargs)
        except Exception as error:
            return error if type(error).__module__ == "builtins" else None
        return None


def _is_torchs_own(node: torch.fx.Node) -> bool:
    """Other code may have side effects, which a rehearsal would make happen."""
    home = getattr(node.target, "__module__", None) or ""
    foreign = home.startswith("torch._ops") and not home.endswith(".aten")
    return node.op == "call_method" or (
        home.split(".")[0] in ("torch", "_operator") and not foreign and "distributed" not in home
    )


def _fake_value(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
    node, tx = args[:2]
    inputs = node.args, node.kwargs
    errors = torch._dynamo.exc
    try:
        return stock(*args, **kwargs)
    except (errors.TorchRuntimeError, errors.ObservedException, IndexError) as failure:
        rehearsal, handlers = _Rehearsal(), _protected_code(tx)
        error = rehearsal.error(node.op, node.target, inputs) if handlers and _is_torchs_own(node) else None
        reads = any(map(_reads_the_error, handlers))
        if error is None:
            raise
        if isinstance(failure, errors.ObservedException):
            if type(error) is RuntimeError and not reads:
                raise
            errors.handle_observed_exception(tx)
    # The failed check has guarded its own condition. The error's text holds the sizes themselves.
    for size in rehearsal.sizes if reads else ():
        torch.fx.experimental.symbolic_shapes.guard_scalar(size)
    if not node._erased:
        node.graph.erase_node(node)
    activity.fired(ID)
    variables.throw(tx, type(error), *error.args)


def _attribute(stock: Any, tx: Tracer, args: Any, kwargs: Any) -> None:
    """A missing attribute of a tensor crashes stock torch."""
    owner, name = tx.stack[-1], getattr(args[0], "argval", args[0])
    if not hasattr(torch.Tensor, name) and _may_lack_attributes(owner) and _protected_code(tx):
        if not call(tx, hasattr, owner, variables.constant(name)).as_python_constant():
            activity.fired(ID)
            variables.throw(tx, AttributeError, _no_attribute(owner.realize(), name))
    return stock(*args, **kwargs)


def _may_lack_attributes(owner: Any) -> bool:
    owner = owner.unwrap()
    value = vars(owner._cache).get("value") if is_a(owner, "LazyVariableTracker") else None
    if type(owner).__name__ != "TensorVariable":
        return type(value) in (torch.Tensor, torch.nn.Parameter)
    # `x.contiguous()` may be `x` itself, with attributes that Dynamo no longer connects with it.
    return owner.source is not None or _is_fresh(owner.as_proxy().node)


def _is_fresh(node: torch.fx.Node) -> bool:
    fake = node.meta["example_value"]
    others = [other.meta.get("example_value") for other in node.all_input_nodes]
    return not any(isinstance(other, torch.Tensor) and torch._C._is_alias_of(fake, other) for other in others)


def _no_attribute(owner: Any, name: str) -> str:
    return f"'{(kind_of(owner) or torch.Tensor).__name__}' object has no attribute '{name}'"


def _size(stock: Any, tensor: Any, args: Any, kwargs: Any) -> Any:
    """`size` and `stride` are answered without a graph node."""
    try:
        return stock(*args, **kwargs)
    except IndexError:
        tx = tracing.current().output.current_tx
        name, dim = [*args, *kwargs.values()][:2]
        if not _protected_code(tx):
            raise
    try:
        getattr(torch.empty([0] * tensor.ndim, device="cpu"), name)(variables.known(dim))
    except IndexError as error:
        variables.throw(tx, IndexError, *error.args)


def _is_news(record: logging.LogRecord) -> bool:
    """Fake tensors log a traceback for each error, which a program that handles it should not see."""
    if not str(record.msg).startswith("failed while attempting to run meta"):
        return True
    root = tracing.current()
    return root is None or not _protected_code(root.output.current_tx)


def apply() -> Iterator[Undo]:
    log = logging.getLogger("torch._subclasses.fake_tensor")
    log.addFilter(_is_news)
    yield lambda: log.removeFilter(_is_news)
    dynamo = torch._dynamo
    yield wrap(dynamo.variables.builder, "get_fake_value", _fake_value)
    yield wrap(dynamo.variables.TensorVariable, "_method_size_stride", _size)
    yield wrap(dynamo.symbolic_convert.InstructionTranslatorBase, "_load_attr", _attribute)


def probe() -> None:
    def fn(x: torch.Tensor) -> torch.Tensor:
        try:
            return x.sum(dim=1)
        except IndexError:
            return x.sum()

    assert_compiles(fn, (torch.ones(2),))


PATCH = Patch(
    id=ID,
    summary="`except` catches shape errors of operators and missing attributes of tensors",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
