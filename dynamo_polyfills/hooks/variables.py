"""Dynamo's symbolic values and graph, behind names that are the same on every release."""

from __future__ import annotations

import sys
import traceback
import types
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch

from .. import releases

Tracer = Any
"""An `InstructionTranslator`, which Dynamo calls `tx`."""
Variable = Any
"""A `VariableTracker`."""

_EXPORTERS = ("torch.export._trace", "torch._dynamo.functional_export")


def build(tx: Tracer, value: Any, source: Any = None) -> Variable:
    """A variable for a real value. With a source it is guarded; without one it is taken as fixed."""
    from torch._dynamo.variables.builder import SourcelessBuilder, VariableBuilder

    return SourcelessBuilder.create(tx, value) if source is None else VariableBuilder(tx, source)(value)


def constant(value: Any) -> Variable:
    return torch._dynamo.variables.ConstantVariable.create(value)


def module_source(tx: Tracer, module: str, *path: str) -> Any:
    """The source of an attribute of an importable module."""
    source = tx.import_source(module)
    for name in path:
        source = torch._dynamo.source.AttrSource(source, name)
    return source


def pin(tx: Tracer, value: Any) -> Any:
    """A source for any real object. The compiled code keeps the object alive."""
    if path := import_path(value):
        return module_source(tx, *path)
    keep_in_process(tx)
    return torch._dynamo.source.GlobalSource(tx.output.install_global_by_id("__polyfills_pinned", value))


def import_path(value: Any) -> tuple[str, str] | None:
    """The module and name under which any process finds this function or class."""
    if isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType)) and value.__module__:
        module, name = value.__module__, value.__name__
        if getattr(sys.modules.get(module), name, None) is value and module != "__main__":
            return module, name
    return None


def can_pin(tx: Tracer) -> bool:
    """An exported or precompiled program outlives the process, so it cannot refer to objects by identity."""
    return not (tx.output.export or is_captured(tx)) and getattr(tx.output, "package", None) is None


def is_captured(tx: Tracer) -> bool:
    """Whether the caller takes the graph and the bytecode apart and may save them, as `aot_compile` does."""
    return getattr(tx.output.compiler_fn, "__module__", None) == "torch._dynamo.convert_frame"


def keep_in_process(tx: Tracer) -> None:
    """Keep this frame out of Dynamo's precompile cache, because it refers to objects of this process."""
    if getattr(tx.output, "package", None) and hasattr(tx.output, "bypass_package"):
        tx.output.bypass_package("dynamo-polyfills traced something that exists only in this process")


def attribute(tx: Tracer, variable: Variable, name: str) -> Variable:
    """Trace `getattr(variable, name)`."""
    return build(tx, getattr).call_function(tx, [variable, constant(name)], {})


def inline(
    tx: Tracer, function: Any, args: Sequence[Variable], kwargs: Mapping[str, Variable] | None = None
) -> Variable:
    """Trace a call of a Python function of ours, or of one that Dynamo would otherwise treat specially."""
    variable = torch._dynamo.variables.UserFunctionVariable(function, source=pin(tx, function))
    return tx.inline_user_function_return(variable, list(args), dict(kwargs or {}))


def emit(
    tx: Tracer, target: Any, args: Sequence[Variable], kwargs: Mapping[str, Variable] | None = None
) -> Variable:
    """Put a call of an operator or function into the graph."""
    from torch._dynamo.utils import proxy_args_kwargs
    from torch._dynamo.variables.builder import wrap_fx_proxy

    return wrap_fx_proxy(
        tx, tx.output.create_proxy("call_function", target, *proxy_args_kwargs(args, kwargs or {}))
    )


def example(variable: Variable) -> Any:
    """The fake tensor or symbolic number behind a variable."""
    return variable.as_proxy().node.meta["example_value"]


def known(variable: Variable) -> Any:
    """The Python value of a constant, or of a dynamic size or number, which this pins with a guard."""
    value = torch._dynamo.utils.guard_if_dyn(variable.realize())
    return value.as_python_constant() if isinstance(value, torch._dynamo.variables.VariableTracker) else value


def getattr_method() -> str:
    """The name of the method through which a variable answers an attribute read."""
    return "var_getattr" if releases.current() < (2, 14) else "tp_getattro_impl"


def is_export(tx: Tracer) -> bool:
    """Whether the graph is for an exported program. That of a `torch.cond` in non-strict export is too."""
    if "polyfills_export" not in (fields := vars(tx.output)):
        fields["polyfills_export"] = bool(tx.output.export) or is_exporting()
    return bool(fields["polyfills_export"])


def is_exporting() -> bool:
    """Whether this thread is exporting. On most releases, all threads share torch's own flag for that."""
    if is_called_from(*_EXPORTERS):
        return True
    if not getattr(torch.compiler, "is_exporting", bool)():
        return False
    return not any(is_called_from(*_EXPORTERS, frame=other) for other in sys._current_frames().values())


def is_called_from(*modules: str, frame: types.FrameType | None = None) -> bool:
    """Whether code of one of these modules or packages is on the stack."""
    starts = tuple(f"{module}." for module in modules)
    steps = traceback.walk_stack(frame or sys._getframe())
    return any(f"{step.f_globals.get('__name__')}.".startswith(starts) for step, _ in steps)


def decline(reason: str) -> NoReturn:
    """Break the graph here, which is an error under `fullgraph=True`. Say why, and what to change."""
    raise torch._dynamo.exc.Unsupported(f"dynamo-polyfills declined: {reason}")


def throw(tx: Tracer, kind: type[BaseException], *args: Any) -> NoReturn:
    """Raise an exception in the traced program, where its handlers can catch it."""
    arguments = [build(tx, arg) for arg in args]
    if releases.current() < (2, 7):
        tx.exn_vt_stack.append(torch._dynamo.variables.ExceptionVariable(kind, arguments))
        raise torch._dynamo.exc.observed_exception_map.get(kind, torch._dynamo.exc.ObservedException)
    maker = build(tx, kind, None if kind.__module__ == "builtins" else pin(tx, kind))
    inline(tx, _raise, [maker.call_function(tx, arguments, {})])
    raise AssertionError("unreachable")


def _raise(exception: BaseException) -> NoReturn:
    raise exception
