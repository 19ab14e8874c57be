"""Non-strict export runs the user's Python on fake tensors, which have no value to branch on.

After such a failure the model is traced by Dynamo instead, where the other patches of this subject apply.
No function is changed, and Dynamo carries out none of the model's Python side effects, so none happens twice.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import frames, retry
from dynamo_polyfills.hooks.attributes import combine, wrap
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_exports

from ._rewind import Snapshot

_CURABLE = (
    "GuardOnDataDependentSymNode",
    "DataDependentOutputException",
    "UncapturedHigherOrderOpError",
    "trace a dynamo-optimized function",
    "NeedsThePackage",
)
_ABOUT_COND = (
    "One of torch.cond branch",
    "Expect operands to be a tuple",
    "might be modifying",
    "might be aliasing",
)


def _export(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
    stock = functools.partial(_without_leaks, stock)
    if kwargs.get("strict", True):
        return stock(*args, **kwargs)
    model = args[0] if args else kwargs["mod"]
    snapshot = Snapshot(model)
    try:
        return stock(*args, **kwargs)
    except Exception as error:
        if not _is_curable(error):
            raise
        failure = error
    vars(failure)["is_retried"] = True  # One entry point of export calls the other.
    from ._retrace import changes

    try:
        with snapshot.rewound(), contextlib.ExitStack() as undos:
            undos.callback(combine(changes(model, snapshot)))
            program = stock(*args, **{**kwargs, "strict": True})
        _require_real_constants(program, model)
    except Exception as error:
        retry.annotate(
            failure, f"dynamo-polyfills: Retried by tracing with Dynamo. That stopped with:\n{error}"
        )
    else:
        activity.fired(PATCH.id)
        return program
    if graph := vars(failure).get("held_back_graph"):
        print(graph, file=sys.stderr)
    raise failure


def _require_real_constants(program: Any, model: torch.nn.Module) -> None:
    """Dynamo's export keeps only the shape of a NumPy array."""
    is_fake = torch._subclasses.fake_tensor.is_fake
    held = [value for module in model.modules() for value in (*vars(module).values(), *module.buffers(False))]
    if not any(isinstance(value, torch.Tensor) and is_fake(value) for value in held):
        for name, value in program.constants.items():
            if isinstance(value, torch.Tensor) and is_fake(value):
                raise RuntimeError(f"the program would have no data for `{name}`. Make it a buffer.")


def _without_leaks(export: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A failed export leaves its own hook behind, on every module in the process."""
    hooks = torch.nn.modules.module._global_buffer_registration_hooks
    before = set(hooks)
    try:
        return export(*args, **kwargs)
    except Exception:
        for key in [key for key, hook in hooks.items() if key not in before and _is_torchs(hook)]:
            del hooks[key]
        raise


def _is_torchs(hook: Any) -> bool:
    return frames.is_library(getattr(hook, "__module__", None))


def _hold_back_the_partial_graph(stock: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Export prints it on the way out, which is only of use if the retry fails too."""
    try:
        return stock(*args, **kwargs)
    except Exception as error:
        if _is_curable(error):
            vars(error)["held_back_graph"] = vars(error).pop("partial_fx_graph", None)
        raise


def _is_curable(error: Exception) -> bool:
    texts = [f"{type(link).__name__}: {link}" for link in retry.chain(error)]
    return "is_retried" not in vars(error) and any(
        p in text for p in (*_CURABLE, *_ABOUT_COND) for text in texts
    )


def apply() -> Iterator[Undo]:
    for name in ("_export", "_export_for_training"):
        yield wrap("torch.export._trace", name, _export)
    yield wrap("torch.export._trace", "_non_strict_export", _hold_back_the_partial_graph)


def probe() -> None:
    def program(x: torch.Tensor) -> torch.Tensor:
        return x + 1 if x.sum() > 0 else x - 1

    assert_exports(program, (torch.ones(2),), (-torch.ones(2),), strict=False)


PATCH = Patch(
    id="control_flow.export",
    summary="Branch and loop on tensor values under non-strict export",
    torch="2.6-2.16",
    apply=apply,
    probe=probe,
    targets=("torch._dynamo", "torch.export._trace"),
)
