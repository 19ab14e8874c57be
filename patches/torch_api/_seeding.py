"""The functions that read or write the default generators. Imported at first use."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import boundary, calls, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Undo

from . import _streams
from ._block import Block


def _cpu(tx: Tracer) -> _streams.Generator:
    return _streams.existing(
        tx, torch.default_generator, variables.module_source(tx, "torch", "default_generator")
    )


def _manual_seed(tx: Tracer, seed: Variable) -> Variable:
    seed = variables.build(tx, int).call_function(tx, [seed], {})
    _streams.seed_all(tx, torch.random.manual_seed, None, seed)
    return _cpu(tx)


def _cuda(tx: Tracer, device: Variable | None) -> _streams.Stream:
    chosen = "cuda" if device is None else device.as_python_constant()
    return _streams.default(tx, f"cuda:{chosen}" if isinstance(chosen, int) else chosen)


def _cuda_manual_seed(tx: Tracer, seed: Variable) -> None:
    if torch.cuda.device_count() <= 1:  # No need to start CUDA to learn which device is meant.
        _streams.seed_all(tx, torch.cuda.manual_seed, "cuda", seed)
    elif torch.cuda.is_initialized():
        _cuda(tx, None).manual_seed(tx, seed)
    else:
        variables.decline("no CUDA device is current yet. Use torch.cuda.manual_seed_all")


_HANDLERS: dict[Any, Callable[..., Any]] = {
    torch.manual_seed: _manual_seed,
    torch.random.manual_seed: _manual_seed,
    torch.initial_seed: lambda tx: _cpu(tx).do_initial_seed(tx),
    torch.get_rng_state: lambda tx: _streams.default(tx, "cpu").get_state(tx),
    torch.set_rng_state: lambda tx, new_state: _streams.default(tx, "cpu").set_state(tx, new_state),
    torch.cuda.manual_seed: _cuda_manual_seed,
    torch.cuda.manual_seed_all: lambda tx, seed: _streams.seed_all(
        tx, torch.cuda.manual_seed_all, "cuda", seed
    ),
    torch.cuda.get_rng_state: lambda tx, device=None: _cuda(tx, device).get_state(tx),
    torch.cuda.set_rng_state: lambda tx, new_state, device=None: _cuda(tx, device).set_state(tx, new_state),
}


def _handle(handler: Callable[..., Any], call: calls.Call) -> Variable:
    result = handler(call.tx, *call.args, **call.kwargs)
    return variables.constant(None) if result is None else result


def _save(devices: list[str], tx: Tracer) -> Callable[[], None]:
    streams = [_streams.default(tx, device) for device in devices]
    saved = [(stream, stream.get_state(tx), stream.seed) for stream in streams]

    def restore() -> None:
        for stream, state, seed in saved:
            stream.advance(tx, state)
            stream.seed = seed

    return restore


def _fork(call: calls.Call) -> Variable | None:
    if (known := call.constants()) is None:
        return None
    boundary.require_top_level(call.tx, "fork_rng")
    bound = inspect.signature(torch.random.fork_rng).bind(*known[0], **known[1])
    bound.apply_defaults()
    given = bound.arguments
    if not given["enabled"] or given["device_type"] == "meta":
        return Block(functools.partial(_save, []))
    kind = given["device_type"] or getattr(torch.accelerator.current_accelerator(), "type", "cuda")
    devices = given["devices"]
    if devices is None:
        devices = range(torch.get_device_module(kind).device_count())
    names = [f"{kind}:{device}" if isinstance(device, int) else str(device) for device in devices]
    return Block(functools.partial(_save, ["cpu", *names]))


def install() -> Iterator[Undo]:
    yield _streams.install()
    yield calls.intercept(torch.random.fork_rng, _fork)
    for function, handler in _HANDLERS.items():
        yield calls.intercept(function, functools.partial(_handle, handler))
