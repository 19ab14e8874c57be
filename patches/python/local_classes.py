"""A `class` statement inside a compiled function stops the trace.

The class is made once, while Dynamo traces. That is exact if its body only defines methods and constants,
and if neither the class nor an instance outlives the call.
"""

from __future__ import annotations

import abc
import builtins
import dis
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, instructions, tracing, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

from ._mirror import SCALARS
from ._tracing import pinned

_PREFIX = "__polyfills_local_class"
_METACLASSES = (type, abc.ABCMeta, type(torch.autograd.Function))
_DECORATORS = (property, staticmethod, classmethod)
_DEFINING = ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE")
_CALLING = ("PRECALL", "CALL", "CALL_FUNCTION")
_HARMLESS = (
    *("RESUME", "NOP", "EXTENDED_ARG", "COPY", "DUP_TOP", "POP_TOP", "RETURN_VALUE", "RETURN_CONST"),
    *("LOAD_CONST", "LOAD_NAME", "STORE_NAME", "BUILD_TUPLE", "BUILD_CONST_KEY_MAP", "BINARY_OP"),
    *("MAKE_CELL", "COPY_FREE_VARS", "LOAD_CLOSURE", "LOAD_FAST", "LOAD_CLASSDEREF", "LOAD_LOCALS"),
    *("LOAD_FROM_DICT_OR_DEREF", "SETUP_ANNOTATIONS", "STORE_SUBSCR", "BINARY_SUBSCR", *_DEFINING),
)


def _refuse(why: str) -> Any:
    variables.decline(f"a class that is defined in compiled code {why}. Define it outside the function.")


def _check_body(code: types.CodeType, scope: dict[str, Any]) -> None:
    """The only calls are decorators, and the only attributes are torch's types and parts of properties."""
    previous, holder = "", None
    for step in dis.get_instructions(code):
        is_decorator = step.opname in _CALLING and previous in _DEFINING + _CALLING
        is_library = isinstance(holder, types.ModuleType) and holder.__name__.startswith(("torch", "typing"))
        is_type = step.opname == "LOAD_ATTR" and (is_library or step.argval in ("setter", "deleter"))
        if not (is_decorator or is_type or step.opname in _HARMLESS):
            _refuse("can only define methods and constants")
        previous = step.opname
        if previous == "LOAD_ATTR":
            holder = getattr(holder, step.argval, None)
            if (
                is_library
                and not isinstance(holder, (type, types.ModuleType))
                and type(holder).__module__ != "typing"
            ):
                _refuse(f"cannot use `{step.argval}` in its body")
        else:
            holder = scope.get(step.argval) if previous == "LOAD_NAME" else None


class _Namespace(dict[str, Any]):
    """Fetches the names that the body does not define through Dynamo, which guards them."""

    def __init__(self, tx: Tracer) -> None:
        self.tx = tx

    def __missing__(self, name: str) -> Any:
        if name == "__name__" or name.startswith("__") or name not in self.tx.f_globals:
            if (
                name in vars(builtins)
                and not name.startswith("__")
                and not isinstance(vars(builtins)[name], type)
            ):
                _refuse(f"cannot use `{name}` in its body")
            raise KeyError(name)
        self.tx.LOAD_GLOBAL(torch._dynamo.bytecode_transformation.Instruction(0, "LOAD_GLOBAL", 0, name))
        return _fixed(self.tx.pop(), name)


def _fixed(variable: Variable, name: str) -> Any:
    variable = variable.realize()
    if "fn_cls" in vars(variable):  # An `autograd.Function`.
        return variable.fn_cls
    if variable.is_python_constant():
        value = variable.as_python_constant()
        if (
            isinstance(value, (type, types.ModuleType))
            or type(value) in SCALARS
            or type(value).__module__ == "typing"
        ):
            return value
    return _refuse(f"cannot use `{name}`, which may differ between calls")


def _cells(tx: Tracer, body: Variable, code: types.CodeType) -> tuple[types.CellType, ...]:
    """Real cells that Dynamo takes for the traced function's own, so that methods see its variables."""
    effects = tx.output.side_effects
    read = {step.argval for step in dis.get_instructions(code) if step.opname.endswith("DEREF")}
    cells = []
    for name, cell in zip(code.co_freevars, body.closure.items if code.co_freevars else (), strict=True):
        if type(cell.unwrap()).__name__ != "CellVariable":
            _refuse("cannot use the function's variables on this torch")
        cells.append(
            types.CellType(_fixed(effects.load_cell(cell), name)) if name in read else types.CellType()
        )
        effects.id_to_variable[id(cells[-1])] = cell
        effects.keepalive.append(cells[-1])
    return tuple(cells)


def _is_plain_member(name: str, value: Any) -> bool:
    if type(value) is tuple:
        return all(_is_plain_member("", item) for item in value)
    return (
        name.startswith("__")
        or type(value) in (*SCALARS, *_DECORATORS, types.FunctionType)
        or isinstance(value, type)
    )


def _build(call: calls.Call) -> Variable:
    tx, (body, name, *given) = call.tx, call.args
    bases = [_fixed(base, f"base {number}") for number, base in enumerate(given, 1)]
    parents = [parent for base in bases for parent in getattr(base, "__mro__", ())[:-1]]
    hooks = ["__init_subclass__" in vars(parent) for parent in parents]
    if call.kwargs or any(hooks) or not all(type(base) in _METACLASSES for base in bases):
        _refuse("cannot have a metaclass or `__init_subclass__`")
    code = body.get_code()
    _check_body(code, tx.f_globals)
    cells = _cells(tx, body, code)

    def make(name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> type:
        if not all(_is_plain_member(*member) for member in namespace.items()):
            _refuse("can only define methods and constants")
        return max([type, *map(type, bases)], key=lambda meta: len(meta.__mro__))(
            name, bases, dict(namespace)
        )

    make.__prepare__ = lambda name, bases: _Namespace(tx)  # type: ignore[attr-defined]
    function = types.FunctionType(code, tx.f_globals, closure=cells)
    cls = builtins.__build_class__(function, name.as_python_constant(), *bases, metaclass=make)
    return variables.build(
        tx, cls, torch._dynamo.source.GlobalSource(tx.output.install_global_by_id(_PREFIX, cls))
    )


def build_class(*args: Any, **kwargs: Any) -> Any:
    """Stands for `__build_class__` on the traced stack."""
    return builtins.__build_class__(*args, **kwargs)


def _load(stock: Callable[[], None], tx: Tracer, instruction: Any) -> None:
    """With graph breaks the class would outlive its graph, and stock torch runs the statement itself."""
    if tracing.is_one_graph(tx) and not getattr(torch._dynamo.config, "enable_trace_load_build_class", False):
        return tx.push(pinned(tx, build_class))
    return stock()


def _reconstruct(stock: Any, source: Any, args: Any, kwargs: Any) -> None:
    if source.global_name.startswith(_PREFIX):
        _refuse("cannot be changed, returned or stored, and neither can its instances")
    return stock(*args, **kwargs)


def apply() -> Iterator[Undo]:
    yield calls.intercept(build_class, _build)
    yield instructions.handle(["LOAD_BUILD_CLASS"], _load)
    yield wrap(torch._dynamo.source.GlobalSource, "reconstruct", _reconstruct)


def probe() -> None:
    def fn(x: torch.Tensor) -> torch.Tensor:
        class Span:
            def __init__(self, values: torch.Tensor) -> None:
                self.width = values.max() - values.min()

        return Span(x).width

    assert_compiles(fn, (torch.arange(3.0),))


PATCH = Patch(
    id="python.local_classes",
    summary="Define a class inside a function that compiles whole",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
