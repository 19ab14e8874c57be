"""What `python.exit_stack` traces. Imports Dynamo."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dynamo.variables import VariableTracker
from torch._dynamo.variables.ctx_manager import ContextWrappingVariable

from dynamo_polyfills.hooks import calls, variables
from dynamo_polyfills.hooks.variables import Tracer, Variable


class _Sealed(VariableTracker):
    """A callable that exists only in the trace. Whatever holds it cannot cross a graph break."""

    _nonvar_fields = {"action", *VariableTracker._nonvar_fields}

    def __init__(self, action: Callable[[Tracer, list[Variable]], Variable], **options: Any) -> None:
        super().__init__(**options)
        self.action = action

    def call_function(self, tx: Tracer, args: Any, kwargs: Any) -> Variable:
        result = self.action(tx, args)
        return variables.constant(None) if result is None else result

    def reconstruct(self, codegen: Any) -> None:
        variables.decline("an ExitStack made in the region cannot leave it. Close it before the region ends.")


class _Adapter:
    def __init__(self, enter: Any, leave: Any) -> None:
        self.actions = (enter, leave)

    def __enter__(self) -> Any:
        return self.actions[0]()

    def __exit__(self, *exception: Any) -> Any:
        return self.actions[1](*exception)


def _enter_adapted(stack: Any, enter: Any, leave: Any) -> Any:
    return stack.enter_context(_Adapter(enter, leave))


def adapt(call: calls.Call) -> Variable | None:
    manager = [*call.args, *call.kwargs.values()][-1]
    if not isinstance(manager, ContextWrappingVariable):
        return None
    actions = _Sealed(lambda tx, _: manager.enter(tx)), _Sealed(lambda tx, args: manager.exit(tx, *args))
    return variables.inline(call.tx, _enter_adapted, [call.args[0], *actions])


class Stack:
    """`ExitStack`, in the Python that every release traces."""

    def __init__(self, seal: Any) -> None:
        self.seal = seal
        self.exits: list[Any] = []

    def __enter__(self) -> Stack:
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        suppressed = False
        while self.exits:
            leave = self.exits.pop()
            try:
                if leave(kind, error, traceback) and kind is not None:
                    suppressed, kind, error, traceback = True, None, None, None
            except Exception as replacement:
                if not self.__exit__(type(replacement), replacement, None):
                    raise
                return True
        return suppressed

    def enter_context(self, cm: Any) -> Any:
        result = cm.__enter__()
        self.exits.append(cm.__exit__)
        return result

    def push(self, exit: Any) -> Any:
        self.exits.append(exit.__exit__ if hasattr(exit, "__exit__") else exit)
        return exit

    def callback(self, callback: Any, /, *args: Any, **kwargs: Any) -> Any:
        def leave(*exception: Any) -> None:
            callback(*args, **kwargs)

        self.exits.append(leave)
        return callback

    def pop_all(self) -> Stack:
        other = Stack(self.seal)
        other.exits, self.exits = self.exits, []
        return other

    def close(self) -> None:
        self.__exit__(None, None, None)


def _new_stack(seal: Any) -> Stack:
    return Stack(seal)


def construct(call: calls.Call) -> Variable | None:
    if call.args or call.kwargs:
        return None
    return variables.inline(call.tx, _new_stack, [_Sealed(lambda tx, _: None)])
