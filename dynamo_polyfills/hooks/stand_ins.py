"""Our own kinds of variable. Importing this module imports Dynamo."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable
from typing import Any, NoReturn

from torch._dynamo.variables import VariableTracker

from . import effects, recipes, variables
from .variables import Tracer, Variable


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


class Later(VariableTracker):
    """An immutable value that exists only once the effects have run, such as the time.

    It can be returned, stored, formatted, computed with and passed to effects. The trace cannot look at it.
    """

    _nonvar_fields = {"recipe", "kind", *VariableTracker._nonvar_fields}

    def __init__(self, recipe: recipes.Recipe, kind: type | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.recipe, self.kind = recipe, kind

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        variables.decline(
            "this value comes from a side effect, such as reading a clock, and is known only after the graph "
            "has run. Return it, or get it before the call and pass it in."
        )

    as_proxy = unpack_var_sequence = nb_bool_impl = call_hasattr = call_obj_hasattr = refuse

    def python_type(self) -> type:
        return self.kind or super().python_type()

    def reconstruct(self, codegen: Any) -> None:
        effects.ledger(codegen.tx).load(codegen, self.recipe)

    def attribute(self, tx: Tracer, name: str) -> Variable:
        return Later(recipes.call(operator.attrgetter(name), self.recipe))

    def call_function(self, tx: Tracer, args: Any, kwargs: Any) -> Variable:
        return Later(recipes.of_call(tx, lambda method, /, *a, **k: method(*a, **k), [self, *args], kwargs))

    var_getattr = tp_getattro_impl = attribute


class Code(VariableTracker):
    """Bytecode that leaves one value on the stack."""

    def __init__(self, generate: Callable[[Any], None], **options: Any) -> None:
        super().__init__(**options)
        self.generate = generate

    def reconstruct(self, codegen: Any) -> None:
        self.generate(codegen)
