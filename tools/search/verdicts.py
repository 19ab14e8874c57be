"""Tells a right run from a wrong one, and a refusal from a crash."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch._dynamo
import torch._inductor.config
from torch._dynamo import exc
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

import dynamo_polyfills
from dynamo_polyfills.comparison import mismatch
from dynamo_polyfills.hooks import retry
from dynamo_polyfills.observation import leaves

RIGHT, DECLINED, WRONG, INTERNAL, TIMEOUT, STOCK, SKIPPED = OUTCOMES = (
    "right", "declined", "wrong", "internal", "timeout", "stock", "skipped",
)  # fmt: skip
FAILURES = (WRONG, INTERNAL, TIMEOUT)

_REFUSALS = (
    exc.Unsupported,
    exc.UserError,
    exc.UncapturedHigherOrderOpError,
    exc.ObservedException,
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)
_CRASHES = (AssertionError, KeyError, exc.InternalTorchDynamoError, exc.BackendCompilerFailed)


@dataclasses.dataclass
class Verdict:
    outcome: str
    detail: str = ""
    places: frozenset[str] = frozenset()
    """What differed."""
    trace: str = ""
    """The traceback of the error, if there was one."""


@dataclasses.dataclass
class Call:
    """What a caller could see after one call."""

    error: Exception | None
    seen: dict[str, Any]


def snapshot(**parts: Any) -> dict[str, Any]:
    """A copy of each leaf, by its path."""
    found = {}
    for path, leaf in itertools.chain(*itertools.starmap(leaves, parts.items())):
        if isinstance(leaf, torch.Tensor):
            found[f"{path}.dtype"], leaf = leaf.dtype, leaf.detach().to_dense().clone()
        found[path] = leaf
    return found


def backward(tensors: Iterable[Any]) -> None:
    """Differentiate a fixed, uneven weighting of those that need a gradient."""
    outputs = [t.to_dense() for t in tensors if isinstance(t, torch.Tensor) and t.requires_grad]
    weights = [torch.arange(1, t.numel() + 1).cos().view(t.shape).to(t.dtype) for t in outputs]
    if outputs:
        torch.autograd.backward(outputs, weights)


def judge(wanted: list[Call], compiled: Iterator[Call]) -> Verdict:
    """Make the compiled calls one by one, as long as they compile."""
    torch._dynamo.reset()
    attempts: list[retry.Failure] = []
    found, trace = {}, ""
    with contextlib.ExitStack() as stack:
        stack.callback(retry.register(attempts.append, rank=-1000))
        stack.enter_context(torch._inductor.config.patch(fallback_random=True))
        for number, (want, got) in enumerate(zip(wanted, compiled, strict=True), 1):
            if got.error and _describe(got.error) != _describe(want.error):
                if _is_from_compiling(got.error):
                    if found:
                        break
                    return _not_compiled(got.error, attempts)
                trace = trace or _trace(got.error)
            found.update({f"call {number}, {place}": text for place, text in _differences(got, want)})
            attempts.clear()
    detail = "\n".join(f"{place}: {text}" for place, text in found.items())
    return Verdict(WRONG if found else RIGHT, detail, frozenset(found), trace)


def unless_stock(ours: Verdict, without_branches: Callable[[], Verdict]) -> Verdict:
    """Count apart what stock torch does no better. It has to be wrong wherever the patched run is."""
    with reverted():
        stock = without_branches()
    is_no_better = {
        WRONG: ours.places <= stock.places,
        INTERNAL: stock.outcome in (INTERNAL, DECLINED),
        DECLINED: stock.outcome != RIGHT,
    }
    if is_no_better[ours.outcome]:
        return Verdict(STOCK, f"{ours.outcome}, and {stock.outcome} on stock torch: {stock.detail}")
    return ours


@contextlib.contextmanager
def reverted(*patterns: str) -> Iterator[None]:
    dynamo_polyfills.revert(*patterns)
    try:
        yield
    finally:
        dynamo_polyfills.apply(*patterns)


def _differences(got: Call, want: Call) -> Iterator[tuple[str, str]]:
    if _describe(got.error) != _describe(want.error):
        yield "exception", f"compiled gave {_describe(got.error)}, eager gave {_describe(want.error)}"
        return
    for path in {**want.seen, **got.seen}:
        if path not in got.seen or path not in want.seen:
            yield path, f"only {'eager' if path in want.seen else 'compiled'} has one"
        elif detail := mismatch(got.seen[path], want.seen[path], rtol=1e-3, atol=1e-4):
            yield path, detail.removeprefix("Tensor-likes are not close! ").partition(" (up to")[0]


def _is_from_compiling(error: Exception) -> bool:
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_dynamos = type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))
    return is_dynamos or torch._dynamo.convert_frame.__file__ in files


def _not_compiled(error: Exception, attempts: list[retry.Failure]) -> Verdict:
    """The user sees stock's error whatever happened next, so the attempts after it decide.

    They are the last one, and any that made the patches go back on a fix, which ends in a plain refusal too.
    """
    if not any(link is attempt.error for link in retry.chain(error) for attempt in attempts):
        causes, notes = [error], []
    else:
        causes = [
            attempt.error
            for attempt, following in itertools.pairwise(attempts)
            if following.fixes and {fix.key for fix in attempt.fixes} - {fix.key for fix in following.fixes}
        ]
        causes, notes = [*causes, attempts[-1].error], attempts[-1].notes
    for cause in causes:
        if not _is_refusal(cause):
            detail = f"{type(cause).__name__} from {_describe([*retry.chain(cause)][-1])}"
            return Verdict(INTERNAL, detail, trace=_trace(cause))
    _, is_ours, reason = str(error).rpartition("dynamo-polyfills declined: ")
    reason = " ".join(notes) or (reason if is_ours else _describe(causes[-1]))
    return Verdict(DECLINED, reason.partition("from user code:")[0], trace=_trace(error))


def _is_refusal(error: BaseException) -> bool:
    links = [error]
    while links[-1].__cause__ is not None and links[-1].__cause__ not in links:
        links.append(links[-1].__cause__)
    is_deliberate = isinstance(links[-1], _REFUSALS) or type(links[-1]).__module__.startswith("dynamo_poly")
    is_limit = any("Limit" in type(link).__name__ for link in links)  # Its class varies between releases.
    return (is_deliberate or is_limit) and not any(isinstance(link, _CRASHES) for link in links)


def _describe(error: BaseException | None) -> str:
    return "no exception" if error is None else f"{type(error).__name__}: {error}"


def _trace(error: Exception | None) -> str:
    return "".join(traceback.format_exception(error)) if error else ""
