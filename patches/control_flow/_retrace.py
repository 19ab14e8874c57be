"""Makes Dynamo's trace of a model give the program that non-strict export would have given."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import output_graph, side_effects
from torch._dynamo import variables as kinds

from dynamo_polyfills.hooks import calls, frames, guards, objects, tensors, truths, variables
from dynamo_polyfills.hooks.attributes import Wrapper, wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Undo

from . import _floats
from ._rewind import Snapshot


def changes(model: torch.nn.Module, snapshot: Snapshot) -> Iterator[Undo]:
    """They act in this thread alone."""
    thread = threading.get_ident()

    def here(wrapper: Wrapper) -> Wrapper:
        def choose(stock: Any, instance: Any, args: Any, kwargs: Any) -> Any:
            is_here = threading.get_ident() == thread
            return wrapper(stock, instance, args, kwargs) if is_here else stock(*args, **kwargs)

        return choose

    def is_dynamo_compiling(call: calls.Call) -> Variable | None:
        is_users = threading.get_ident() == thread and not frames.is_library(
            call.tx.f_globals.get("__name__")
        )
        return variables.constant(False) if is_users else None

    yield wrap(side_effects.SideEffects, "codegen_update_mutated", here(lambda *_: None))
    yield wrap(output_graph.OutputGraph, "compile_subgraph", here(functools.partial(_end, model, snapshot)))
    yield truths.install()
    yield _floats.hooks()
    yield calls.intercept(torch.compiler.is_dynamo_compiling, is_dynamo_compiling)


def _end(model: torch.nn.Module, snapshot: Snapshot, stock: Any, output: Any, args: Any, kwargs: Any) -> Any:
    tx = output.root_tx
    written = [(objects.tracked(tx, each), each) for each in objects.written(tx).values()]
    for real, variable in written:
        _require_rewound(tx, snapshot, real, variable)
        if isinstance(real, torch.nn.Module):
            _report_attributes(tx, real, variable)
    for real, variable in written:
        if real is model._buffers:
            _keep_buffers(tx, real, variable)
    return stock(*args, **kwargs)


def _require_rewound(tx: Tracer, snapshot: Snapshot, real: Any, variable: Variable) -> None:
    """What this trace changes, the first one may have changed already."""
    root = guards.path_of(variable.source)[-1] if variable.source else None
    if getattr(root, "local_name", "self") != "self":
        return  # Each trace gets its own copy of the inputs.
    if isinstance(variable, (kinds.NewGlobalVariable, kinds.PythonModuleVariable)):
        scope = vars(real) if isinstance(variable, kinds.PythonModuleVariable) else tx.f_globals
        is_rewound = frames.is_library(scope.get("__name__")) or all(
            snapshot.holds_global(scope, name) for name in objects.stores(tx, variable)
        )
    else:
        is_rewound = snapshot.holds(real)
    if not is_rewound:
        variables.decline(
            f"the model changes {guards.name_of(variable.source) if variable.source else variable}, which "
            "the first trace may have changed already. Export with strict=True, which traces only once."
        )


def _keep_buffers(tx: Tracer, buffers: dict[str, Any], table: Variable) -> None:
    """`self.state = new` becomes `self.state.copy_(new)` at the end, for the root module's buffers."""
    copies: list[tuple[Variable, Variable]] = []
    for key, value in table.items.items():
        name = key.vt.as_python_constant()
        if objects.is_lazy(value) and objects.behind(value) is buffers.get(name):
            continue
        new, source = value.realize(), torch._dynamo.source.GetItemSource(table.source, name)
        old = variables.build(tx, buffers[name], source).realize() if name in buffers else None
        if new is old or (old is not None and old.as_proxy() is new.as_proxy()):
            continue
        if not _is_alike(old, new):
            variables.decline(
                f"the buffer `{name}` is assigned another shape, dtype or device, or is new. An exported "
                "program can only update it in place."
            )
        if any(tensors.share_storage(variables.example(old), result) for result in _results(tx)):
            variables.decline(
                f"the buffer `{name}` is assigned, and its old value is returned. Return a clone."
            )
        copies.append((old, new.call_method(tx, "detach", [], {}).call_method(tx, "clone", [], {})))
    for old, new in copies:
        old.call_method(tx, "copy_", [new], {})


def _results(tx: Tracer) -> list[torch.Tensor]:
    found: list[Variable] = []
    kinds.VariableTracker.visit(found.append, tx.stack)
    return [variables.example(each) for each in found if issubclass(type(each), kinds.TensorVariable)]


def _is_alike(*pair: Variable) -> bool:
    if not all(isinstance(each, kinds.TensorVariable) for each in pair):
        return False
    old, new = map(variables.example, pair)
    is_certain = torch.fx.experimental.symbolic_shapes.statically_known_true
    sizes = old.dim() == new.dim() and all(
        is_certain(a == b) for a, b in zip(old.shape, new.shape, strict=True)
    )
    return sizes and (old.dtype, old.device) == (new.dtype, new.device)


def _report_attributes(tx: Tracer, module: torch.nn.Module, variable: Variable) -> None:
    """Non-strict export drops a tensor that is assigned to a plain attribute, but not silently."""
    for name, value in objects.stores(tx, variable).items():
        if name in vars(module) and isinstance(value, kinds.TensorVariable):
            text = (
                f"an exported program cannot keep the tensor that is assigned to `{type(module).__name__}."
                f"{name}`. Make it a buffer, with `register_buffer`."
            )
            warnings.warn(text, stacklevel=2)
