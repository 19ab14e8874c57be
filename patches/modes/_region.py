"""Records in the graph where dispatch modes are made, entered and left. `_split` acts on these marks."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo import variables as kinds
from torch.utils._python_dispatch import TorchDispatchMode

from dynamo_polyfills.hooks import cache_keys, tracing, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _split
from ._handover import Handover, Lessons, Slots, with_attributes
from ._sealed import Sealed, seal

_RUN_LIKE_EAGER = ("autograd_function_apply", "tag_activation_checkpoint")


class Region:
    """The dispatch modes of one trace."""

    def __init__(self, output: Any) -> None:
        self.slots = Slots(output)
        self.open: list[tuple[Variable, torch.fx.Node]] = []
        output.compiler_fn = _split.Backend(output.compiler_fn)

    @staticmethod
    def of(tx: Tracer) -> Region:
        if variables.is_export(tx):
            variables.decline("an exported program cannot hold a dispatch mode. Enter it around the call")
        if tx.output.current_tracer.parent is not None or torch._C._functorch.peek_interpreter_stack():
            variables.decline(
                "a dispatch mode is used inside a checkpoint, a branch, an autograd.Function or a torch.func "
                "transform. Enter it around that call"
            )
        if not hasattr(tx.output, "polyfills_modes"):
            tx.output.polyfills_modes = Region(tx.output)
        return tx.output.polyfills_modes

    def construct(self, tx: Tracer, kind: type, args: Sequence[Variable], kwargs: Any) -> Variable:
        handover, home = Handover(tx, self.slots), self.slots.new()
        handover.share(kind)
        positional = handover.recipe(kinds.TupleVariable(list(args)))
        named = {name: handover.recipe(value) for name, value in kwargs.items()}

        def make_mode(slots: dict[Any, Any], *inputs: Any) -> None:
            keywords = {name: recipe(slots, inputs) for name, recipe in named.items()}
            slots[home.index] = kind(*positional(slots, inputs), **keywords)

        self._mark(handover, make_mode, 0)
        return Sealed(kind, home)

    def enter(self, tx: Tracer, mode: Variable, base: Any = None) -> Variable:
        """Enter a mode through the methods of `base`, or else its own."""
        kind = base or mode.python_type()
        handover, result = Handover(tx, self.slots), self.slots.new()
        prepared = self._prepare(handover, mode)
        self._refuse_pending_stores(tx)
        _refuse_handlers(tx, mode)

        def enter_mode(slots: dict[Any, Any], *inputs: Any) -> None:
            real = prepared(slots, inputs)
            slots[result.index] = kind.__enter__(real)
            slots.setdefault(_split.EXITS, []).append(kind.__exit__.__get__(real))

        self.open.append((mode, self._mark(handover, enter_mode, 1)))
        returns_itself = kind.__enter__ is TorchDispatchMode.__enter__ or _is_flop_counter(kind)
        return mode if returns_itself else Sealed(None, result)

    def exit(self, tx: Tracer, mode: Variable, error: Sequence[Variable]) -> Variable:
        if not all(part.is_python_constant() and part.as_python_constant() is None for part in error):
            variables.decline("an exception leaves the block of a dispatch mode. Catch it inside the block")
        if not self.open or self.open[-1][0] is not mode:
            variables.decline("dispatch modes must be left in the reverse order of entering them")
        self._refuse_pending_stores(tx)
        node = self.open.pop()[1]
        body = []
        while (node := node.next).op != "root":
            _refuse_unless_eager_runs_it(node)
            body.append(node)

        def exit_mode(slots: dict[Any, Any], *kept: Any) -> None:
            slots[_split.EXITS].pop()(None, None, None)

        # Dynamo drops indexing whose result is unused, but the mode is to see it.
        handover = Handover(tx, self.slots)
        handover.inputs += [tx.output.current_tracer.proxy(node) for node in body if _is_unused_tensor(node)]
        self._mark(handover, exit_mode, -1)
        return variables.constant(None)

    def check_operator(self, tx: Tracer) -> None:
        """Called for each operator that is traced."""
        for mode, _ in self.open:
            _refuse_handlers(tx, mode)

    def tracks_modules(self) -> bool:
        """Whether an open mode may have registered global module hooks, as `FlopCounterMode` does."""
        return any(mode.python_type().__enter__ is not TorchDispatchMode.__enter__ for mode, _ in self.open)

    def run_global_hooks(self, tx: Tracer, table: str, module: Variable, *values: Variable) -> None:
        """Call the hooks in one of `torch.nn`'s global tables that the trace has not seen."""
        if module.source is None or tx.output.current_tracer.parent is not None:
            variables.decline(
                "the dispatch mode may watch modules, and this one is made in the region or called inside a "
                "checkpoint, a branch or an autograd.Function. Enter the mode around the compiled call"
            )
        key, hooks = self.slots.key(module.source), getattr(torch.nn.modules.module, table)
        traced = set(hooks)
        handover, counts = Handover(tx, self.slots), []
        for value in values:
            tensors = _tensors_in(value)
            handover.inputs += [tensor.as_proxy() for tensor in tensors]
            counts.append(None if tensors == [value.realize()] else len(tensors))

        def module_hooks(slots: dict[Any, Any], *inputs: Any) -> None:
            rest = iter(inputs)
            given = [next(rest) if n is None else tuple(next(rest) for _ in range(n)) for n in counts]
            for handle, hook in list(hooks.items()):
                if handle not in traced and hook(slots[key], *given) is not None:
                    raise RuntimeError("dynamo-polyfills: a dispatch mode's module hook replaced a value")

        self._mark(handover, module_hooks, 0)

    def _prepare(self, handover: Handover, mode: Variable) -> Callable[..., Any]:
        """A recipe for the real mode in the state that the trace has given it. The mode ends up sealed."""
        if type(mode) is Sealed:
            return handover.recipe(mode)
        if mode.source is None:
            kind = mode.python_type()
            try:
                return handover.recipe(mode)
            except torch._dynamo.exc.Unsupported as error:
                construct_at_run_time(handover.tx, kind, error)
        existing, attributes = handover.recipe(mode), handover.pending_attributes(mode)
        seal(mode, mode.source, mode.value)
        return lambda slots, inputs: with_attributes(existing(slots, inputs), attributes(slots, inputs))

    def _refuse_pending_stores(self, tx: Tracer) -> None:
        effects, names = tx.output.side_effects, Lessons.of(tx).reach.named
        for variable in effects.id_to_variable.values():
            if variable.source is not None and effects.has_pending_mutation(variable):
                if stale := [name for name in names if effects.has_pending_mutation_of_attr(variable, name)]:
                    variables.decline(
                        f"the region assigns to `{stale[0]}`, which a dispatch mode uses before compiled "
                        "code makes the assignment. Assign to it outside the region"
                    )

    def _mark(self, handover: Handover, action: Callable[..., None], depth_change: int) -> torch.fx.Node:
        args = (self.slots.proxy, *handover.inputs)
        node = handover.tx.output.create_proxy("call_function", action, args, {}).node
        node.meta[_split.DEPTH_CHANGE] = depth_change
        return node


def construct_at_run_time(tx: Tracer, kind: type, error: Any) -> None:
    """Trace the frame again, with the constructor of this mode left to run on every call."""
    deferred = Lessons.of(tx).made_at_run_time
    if kind in deferred:
        raise error
    error.remove_from_stats()
    deferred.add(kind)
    tracing.start_again(tx, "a dispatch mode is made at run time")


def _refuse_handlers(tx: Tracer, mode: Variable) -> None:
    """The mode runs inside the graph, where the traced handlers are gone. Torch's counter only counts."""
    counter = getattr(sys.modules.get("torch.utils.flop_counter"), "FlopCounterMode", None)
    if mode.python_type() is not counter and any(map(_catches, tracing.stack(tx))):
        variables.decline(
            "a `try` in the region could not catch what a dispatch mode raises. Catch it around the call"
        )


def _catches(frame: Tracer) -> bool:
    handlers = tracing.handlers(frame)
    return "except" in handlers or ("with" in handlers and "suppress" in frame.f_code.co_names)


def _is_flop_counter(kind: Any) -> bool:
    module = sys.modules.get("torch.utils.flop_counter")
    return module is not None and kind.__enter__ is module.FlopCounterMode.__enter__


def _is_unused_tensor(node: torch.fx.Node) -> bool:
    return not node.users and isinstance(node.meta.get("example_value"), torch.Tensor)


def _tensors_in(value: Variable) -> list[Variable]:
    value = value.realize()
    if isinstance(value, (kinds.BaseListVariable, kinds.ConstDictVariable)):
        items = value.items.values() if isinstance(value.items, dict) else value.items
        return [tensor for item in items for tensor in _tensors_in(item)]
    return [value] if isinstance(value, kinds.TensorVariable) else []


def _refuse_unless_eager_runs_it(node: torch.fx.Node) -> None:
    target = node.target
    if isinstance(target, torch._ops.HigherOrderOperator):
        is_foreign = target.name() not in _RUN_LIKE_EAGER
    else:
        is_foreign = str(target).startswith(f"{cache_keys.NAMESPACE}.")
    if is_foreign:
        variables.decline(
            f"a dispatch mode would see `{target}`, which stands for Python code that it does not see in "
            "eager mode. Move that code out of the mode's block"
        )
