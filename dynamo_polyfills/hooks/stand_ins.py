"""Variables for objects that Dynamo has none for. Importing this module imports Dynamo."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from typing import Any

from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.variables import LambdaVariable, VariableTracker

from . import boundary, variables
from .variables import Tracer, Variable


class StandIn(VariableTracker):
    """A subclass defines `get_x(tx)` for each attribute and `do_x(tx, *args)` for each method."""

    kind: type

    def recipe(self) -> tuple[Callable[..., Any], list[Variable]]:
        """The call that makes the real object, if it outlives the graph and has no source."""
        variables.decline(f"this {self.kind.__name__} cannot leave the compiled region")

    def python_type(self) -> type:
        return self.kind

    def var_getattr(self, tx: Tracer, name: str) -> Variable:
        if hasattr(type(self), f"get_{name}"):
            return getattr(self, f"get_{name}")(tx)
        if not hasattr(type(self), f"do_{name}"):
            variables.decline(f"{self.kind.__name__}.{name} is not supported here. Use it outside the region")
        return LambdaVariable(lambda *args, **kwargs: self.call_method(tx, name, args, kwargs))

    tp_getattro_impl = var_getattr

    def call_method(self, tx: Tracer, name: str, args: Any, kwargs: Any) -> Variable:
        if not hasattr(type(self), f"do_{name}"):
            return super().call_method(tx, name, args, kwargs)
        result = getattr(self, f"do_{name}")(
            tx, *(arg.realize() for arg in args), **{key: arg.realize() for key, arg in kwargs.items()}
        )
        return variables.constant(None) if result is None else result

    def call_obj_hasattr(self, tx: Tracer, name: str) -> Variable:
        return variables.constant(hasattr(self.kind, name))

    call_hasattr = call_obj_hasattr

    def reconstruct(self, codegen: Any) -> None:
        boundary.write_call(codegen, *self.recipe())


class Record(StandIn):
    """Stands for the immutable `kind(*fields.values())`, which is built only if it leaves the region."""

    _nonvar_fields = {"kind", "home", *VariableTracker._nonvar_fields}

    def __init__(self, kind: type, home: str, fields: dict[str, Variable], **options: Any) -> None:
        """`home` is the class's dotted import path."""
        super().__init__(**options)
        self.kind, self.home, self.fields = kind, home, fields

    def reconstruct(self, codegen: Any) -> None:
        codegen.add_push_null(lambda: codegen.load_import_from(*self.home.rsplit(".", 1)))
        codegen.foreach(self.fields.values())
        codegen.extend_output(create_call_function(len(self.fields), False))

    def var_getattr(self, tx: Tracer, name: str) -> Variable:
        if name in self.fields:
            return self.fields[name]
        if name == "__class__":
            return variables.build(tx, self.kind, variables.pin(tx, self.kind))
        if inspect.isfunction(method := vars(self.kind).get(name)):
            return LambdaVariable(lambda *args, **kwargs: variables.inline(tx, method, [self, *args], kwargs))
        variables.decline(f"`{name}` of a {self.kind.__name__} is not traced. Read it outside the region.")

    def call_method(self, tx: Tracer, name: str, args: Any, kwargs: Any) -> Variable:
        return self.var_getattr(tx, name).call_function(tx, args, kwargs)

    def call_hasattr(self, tx: Tracer, name: str) -> Variable:
        return variables.constant(name in self.fields or hasattr(self.kind, name))

    tp_getattro_impl, call_obj_hasattr = var_getattr, call_hasattr


class Method(VariableTracker):
    """A bound method whose calls go to a function of ours."""

    def __init__(self, owner: Variable, name: str, call: Callable[..., Variable], **options: Any) -> None:
        super().__init__(**options)
        self.owner, self.name, self.call = owner, name, call

    def python_type(self) -> type:
        return types.MethodType

    def call_function(self, tx: Tracer, args: Any, kwargs: Any) -> Variable:
        return self.call(tx, list(args), dict(kwargs))

    def reconstruct(self, codegen: Any) -> None:
        codegen(self.owner)
        codegen.append_output(codegen.create_load_attr(self.name))


class Code(VariableTracker):
    """Bytecode that leaves one value on the stack."""

    def __init__(self, generate: Callable[[Any], None], **options: Any) -> None:
        super().__init__(**options)
        self.generate = generate

    def reconstruct(self, codegen: Any) -> None:
        self.generate(codegen)
