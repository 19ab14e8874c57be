"""What this subject's operators share: autograd inside them, and Python objects as their operands."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

OPAQUE = "runs_python_in_backward"


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """Autograd is switched off inside an operator."""
    keys, guard = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with guard(keys.AutogradFunctionality, False), guard(keys.ADInplaceOrView, False), torch.enable_grad():
        yield


def carrier(payload: Any = None) -> torch.Tensor:
    """A tensor that brings a Python object to an operator, and keeps it for as long as autograd keeps it.

    It has one dimension because Inductor may copy a scalar to the device.
    """
    tensor = torch.zeros(1, dtype=torch.uint8, device="cpu")
    load(tensor, payload)
    return tensor


def load(tensor: torch.Tensor, payload: Any) -> None:
    # Aliases share the storage's Python object, which lives as long as the memory does.
    vars(tensor.untyped_storage())["payload"] = payload


def unload(tensor: torch.Tensor) -> Any:
    return vars(tensor.untyped_storage())["payload"]


def serial(tx: Tracer) -> Variable:
    """An argument that tells one call from the next, so that no pass merges two draws."""
    return variables.constant(len(tx.output.graph.nodes))


def emit_opaque(tx: Tracer, target: Any, *args: Variable) -> Variable:
    """Emit a call whose backward runs Python, and so cannot be differentiated inside the graph."""
    result = variables.emit(tx, target, args)
    next(node for node in reversed(tx.output.graph.nodes) if node.target is target).meta[OPAQUE] = True
    return result
