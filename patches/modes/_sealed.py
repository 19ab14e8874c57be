"""The variable for an object whose state is known only when the compiled code runs."""

from __future__ import annotations

import inspect
import re
from typing import Any, NoReturn

from torch._dynamo.variables import LambdaVariable, VariableTracker

from dynamo_polyfills.hooks import variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

_CONTEXT_METHODS = ("__enter__", "__exit__")


class Sealed(VariableTracker):
    """Can be passed on, stored, returned and entered. Anything that would look inside declines."""

    _nonvar_fields = {"kind", "home", "real", *VariableTracker._nonvar_fields}

    def __init__(self, kind: type | None, home: Any, real: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kind = kind
        self.home = home
        """The source that holds the object once the graph has run."""
        self.real = real
        """The object itself, if it existed before the call."""

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        variables.decline(
            "the region uses the state of a dispatch mode that it enters, which exists only at run time. "
            "Return the mode, or keep it outside, and read or change it after the compiled call"
        )

    def python_type(self) -> type:
        return self.kind or self.refuse()

    def reconstruct(self, codegen: Any) -> None:
        codegen(self.home)

    def var_getattr(self, tx: Tracer, name: str) -> Variable:
        if name not in _CONTEXT_METHODS:
            self.refuse()
        return LambdaVariable(lambda *args: self.call_method(tx, name, list(args), {}))

    def call_method(self, tx: Tracer, name: str, args: list[Variable], kwargs: Any) -> Variable:
        from ._region import Region

        if name not in _CONTEXT_METHODS:
            self.refuse()
        region = Region.of(tx)
        return region.enter(tx, self) if name == "__enter__" else region.exit(tx, self, args)


# The ways to look inside a variable differ by release, and their defaults answer as for a bare object.
_LOOKS_INSIDE = re.compile(
    r"(sq|mp|nb|tp)_.*|.*(_impl|hasattr)|unpack_var_sequence|call_function|next_variable"
)
for _name, _ in inspect.getmembers(VariableTracker, inspect.isfunction):
    if _LOOKS_INSIDE.fullmatch(_name):
        setattr(Sealed, _name, Sealed.var_getattr if "getattr" in _name else Sealed.refuse)


def seal(variable: Variable, home: Any, real: Any = None) -> None:
    """Turn a variable into a sealed one in place, so that every reference to it sees the change."""
    kind = variable.python_type()
    tracking = {k: v for k, v in vars(variable).items() if k in ("source", "mutation_type", "mutable_local")}
    variable.__class__ = Sealed
    variable.__dict__ = {**vars(Sealed(kind, home, real)), **(tracking if real is not None else {})}
