"""`int(np.ceil(rows / 2))` and `if width % np.lcm(8, 8)` stop a trace: Dynamo takes NumPy values for tensors.

Where the program needs a Python number and the value comes from Python numbers alone, NumPy computes it.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import calls, instructions, nodes, retry, tensors, tracing, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import NotApplicable, assert_compiles

from . import _numpy_dtypes
from ._mirror import Mirror, Rules, Unknown
from ._tracing import after_failure

ID = "python.numpy_constants"
_AS_WRITTEN = "polyfills_numpy_arguments"
_CONSUMERS = (
    *(bool, complex, float, int, range, round, operator.index, operator.not_, operator.truth),
    *(math.ceil, math.floor, math.trunc, math.exp, math.log, math.log2, math.sqrt),
)
_JUMPS = [
    *(f"POP_JUMP{way}_IF_{truth}" for way in ("", "_FORWARD", "_BACKWARD") for truth in ("TRUE", "FALSE")),
    *("JUMP_IF_TRUE_OR_POP", "JUMP_IF_FALSE_OR_POP"),
]


def _is_numpy(variable: Variable) -> bool:
    return type(variable.unwrap()).__name__ == "NumpyNdarrayVariable"


def _original(target: Any) -> Callable[..., Any]:
    """The NumPy call that a graph node stands for."""
    kind = type(target).__name__
    if kind == "numpy_operator_wrapper":
        return target.op
    if kind == "numpy_method_wrapper":
        return lambda value, *args, **kwargs: getattr(value, target.method)(*args, **kwargs)
    if kind == "numpy_to_tensor_wrapper" and "random" not in target.f.__module__:
        twins = torch._dynamo.variables.misc.get_np_to_tnp_map()
        if "empty" not in target.f.__name__:
            return next(real for real, twin in twins.items() if twin is target.f)
    raise Unknown


class _Replay:
    """Computes a node again with NumPy itself."""

    def __init__(self, tx: Tracer, fixes_sizes: bool) -> None:
        self.tx, self.fixes_sizes = tx, fixes_sizes
        self.sizes: list[Any] = []
        self.value = functools.cache(self._value)

    def _value(self, node: torch.fx.Node) -> Any:
        fake = node.meta.get("example_value")
        if isinstance(fake, (torch.SymInt, torch.SymFloat)) and self.fixes_sizes and fake.node.has_hint():
            self.sizes.append(fake)
            return fake.node.hint
        function = _original(node.target)
        given = node.meta.get(_AS_WRITTEN, node.args)
        args, kwargs = torch.fx.node.map_arg((given, node.kwargs), self.value)
        value = function(*args, **kwargs)
        # An array may have been written to since, also through a view. A scalar cannot.
        if isinstance(value, sys.modules["numpy"].ndarray) and nodes.writes(self.tx, fake):
            raise Unknown
        return value


def _fold(tx: Tracer, use: Callable[..., Any], args: list[Variable], fixes_sizes: bool) -> Variable | None:
    replay = _Replay(tx, fixes_sizes and tracing.forbids_breaks(tx))
    mirror = Mirror(tx, Rules())
    try:
        with sys.modules["numpy"].errstate(all="raise"):
            values = [
                replay.value(arg.as_proxy().node) if _is_numpy(arg) else mirror.value(arg) for arg in args
            ]
            result = mirror.variable(use(*values))
    except (Unknown, Exception):  # Stock torch reports the program's own errors.
        return None
    for size in replay.sizes:
        torch.fx.experimental.symbolic_shapes.guard_scalar(size)
    activity.fired(ID)
    return result


def _consume(call: calls.Call) -> Variable | None:
    if call.kwargs or not any(map(_is_numpy, call.args)):
        return None
    if (
        found := _fold(call.tx, call.function, call.args, fixes_sizes=call.function in (range, round))
    ) is not None:
        return found
    # Some releases can keep such a number symbolic, which is better than a guard on the size.
    graph = call.tx.output.graph
    before = set(graph.nodes)

    def with_fixed_sizes() -> Variable | None:
        if (found := _fold(call.tx, call.function, call.args, fixes_sizes=True)) is not None:
            for node in reversed(graph.nodes):
                if node not in before and node.op != "placeholder":
                    graph.erase_node(node)
        return found

    return after_failure(call.stock, with_fixed_sizes)


def _jump(stock: Callable[[], None], tx: Tracer, instruction: Any) -> None:
    if _is_numpy(tx.stack[-1]) and (truth := _fold(tx, bool, tx.stack[-1:], fixes_sizes=True)) is not None:
        keeps_operand = instruction.opname.endswith("OR_POP")
        if keeps_operand and truth.as_python_constant() == ("TRUE" in instruction.opname):
            return tx.jump(instruction)
        tx.stack[-1] = truth
    return stock()


def _method(stock: Any, array: Variable, args: Any, kwargs: Any) -> Variable:
    if len(args) == 4 and args[1] in ("item", "tolist") and not args[2]:
        if (found := _fold(args[0], operator.methodcaller(args[1]), [array], fixes_sizes=False)) is not None:
            return found
    return stock(*args, **kwargs)


def _index(call: calls.Call) -> Variable | None:
    if len(call.args) == 2 and _is_numpy(call.args[1]):
        if isinstance(call.args[0], torch._dynamo.variables.lists.BaseListVariable):
            if (index := _fold(call.tx, operator.index, call.args[1:], fixes_sizes=True)) is not None:
                return variables.build(call.tx, operator.getitem).call_function(
                    call.tx, [call.args[0], index], {}
                )
    return None


def _is_arithmetic(node: Any) -> bool:
    """Whether it is NumPy's arithmetic, which gives a scalar and never an array without dimensions."""
    with contextlib.suppress(Unknown, StopIteration):
        function = _original(getattr(node, "target", None))
        return function is operator.truediv or isinstance(function, sys.modules["numpy"].ufunc)
    return False


def _promote(tx: Tracer, node: torch.fx.Node, stock: Callable[[], Variable]) -> Variable:
    if retry.in_force():
        if not type(node.target).__name__.startswith("numpy_"):
            _numpy_dtypes.narrow(tx, node, [*map(_is_arithmetic, node.args)])
        with contextlib.suppress(Unknown, StopIteration):
            given = node.args
            _numpy_dtypes.widen(tx, node, _original(node.target))
            node.meta[_AS_WRITTEN] = given
    return stock()


def apply() -> Iterator[Undo]:
    yield nodes.install()
    yield tensors.intercept_nodes(_promote)
    for function in _CONSUMERS:
        yield calls.intercept(function, _consume, lazy=True)
    yield calls.intercept(operator.getitem, _index, lazy=True)
    yield wrap(torch._dynamo.variables.NumpyNdarrayVariable, "call_method", _method)
    yield instructions.handle(_JUMPS, _jump)


def probe() -> None:
    if (numpy := sys.modules.get("numpy")) is None:
        raise NotApplicable("NumPy is not installed")
    assert_compiles(lambda x: x.repeat(round(numpy.ceil(1.5))) if numpy.lcm(2, 3) else x, (torch.ones(2),))


PATCH = Patch(
    id=ID,
    summary="Use NumPy arithmetic on Python numbers as a size, an index or a condition",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
