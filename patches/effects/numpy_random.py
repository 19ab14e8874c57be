"""Dynamo swaps `np.random` for torch's generator, lacks most of its functions, and cannot branch on a draw.

Once stock has failed, each draw is made by NumPy itself, in order and before the graph.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import boundary, effects, fixes, retry, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import NotApplicable, assert_scenario

_NOT_DRAWS = ("shuffle", "get_state", "set_state", "bytes", "default_rng")


def _call(stock: Any, function: Variable, args: Any, kwargs: Any) -> Variable:
    name = getattr(function.value, "__name__", "")
    if getattr(sys.modules.get("numpy.random"), name, None) is not function.value or len(args) != 3:
        return stock(*args, **kwargs)
    tx, given, named = args
    if variables.is_export(tx) or not fixes.once_stock_fails("drawing from NumPy's own generator"):
        return stock(*args, **kwargs)
    activity.fired(PATCH.id)
    is_array = bool(given) and isinstance(given[0], torch._dynamo.variables.NumpyNdarrayVariable)
    if is_array and name in ("choice", "permutation"):
        return variables.inline(tx, _pick, [function, *given], named)
    if name in _NOT_DRAWS or isinstance(function.value, type):
        variables.decline(f"np.random.{name} is not traced. Call it before the compiled code.")
    boundary.require_top_level(tx, f"np.random.{name}")
    effects.ledger(tx).draws += 1
    return _draw(tx, name, [*map(_known, given)], {key: _known(arg) for key, arg in named.items()})


def _pick(draw: Any, members: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Drawing positions takes the same numbers from the generator as drawing the members would."""
    return members[draw(len(members), *args, **kwargs)]


def _known(arg: Variable) -> Any:
    if isinstance(arg, (torch._dynamo.variables.ListVariable, torch._dynamo.variables.TupleVariable)):
        return tuple(map(_known, arg.items))
    if isinstance(arg, torch._dynamo.variables.TensorVariable):
        variables.decline(
            "an argument of this draw is not known before the graph runs. Use torch's generators."
        )
    return variables.known(arg)


def _draw(tx: Tracer, name: str, args: list[Any], kwargs: dict[str, Any]) -> Variable:
    numpy = sys.modules["numpy"]
    try:
        example = getattr(numpy.random.RandomState(0), name)(*args, **kwargs)
    except (ValueError, TypeError) as error:
        variables.throw(tx, type(error), *error.args)
    draw = functools.partial(getattr(numpy.random, name), *args, **kwargs)
    if example is None:
        boundary.before(tx, draw)
        return variables.constant(None)
    if numpy.asarray(example).dtype.kind not in "biuf":
        variables.decline(f"np.random.{name} gives something other than numbers. Draw a position instead.")
    drawn = boundary.before(tx, lambda: _as_tensor(draw()), example=_as_tensor(example))
    if type(example) in (int, float):
        return variables.inline(tx, _number, [drawn])
    return variables.inline(tx, _array, [drawn, variables.constant(example.shape)])


def _as_tensor(value: Any) -> torch.Tensor:
    """Flat, because Dynamo guards the value of a 0-d double."""
    return torch.from_numpy(sys.modules["numpy"].ravel(value))


def _number(drawn: torch.Tensor) -> Any:
    return drawn.item()


def _array(drawn: torch.Tensor, shape: tuple[int, ...]) -> Any:
    return drawn.view(shape).numpy()


def apply() -> Iterator[Undo]:
    yield retry.driver()
    yield wrap(torch._dynamo.variables.NumpyVariable, "call_function", _call)


def probe() -> None:
    if (numpy := sys.modules.get("numpy")) is None:
        raise NotApplicable("NumPy is not installed")

    def scenario(wrap: Any) -> Any:
        step = wrap(lambda x: x * torch.from_numpy(numpy.random.beta(2, 2, size=2)))
        numpy.random.seed(0)
        return [step(torch.ones(2)) for _ in range(2)]

    state = numpy.random.get_state()
    try:
        assert_scenario(scenario)
    finally:
        numpy.random.set_state(state)


PATCH = Patch(
    id="effects.numpy_random",
    summary="Draw from `np.random`, with NumPy's own numbers, where stock torch fails",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
