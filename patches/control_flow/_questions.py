"""Python's questions about a joined value, whose answer may depend on the path.

y = x.clamp(max=1) if x.sum() > 0 else x
y.shape, y.dtype, y + 1         # known to be the same on every path
isinstance(y, nn.Parameter)     # asked of each tensor that `y` may be; they have to agree
y is x                          # becomes a bool that the graph computes
id(y), y.grad, y.stride()       # declined, as is whatever is not allowed here
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch._dynamo import variables as kinds

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import calls, instructions, nodes, tensors, truths, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.tracing import current
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Undo

from . import _aliases, _layouts, _tracking
from ._graph import call, decline, fake, is_tensor, notes, storage, to_number
from ._logic import Condition
from ._predicate import flag
from ._structure import type_of

_SAME_ATTRIBUTES = frozenset(
    """
    H T data device dtype imag is_cpu is_cuda is_meta is_mkldnn is_mps is_nested is_quantized is_sparse
    is_sparse_csr is_xla is_xpu itemsize layout mH mT names nbytes ndim real shape
    """.split()
)
_SAME_ANSWERS = frozenset(
    """
    __bool__ __contains__ __float__ __index__ __int__ __iter__ __len__ __setitem__ allclose dim element_size
    equal get_device is_complex is_floating_point is_nonzero is_signed item ndimension nelement numel size
    tolist type
    """.split()
)
"""Methods that give something other than tensors, and that look at nothing but sizes, type and values."""
_ABOUT_LAYOUT = ("dim_order", "is_contiguous", "storage_offset", "stride")


def hooks() -> Iterator[Undo]:
    yield instructions.handle(["IS_OP"], _is_instruction)
    yield instructions.handle(["LOAD_ATTR"], _class_instruction)
    yield instructions.handle(["CONTAINS_OP"], _in_instruction)
    yield tensors.wrap_attributes(_attribute)
    yield wrap(kinds.TensorVariable, "call_method", _method)
    keys = getattr(kinds, "hashable", None)
    yield wrap(keys.HashableTracker if keys else kinds.ConstDictVariable._HashableTracker, "__init__", _key)
    with activity.applying(""):
        for function in (operator.is_, operator.is_not):
            yield calls.intercept(function, _is_call)
        for asker in (isinstance, type, hasattr):
            yield calls.intercept(asker, _ask_each, lazy=True)
        yield calls.intercept(getattr, _class_attribute, lazy=True)
        for builtin in (id, hash, setattr, delattr, vars):
            yield calls.intercept(builtin, _about_the_object, lazy=True)


def _fake(value: Variable) -> torch.Tensor | None:
    """Of a tensor that the trace has computed. An input that is still lazy is no joined value."""
    return fake(value.unwrap()) if value.is_realized() and is_tensor(value.unwrap()) else None


def _may_be_another(tx: Tracer, value: Variable) -> bool:
    """Whether on some path it is the very object that something else holds."""
    return id(_fake(value)) in notes(tx).candidates


def _refuse(tx: Tracer, value: Variable, question: str) -> NoReturn:
    noted = notes(tx).candidates.get(id(_fake(value))) or notes(tx).frozen.get(id(value))
    where = f" at {noted[-1]}" if noted else ""
    decline(
        f"{question} depends on the path that a data-dependent branch or loop{where} took. Ask inside the "
        "branch, or set a flag there."
    )


def _attribute(stock: Any, tensor: Variable, args: Any, kwargs: Any) -> Variable:
    tx, name = args
    if name in _SAME_ATTRIBUTES or callable(getattr(torch.Tensor, name, None)):
        return stock(*args, **kwargs)
    like, is_joined = fake(tensor), _may_be_another(tx, tensor)
    if not isinstance(like, torch.Tensor):
        return stock(*args, **kwargs)
    if not hasattr(torch.Tensor, name):
        in_doubt = is_joined and any(_has(tx, each, name) for each in _candidates(tx, tensor)[1:])
    else:
        in_doubt = not _tracking.is_certain(tx, like)
        if name != "requires_grad":
            in_doubt = in_doubt or storage(like) in notes(tx).aliases or _layouts.is_in_doubt(tx, like)
    return _refuse(tx, tensor, f"`.{name}`") if in_doubt else stock(*args, **kwargs)


def _has(tx: Tracer, tensor: Variable, name: str) -> bool:
    return variables.build(tx, hasattr).call_function(tx, [tensor, variables.constant(name)], {}).value


def _method(stock: Any, tensor: Variable, args: Any, kwargs: Any) -> Variable:
    (tx, name, *_), like = args, fake(tensor)
    if name in _SAME_ANSWERS or not isinstance(like, torch.Tensor) or like.layout is not torch.strided:
        return stock(*args, **kwargs)
    has_other_layouts, is_copy = _layouts.is_in_doubt(tx, like), storage(like) in notes(tx).aliases
    if name in _ABOUT_LAYOUT:
        if has_other_layouts:
            _layouts.refuse(tx, like, f"`{name}()` would show that")
        return stock(*args, **kwargs)
    if not (has_other_layouts or is_copy or name.endswith("_")):
        return stock(*args, **kwargs)
    before, result = nodes.writes(tx, like), stock(*args, **kwargs)
    if name.endswith("_") and not name.endswith("__") and nodes.writes(tx, like) == before:
        in_doubt = _may_be_another(tx, tensor)  # It changes the object, as `requires_grad_` does.
    else:
        parts = getattr(result, "items", None) or [result]
        is_computed = name.endswith("__") or all(map(is_tensor, parts))
        is_a_hook = name in ("register_hook", "retain_grad") and not _may_be_another(tx, tensor)
        in_doubt = (has_other_layouts or is_copy) and not (is_computed or is_a_hook)
    return _refuse(tx, tensor, f"what `{name}()` does") if in_doubt else result


def _key(stock: Any, _: Any, args: Any, kwargs: Any) -> None:
    if args and (tx := current()) and _may_be_another(tx, args[0]):
        _refuse(tx, args[0], "which key of a dict or set a tensor is")
    stock(*args, **kwargs)


def _in_instruction(stock: Callable[[], None], tx: Tracer, _: Any) -> None:
    """Where `_key` declines, some releases go on to compare values."""
    item, container = tx.stack[-2:]
    if _may_be_another(tx, item) and not issubclass(type_of(container), (list, tuple, torch.Tensor)):
        _refuse(tx, item, "which key of a dict or set a tensor is")
    stock()


def _about_the_object(asked: calls.Call) -> None:
    for value in asked.args[:1]:
        is_container = asked.function is id and id(value) in notes(asked.tx).frozen
        if is_container or _may_be_another(asked.tx, value):
            _refuse(asked.tx, value, f"which object `{asked.function.__name__}` is given")


def _candidates(tx: Tracer, value: Variable) -> list[Variable]:
    """The variable itself, which stands for a new tensor, and the older ones that it may be."""
    noted = notes(tx).candidates.get(id(fake(value)))
    return [value, *(noted.older if noted else ())]


def _ask_each(asked: calls.Call) -> Variable | None:
    tx, args = asked.tx, asked.args
    if not args or not _may_be_another(tx, args[0]):
        return None
    noted, function = notes(tx).candidates[id(_fake(args[0]))], variables.build(tx, asked.function)
    answers = [function.call_function(tx, [each, *args[1:]], {}) for each in noted.older]
    answers += [asked.stock()] if noted.may_be_new else []
    if len({answer.as_python_constant() for answer in answers}) > 1:
        _refuse(tx, args[0], f"the answer of `{asked.function.__name__}`")
    return answers[0]


def _class_attribute(asked: calls.Call) -> Variable | None:
    if _may_be_another(asked.tx, asked.args[0]) and variables.known(asked.args[1]) == "__class__":
        return variables.build(asked.tx, type).call_function(asked.tx, asked.args[:1], {})
    return None


def _class_instruction(stock: Callable[[], None], tx: Tracer, instruction: Any) -> None:
    """Later releases answer `__class__` without asking the tensor's variable, or `getattr`."""
    if instruction.argval == "__class__" and _may_be_another(tx, tx.stack[-1]):
        noted = notes(tx).candidates[id(_fake(tx.stack[-1]))]
        variables.build(tx, type).call_function(tx, tx.stack[-1:], {})  # Declines unless they agree.
        tx.stack[-1] = tx.stack[-1] if noted.may_be_new else noted.older[0]
    stock()


def _is_instruction(stock: Callable[[], None], tx: Tracer, instruction: Any) -> None:
    if (answer := _identity(tx, *tx.stack[-2:], negate=bool(instruction.argval))) is None:
        return stock()
    tx.stack[-2:] = [answer]


def _is_call(asked: calls.Call) -> Variable | None:
    return _identity(asked.tx, *asked.args, negate=asked.function is operator.is_not)


def _identity(tx: Tracer, first: Variable, second: Variable, *, negate: bool) -> Variable | None:
    """`first is second`, or None where stock's answer holds on every path."""
    if (answer := truths.identity(tx, first, second, negate=negate)) is not None:
        return answer
    if not any(_is_joined(tx, value) for value in (first, second)):
        return None
    first, second = first.realize(), second.realize()
    if is_tensor(first) and is_tensor(second):
        when = _when_identical(tx, first, second)
        if isinstance(when, bool):
            return variables.constant(when != negate)
        return to_number(tx, call(tx, torch.logical_not if negate else torch.clone, flag(tx, when, {})))
    if type_of(first) is type_of(second):
        _refuse(tx, first if _is_joined(tx, first) else second, "the answer of `is`")
    return variables.constant(negate)


def _is_joined(tx: Tracer, value: Variable) -> bool:
    is_number = value.is_realized() and isinstance(value.unwrap(), kinds.SymNodeVariable)
    is_chosen = is_number and value.as_proxy().node in notes(tx).backing
    return is_chosen or id(value.unwrap()) in notes(tx).frozen or _may_be_another(tx, value)


def _when_identical(tx: Tracer, first: Variable, second: Variable) -> Condition:
    if fake(first) is fake(second):
        return True
    one, other = (_aliases.all_origins(tx, fake(value)) for value in (first, second))
    if one is not None and other is not None:
        logic = notes(tx).logic
        return logic.any(logic.both(one[key], other[key]) for key in one if key in other)
    mine, theirs = ({id(fake(each)) for each in _candidates(tx, value)} for value in (first, second))
    if mine & theirs or (_may_be_another(tx, first) and _may_be_another(tx, second)):
        _refuse(tx, first if _may_be_another(tx, first) else second, "the answer of `is`")
    return False
