"""Torch's own tables of operators and modules, each entry with one sample.

Importing the tables takes seconds and freezes the flags in `torch.backends` for the whole process.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.testing._internal import common_methods_invocations as operators
from torch.testing._internal import common_modules
from torch.utils import _pytree as pytree

from dynamo_polyfills.observation import private_copy

WRITERS = ("inplace", "foreach_inplace", "fused", "out")
_DTYPES = (torch.float32, torch.int64, torch.complex64, torch.float64, torch.bool, torch.uint8)
_SAMPLES_TRIED = 16

Candidate = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


@dataclasses.dataclass
class Sample:
    call: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Any]
    """The leaves of what one eager call returns."""
    written: dict[int, torch.Tensor]
    """What it leaves in the tensors that it changes, by their position in `state`."""
    draws: bool


@dataclasses.dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    candidates: Callable[[bool], Iterator[Candidate]]
    """Takes whether the operands need gradients."""
    has_gradients: bool


def flat(value: Any) -> list[Any]:
    """Cheaper for Dynamo to trace than a pytree."""
    if isinstance(value, (list, tuple)):
        return [leaf for part in value for leaf in flat(part)]
    return [value]


def state(call: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The tensors that a call could write to."""
    own = [*call.parameters(), *call.buffers()] if isinstance(call, torch.nn.Module) else []
    return [leaf for leaf in (*pytree.tree_leaves((args, kwargs)), *own) if isinstance(leaf, torch.Tensor)]


def copied(call: Any, args: Any, kwargs: Any) -> Candidate:
    return private_copy(call) if isinstance(call, torch.nn.Module) else call, *private_copy((args, kwargs))


@functools.lru_cache(maxsize=2)
def sample(entry: Entry, grad: bool) -> Sample | None:
    """The first of those that show most: it writes and draws if any does, and has several elements."""
    torch.manual_seed(0)
    candidates: list[Candidate] = []
    with contextlib.suppress(Exception):  # Some need a part of torch that this build lacks.
        candidates.extend(itertools.islice(entry.candidates(grad), _SAMPLES_TRIED))
    usable = []
    for candidate in candidates:
        with contextlib.suppress(Exception):  # The tables also hold samples that a variant rejects.
            usable.append(_tried(candidate))

    def merit(found: Sample) -> tuple[bool, ...]:
        sizes = [t.numel() for t in state(found.call, found.args, found.kwargs)]
        outputs = [t.numel() for t in found.results if isinstance(t, torch.Tensor)]
        return bool(found.written), found.draws, all(sizes + outputs), max(sizes + outputs, default=0) > 1

    return max(filter(None, usable), key=merit, default=None)


def _tried(candidate: Candidate) -> Sample | None:
    call, args, kwargs = copied(*candidate)
    torch.manual_seed(0)
    random = torch.get_rng_state()
    results = flat(call(*args, **kwargs))
    pairs = list(zip(state(*candidate), state(call, args, kwargs), strict=True))
    if any(after.numel() > before.numel() for before, after in pairs):
        return None  # What `resize_` adds is uninitialised.
    written = {i: after.detach() for i, (before, after) in enumerate(pairs) if not _same(before, after)}
    return Sample(*candidate, results, written, draws=not random.equal(torch.get_rng_state()))


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    one, other = one.to_dense(), other.to_dense()
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())


def entries() -> Iterator[Entry]:
    """Those that write come first."""
    # The tables seed the generator around each random operator. The sweep compares the generator's state.
    operators.wrapper_set_seed = _unseeded
    tables = [table for name, table in vars(operators).items() if name.startswith("foreach_")]
    foreach = {
        info.name: info
        for table in tables
        if isinstance(table, list)
        for info in table
        if isinstance(info, operators.ForeachFuncInfo)
    }.values()
    for kind, table in (("foreach_inplace", foreach), ("inplace", operators.op_db)):
        for info in (info for info in table if info.inplace_variant):
            has_gradients = info.supports_autograd and info.supports_inplace_autograd
            yield Entry(kind, _name(info), functools.partial(_in_place, info), has_gradients)
    for name in ("_fused_sgd_", "_fused_adam_", "_fused_adamw_", "_fused_adagrad_"):
        yield Entry("fused", name, functools.partial(_fused, name), False)
    for info in (info for info in operators.op_db if info.supports_out):
        yield Entry("out", _name(info), functools.partial(_with_out, info), False)
    for kind, table in (("foreach", foreach), ("op", operators.op_db)):
        for info in table:
            yield Entry(kind, _name(info), functools.partial(_plain, info), info.supports_autograd)
    for info in common_modules.module_db:
        yield Entry("module", info.name, functools.partial(_module, info), True)


def _unseeded(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _name(info: Any) -> str:
    return ".".join(filter(None, (info.name, info.variant_test_name)))


def _plain(info: Any, grad: bool) -> Iterator[Candidate]:
    def initialised(*args: Any, **kwargs: Any) -> torch.Tensor:
        return function(*args, **kwargs).zero_()

    is_foreach = isinstance(info, operators.ForeachFuncInfo)
    function = info.method_variant if is_foreach else info.op
    options = {"num_input_tensors": [2]} if is_foreach else {}
    supported = [dtype for dtype in _DTYPES if dtype in info.supported_dtypes("cpu")]
    for dtype in [torch.float64] if info.name == "float_power" else supported[:1]:  # Its result's dtype.
        if dtype.is_floating_point or dtype.is_complex or not grad:
            for found in info.sample_inputs_func(info, "cpu", dtype, grad, **options):
                call = initialised if "empty" in info.name else function
                yield call, (found.input, *found.args), dict(found.kwargs)


def _in_place(info: Any, grad: bool) -> Iterator[Candidate]:
    for _, (first, *rest), kwargs in _plain(info, grad):
        # Autograd lets nothing write to a leaf.
        yield info.inplace_variant, (pytree.tree_map_only(torch.Tensor, torch.clone, first), *rest), kwargs


def _with_out(info: Any, grad: bool) -> Iterator[Candidate]:
    for call, args, kwargs in _plain(info, grad):
        with contextlib.suppress(Exception):
            result = call(*private_copy(args), **kwargs)
            outs = [torch.full_like(tensor, 7) for tensor in flat(result)]
            yield call, args, {**kwargs, "out": outs[0] if isinstance(result, torch.Tensor) else tuple(outs)}


def _fused(name: str, grad: bool) -> Iterator[Candidate]:
    def lists(count: int) -> list[list[torch.Tensor]]:
        return [[torch.rand(3), torch.rand(2, 2)] for _ in range(count)]

    steps = [torch.tensor(1.0), torch.tensor(2.0)]
    if name == "_fused_sgd_":
        args, own = lists(3), {"momentum": 0.9, "dampening": 0.0, "nesterov": False, "is_first_step": False}
    elif name == "_fused_adagrad_":
        args, own = [*lists(3), steps], {"lr_decay": 0.0, "eps": 1e-8}
    else:
        args, own = [*lists(4), [], steps], {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "amsgrad": False}
    yield getattr(torch, name), tuple(args), {"lr": 0.1, "weight_decay": 0.1, "maximize": False, **own}


def _module(info: Any, grad: bool) -> Iterator[Candidate]:
    options = {"device": "cpu", "dtype": torch.float32, "requires_grad": grad, "training": True}
    for found in info.module_inputs_func(info, **options):
        if found.forward_input is not None:
            module = info.module_cls(*found.constructor_input.args, **found.constructor_input.kwargs)
            module.float()
            args, kwargs = tuple(found.forward_input.args), dict(found.forward_input.kwargs)
            if isinstance(module, torch.nn.modules.lazy.LazyModuleMixin):
                module(*args, **kwargs)
            yield module.requires_grad_(grad), args, kwargs
