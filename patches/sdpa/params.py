"""`can_use_flash_attention(SDPAParams(...))` stops a trace before 2.14, and goes stale on every release.

Torch's own check runs at trace time on the fake tensors, where it guards the sizes that it reads. Neither
the check nor the object enters the graph: with `allow_in_graph` they would bypass the AOTAutograd cache.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.backends import cuda

from dynamo_polyfills import releases
from dynamo_polyfills.hooks import calls, guards, queries, tensors, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles, assert_scenario

from ._flags import attention_flags

_TENSORS = ("query", "key", "value", "attn_mask")
_SCALARS = ("dropout", "is_causal", "enable_gqa")
_CHECKS = (
    (cuda, "can_use_flash_attention"),
    (cuda, "can_use_efficient_attention"),
    (cuda, "can_use_cudnn_attention"),
    (torch._C, "_can_use_flash_attention"),
    (torch._C, "_can_use_mem_efficient_attention"),
    (torch._C, "_can_use_cudnn_attention"),
)
_GUESSES = ("guard_or_false", "guard_or_true", "guard_size_oblivious", "statically_known_true")
"""How torch's check asks about a symbolic size when it would rather have a default than an error."""
_ALIGNMENT = 16


def _stand_in(variable: Variable) -> Any:
    """What torch's check is given for an argument: a fake tensor, or a Python value."""
    from ._params_variable import Params

    if isinstance(variable, Params):
        return cuda.SDPAParams(*map(_stand_in, variable.fields.values()))
    if isinstance(variable, torch._dynamo.variables.TensorVariable):
        return variables.example(variable)
    try:
        return variables.known(variable)
    except NotImplementedError:
        variables.decline(f"an attention check was given {variable}, which is no tensor, number or None.")


def _record(tx: Tracer, args: list[Variable]) -> Variable:
    from ._params_variable import Params

    try:
        converted = cuda.SDPAParams(*map(_stand_in, args))
    except TypeError as error:
        variables.throw(tx, TypeError, *error.args)
    fields = dict(zip(_TENSORS, args, strict=False))
    fields.update({name: variables.constant(getattr(converted, name)) for name in _SCALARS})
    return Params(cuda.SDPAParams, "torch._C._SDPAParams", fields)


def _construct(call: calls.Call) -> Variable | None:
    return None if call.kwargs else _record(call.tx, call.args)


def _receive(wrapped: Any, instance: Any, args: Any, kwargs: Any) -> Variable:
    tx, params, source = args
    fields = [
        variables.build(tx, getattr(params, name), torch._dynamo.source.AttrSource(source, name))
        for name in (*_TENSORS, *_SCALARS)
    ]
    return _record(tx, fields)


@contextlib.contextmanager
def _without_guesses() -> Iterator[None]:
    """In this block and thread, each question about a size is guarded, or raises if it depends on data."""
    thread, kind = threading.get_ident(), torch.fx.experimental.sym_node.SymNode

    def ask(stock: Any, node: Any, args: Any, kwargs: Any) -> Any:
        return (node.guard_bool if threading.get_ident() == thread else stock)(*args, **kwargs)

    with contextlib.ExitStack() as undos:
        for name in vars(kind).keys() & _GUESSES:
            undos.callback(wrap(kind, name, ask))
        yield


def _start(tensor: torch.Tensor) -> Any:
    return tensor.storage_offset() * tensor.element_size()


def _alignments(tensor: torch.Tensor, shifts: tuple[int, ...]) -> list[int]:
    """Of the views that start so many bytes after the tensor."""
    return [math.gcd(int(_start(tensor)) + shift, _ALIGNMENT) for shift in shifts]


def ALIGNMENT_MATCH(builder: Any, guard: Any, shifts: tuple[int, ...], expected: tuple[int, ...]) -> None:
    """Builds the guard. It has no closure, so that `aot_compile` can save it."""
    name = guards.name_of(guard.originating_source)
    text = f"the views of {name} are aligned to {expected} bytes"
    guards.add_last_check(builder, lambda tensor: _alignments(tensor, shifts) == [*expected], [name], text)


def _guard_offsets(tx: Tracer, params: Any) -> None:
    """From 2.14 the check may want aligned tensors, and Dynamo does not guard an input's storage offset."""
    checked = [getattr(params, name) for name in _TENSORS]
    for node in tensors.graph_inputs(tx):
        fake, given = node.meta["example_value"], node.meta["grapharg"]
        views = [tensor for tensor in checked if tensors.share_storage(fake, tensor) and not tensor.is_cpu]
        if shifts := tuple({int((_start(view) - _start(fake)) % _ALIGNMENT) for view in views}):
            expected = tuple(_alignments(given.example, shifts))
            guards.custom(given.source, functools.partial(ALIGNMENT_MATCH, shifts=shifts, expected=expected))


def _check(call: calls.Call) -> Variable:
    args, kwargs = [*map(_stand_in, call.args)], {name: _stand_in(arg) for name, arg in call.kwargs.items()}
    queries.guard(call.tx, attention_flags)
    try:
        for arg in (*args, *kwargs.values()):
            if isinstance(arg, cuda.SDPAParams) and releases.current() >= (2, 14):
                _guard_offsets(call.tx, arg)
        with call.tx.fake_mode, torch._dispatch.python.enable_python_dispatcher(), _without_guesses():
            return variables.constant(bool(call.function(*args, **kwargs)))
    except torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode:
        variables.decline("the attention check reads a size that depends on tensor values.")
    except torch._dynamo.exc.TorchDynamoException:
        raise
    except (RuntimeError, TypeError) as error:
        variables.decline(f"torch's attention check raised {type(error).__name__}: {error}")


def apply() -> Iterator[Undo]:
    yield calls.intercept(cuda.SDPAParams, _construct)
    yield wrap(torch._dynamo.variables.sdpa.SDPAParamsVariable, "create", _receive)
    for module, name in _CHECKS:
        if hasattr(module, name):
            yield calls.intercept(getattr(module, name), _check)


def probe() -> None:
    def attend(q: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
        params = cuda.SDPAParams(q, kv, kv, None, 0.0, True, True)
        if not cuda.can_use_flash_attention(params):
            kv = kv.repeat_interleave(2, 1)
        return torch.nn.functional.scaled_dot_product_attention(
            q, kv, kv, is_causal=params.is_causal, enable_gqa=True
        )

    def ask(q: torch.Tensor) -> torch.Tensor:
        return q + cuda.can_use_flash_attention(cuda.SDPAParams(q, q, q, None, 0.0, False, False))

    def follows_the_flags(wrap: Any) -> list[torch.Tensor]:
        wrapped = wrap(ask)
        before = wrapped(q)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return [before, wrapped(q)]

    q = torch.randn(1, 4, 8, 8)
    assert_compiles(attend, (q, q[:, :2].clone()))
    # Without a GPU the real check always says no, which would hide a stale answer.
    real, torch._C._can_use_flash_attention = (
        torch._C._can_use_flash_attention,
        lambda *_: cuda.flash_sdp_enabled(),
    )
    try:
        assert_scenario(follows_the_flags)
    finally:
        torch._C._can_use_flash_attention = real


PATCH = Patch(
    id="sdpa.params",
    summary="Build SDPAParams and ask which attention kernels are eligible",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
    mends="compiled",
)
