"""A variable for an immutable object whose constructor Dynamo cannot trace. Imports Dynamo."""

from __future__ import annotations

import inspect
from typing import Any

from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.variables import LambdaVariable, VariableTracker

from . import variables
from .variables import Tracer, Variable


class Record(VariableTracker):
    """Stands for `kind(*fields.values())`. The real object is built only if it leaves the region."""

    _nonvar_fields = {"kind", "home", *VariableTracker._nonvar_fields}

    def __init__(self, kind: type, home: str, fields: dict[str, Variable], **options: Any) -> None:
        """`home` is the class's dotted import path."""
        super().__init__(**options)
        self.kind, self.home, self.fields = kind, home, fields

    def python_type(self) -> type:
        return self.kind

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
