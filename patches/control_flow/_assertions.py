"""Under export, `if bad: raise ...` becomes a stock assertion."""

from __future__ import annotations

import torch

from dynamo_polyfills.hooks import texts, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from ._graph import call
from ._predicate import Predicate


def message(error: Variable) -> str:
    return f"{error.exc_type.__name__}: {' '.join(map(_outline, error.args))}"


def _outline(value: Variable) -> str:
    """A text with `?` for what is only known at run time, since a stock assertion takes a constant."""
    if texts.is_deferred(value):
        return "".join(part if isinstance(part, str) else "?" for part in texts.parts(value))
    return str(value.as_python_constant()) if value.is_python_constant() else "?"


def unless(tx: Tracer, fails: Predicate, text: str) -> None:
    if variables.is_called_from("torch.onnx"):
        variables.decline(
            "ONNX has no operator that raises, so this data-dependent `raise` or `assert` would vanish. "
            "Return a flag instead, or skip the check if `torch.onnx.is_in_onnx_export()`."
        )
    holds = fails.negated()
    if holds.symbolic is not None:
        call(tx, torch._check, holds.symbolic)
    call(tx, torch._assert_async, holds.tensor, text)
