"""Turns Dynamo's symbolic values into real objects while the compiled code runs.

Each call has a dict of slots. The caller's objects are put into it before the graph runs, and the graph adds
the objects that the region makes. A recipe computes one value from the slots and a node's other inputs.
"""

from __future__ import annotations

import collections
import dis
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch._dynamo import variables as kinds
from torch._dynamo.bytecode_transformation import create_instruction
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.source import GetItemSource, SyntheticLocalSource
from torch._dynamo.variables.builder import GraphArg

from dynamo_polyfills import releases
from dynamo_polyfills.hooks import tracing, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _reach
from ._sealed import Sealed, seal

Recipe = Callable[[dict[Any, Any], Sequence[Any]], Any]


class Lessons:
    """What earlier attempts to trace the frame have found out."""

    def __init__(self) -> None:
        self.reach = _reach.Reach()
        self.made_at_run_time: set[type] = set()

    @staticmethod
    def of(tx: Tracer) -> Lessons:
        return tracing.memory(tx).setdefault("modes", Lessons())


class Slots:
    """The dict of one call, as the trace sees it."""

    def __init__(self, output: Any) -> None:
        self._output = output
        self._source = SyntheticLocalSource(output.new_var("mode_slots"))
        self._keys = itertools.count()
        name = self._source.local_name
        output.pregraph_bytecode += [
            create_instruction("BUILD_MAP", arg=0),
            create_instruction("STORE_FAST", argval=name),
        ]
        example = [()] if releases.current() >= (2, 6) else []
        self.proxy = output.root_tracer.create_graph_input(name, dict, *example, source=self._source)
        self.proxy.node.meta["grapharg"] = GraphArg(self._source, (), False, None, is_tensor=False)

    def new(self) -> Any:
        """The source of an empty slot. Its `index` is the key."""
        return GetItemSource(self._source, next(self._keys))

    def key(self, source: Any) -> int:
        """The slot that holds the value of `source` while the graph runs."""
        if getattr(source, "base", None) is self._source:
            return source.index
        key, codegen = next(self._keys), PyCodegen(self._output.root_tx)
        codegen(source)
        codegen(self._source)
        store = [codegen.create_load_const(key), create_instruction("STORE_SUBSCR")]
        self._output.pregraph_bytecode += codegen.get_instructions() + store
        return key


class Handover:
    """Writes the recipes of one graph node."""

    def __init__(self, tx: Tracer, slots: Slots) -> None:
        self.tx, self.slots, self.effects = tx, slots, tx.output.side_effects
        self.inputs: list[Any] = []

    def recipe(self, variable: Variable) -> Recipe:
        if not variable.is_realized():  # Realising would guard on state that the mode goes on to change.
            return self._existing(variable.source, variable._cache.value)
        variable = variable.realize()
        if type(variable) is Sealed:
            return self._existing(variable.home, variable.real)
        if type(variable) in (kinds.TensorVariable, kinds.SymNodeVariable):
            position = len(self.inputs)
            self.inputs.append(variable.as_proxy())
            return lambda slots, inputs: inputs[position]
        if type(variable) is kinds.TupleVariable:
            return self._call(lambda *items: items, variable.items)
        if variable.source is not None and not isinstance(variable, kinds.ConstantVariable):
            return self._existing(variable.source, self._real(variable))
        if type(variable) is kinds.NestedUserFunctionVariable:
            return self._function(variable)
        if issubclass(variable.python_type(), _reach.CONTAINERS) or self._is_tracked(variable):
            return self._new(variable)
        if variable.is_python_constant():
            constant = variable.as_python_constant()
            return lambda slots, inputs: constant
        return self._unsupported(variable)

    def pending_attributes(self, variable: Variable) -> Recipe:
        """The attributes that the trace has set on an object. Dynamo no longer replays them."""
        stores = self.effects.store_attr_mutations
        # Older releases key the stores by the record of how the variable is tracked.
        keys = [variable, *map(vars(variable).get, ("mutable_local", "mutation_type"))]
        pending: dict[str, Variable] = next(
            (stores.pop(key) for key in keys if any(key is known for known in stores)), {}
        )
        return self._call(lambda *values: dict(zip(pending, values, strict=True)), list(pending.values()))

    def _call(self, function: Callable[..., Any], args: Sequence[Variable]) -> Recipe:
        recipes = [self.recipe(arg) for arg in args]
        return lambda slots, inputs: function(*(recipe(slots, inputs) for recipe in recipes))

    def _existing(self, source: Any, real: Any) -> Recipe:
        self.share(real)
        key = self.slots.key(source)
        return lambda slots, inputs: slots[key]

    def share(self, real: Any) -> None:
        """Keep the trace away from what a mode can change through `real`, from the start of the frame on."""
        reach = Lessons.of(self.tx).reach
        containers, names = set(reach.containers), set(reach.rebound)
        reach.add(real)
        loaded = {_reach.name_of(guard.originating_source) for guard in self.tx.output.guards}
        is_tracked = (reach.containers.keys() - containers) & self.effects.id_to_variable.keys()
        if is_tracked or (reach.rebound.keys() - names) & loaded:
            tracing.start_again(self.tx, "a dispatch mode shares state with the region")

    def _real(self, variable: Variable) -> Any:
        tracked = (
            real for real in self.effects.keepalive if self.effects.id_to_variable.get(id(real)) is variable
        )
        return next(tracked, vars(variable).get("value", vars(variable).get("fn")))

    def _is_tracked(self, variable: Variable) -> bool:
        return any(known is variable for known in self.effects.id_to_variable.values())

    def _new(self, variable: Variable) -> Recipe:
        """An object that the region has made. It moves into a slot, and Dynamo no longer makes it."""
        kind, home = variable.python_type(), self.slots.new()
        if kind in (list, set, collections.deque) and not isinstance(
            variable, kinds.UserDefinedObjectVariable
        ):
            bound = [variable.maxlen] if hasattr(variable, "maxlen") else []
            items = kinds.TupleVariable(variable.unpack_var_sequence(self.tx))
            make = self._call(kind, [items, *bound])
        elif kind is dict:
            pairs = [kinds.TupleVariable([key.vt, value]) for key, value in variable.items.items()]
            make = self._call(lambda *items: dict(items), pairs)
        elif isinstance(variable, kinds.UserDefinedObjectVariable) and kind.__new__ is object.__new__:
            self.share(kind)
            attributes = self.pending_attributes(variable)

            def make(slots: dict[Any, Any], inputs: Sequence[Any]) -> Any:
                return with_attributes(object.__new__(kind), attributes(slots, inputs))
        else:
            return self._unsupported(variable)
        for key in [key for key, known in self.effects.id_to_variable.items() if known is variable]:
            del self.effects.id_to_variable[key]
        seal(variable, home)
        return lambda slots, inputs: slots.setdefault(home.index, make(slots, inputs))

    def _function(self, function: Variable) -> Recipe:
        code, scope = function.code.as_python_constant(), function.f_globals
        cells = function.closure.items if function.closure else []
        rebinds = any(step.opname == "STORE_DEREF" for step in dis.get_instructions(code))
        if rebinds or function.kwdefaults or not all(map(self.effects.is_attribute_mutation, cells)):
            return self._unsupported(function)
        self.share(types.FunctionType(code, scope, closure=tuple(types.CellType() for _ in cells)))
        return self._call(
            lambda defaults, *contents: types.FunctionType(
                code, scope, None, defaults, tuple(map(types.CellType, contents))
            ),
            [function.defaults or variables.constant(None), *map(self.effects.load_cell, cells)],
        )

    def _unsupported(self, variable: Variable) -> NoReturn:
        variables.decline(
            f"a dispatch mode is given {variable}, which cannot be rebuilt at run time. "
            "Make that object, or the mode, outside the compiled region"
        )


def with_attributes(target: Any, attributes: dict[str, Any]) -> Any:
    for name, value in attributes.items():
        object.__setattr__(target, name, value)
    return target
