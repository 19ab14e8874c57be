"""Dynamo traces through `functools.lru_cache` and `cache` as if they were not there.

So a cached function follows later changes that eager mode does not see, and repeats its random draws and
side effects on every call. The body is still traced first, and what it turns out to do decides:

- It computes a constant, or only logs: the trace stands, and the real function is called as an effect.
- It builds a tensor or another mutable object, or changes something: the real function is called while
  compiling, and the compiled code reads the cache.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import effects, guards, methods, objects, recipes, sites, tracing, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario

from ._cache_entries import MISSING, Cache, Entry, Uses, check_layout
from ._cache_trial import Trial, attempt, is_immutable, same

_WRAPPER = type(functools.cache(len))
_untraceable: weakref.WeakSet[Any] = weakref.WeakSet()
"""The cached functions that have to run for real."""


@dataclass
class _Call:
    tx: Tracer
    cache: Cache
    args: list[Variable]
    kwargs: dict[str, Variable]

    def values(self, specialise: bool = False) -> tuple[list[Any], dict[str, Any]] | None:
        """The real arguments, if they are known and hashable."""
        args = [self._value(arg, specialise) for arg in self.args]
        kwargs = {name: self._value(arg, specialise) for name, arg in self.kwargs.items()}
        if any(value is objects.UNKNOWN for value in (*args, *kwargs.values())):
            return None
        try:
            hash(self.cache.key(args, kwargs))
        except TypeError:
            return None
        return args, kwargs

    def _value(self, arg: Variable, specialise: bool) -> Any:
        kinds = torch._dynamo.variables
        if isinstance(arg, kinds.SymNodeVariable):
            return arg.evaluate_expr() if specialise else objects.UNKNOWN
        if isinstance(arg, kinds.TensorVariable):
            return objects.UNKNOWN
        return arg.as_python_constant() if arg.is_python_constant() else objects.behind(arg)

    def owners(self) -> list[Variable]:
        """The arguments that stand for an object which may be another one on the next call."""
        every = (*self.args, *self.kwargs.values())
        return [
            arg
            for arg in every
            if not arg.is_python_constant() and objects.behind(arg) is not objects.UNKNOWN
        ]

    def count(self, args: list[Any], kwargs: dict[str, Any]) -> None:
        """As `repeat` for a pure function. A run of calls on constants is one effect, which is cheaper."""
        if self.owners() or effects.nesting(self.tx):
            return self.repeat(quiet=True)
        book = effects.ledger(self.tx)
        effect, uses = book.notes.get(Uses, (None, None))
        if not book.effects or book.effects[-1] is not effect:
            uses = Uses()
            effect = effects.record(self.tx, "a cached function", recipes.Recipe(uses.make), quiet=True)
            book.notes[Uses] = effect, uses
        uses.add(self.cache, args, kwargs)

    def repeat(self, **options: Any) -> None:
        """Call the real function on every run."""
        function = functools.partial(self.cache.use, sites.caller(self.tx, self.cache.wrapper))
        owners = set(map(id, self.owners()))

        def keep(arg: Variable) -> recipes.Recipe:
            return recipes.operand(arg) if id(arg) in owners else recipes.snapshot(self.tx, arg)

        named = {name: keep(arg) for name, arg in self.kwargs.items()}
        effects.record(
            self.tx, "a cached function", recipes.call(function, *map(keep, self.args), **named), **options
        )


def _cached_call(call: _Call, stock: Callable[[], Variable]) -> Variable:
    tx, cache = call.tx, call.cache
    if cache.wrapper in _untraceable:
        return _read(call)
    values = call.values()
    found = cache.peek(cache.key(*values)) if values else MISSING
    trial = attempt(tx, stock, may_fail=values is not None and tracing.forbids_breaks(tx))
    if trial.result is None or trial.impure or (trial.effects and not is_immutable(trial.result)):
        _run_instead(call, trial, found is MISSING)
    assert trial.result is not None
    if trial.effects:
        if any(
            isinstance(arg, torch._dynamo.variables.TensorVariable)
            for arg in (*call.args, *call.kwargs.values())
        ):
            variables.decline("this cached function has side effects and takes a tensor. Pass plain values.")
        call.repeat(repeatable=True, quiet=found is not MISSING and not effects.nesting(tx))
    if values is None:
        return trial.result
    if is_immutable(trial.result):
        answer = trial.result.as_python_constant()
        if found is not MISSING and not same(found, answer):
            return _read(call)
        if (
            found is MISSING
            and not trial.effects
            and objects.changed(tx, [cache.wrapper.__wrapped__, *values[0]])
        ):
            _check_unaffected(call, values, answer)
        _guard_answer(call, values, answer)
    elif found is MISSING and objects.changed(tx, [cache.wrapper.__wrapped__, *values[0]]):
        return trial.result  # The real function would not see the frame's writes yet.
    elif not call.owners() and not _has_modes(tx):
        return _read(call)
    elif found is not MISSING and not same(found, cache.wrapper.__wrapped__(*values[0], **values[1])):
        return _read(call)
    if not trial.effects:
        call.count(*values)
    return trial.result


def _has_modes(tx: Tracer) -> bool:
    """Dynamo sets torch function modes aside while it traces, the default device among them."""
    state = getattr(tx, "symbolic_torch_function_state", None)
    return bool(state.mode_stack if state else getattr(tx, "symbolic_torch_function_mode_stack", ()))


def _check_unaffected(call: _Call, values: tuple[list[Any], dict[str, Any]], answer: Any) -> None:
    if not same(call.cache.wrapper.__wrapped__(*values[0], **values[1]), answer):
        variables.decline(
            "this cached function reads what the call has just changed. Call it once beforehand."
        )


def _guard_answer(call: _Call, values: tuple[list[Any], dict[str, Any]], answer: Any) -> None:
    """The cache holds the traced answer or none. The first owner stays free, so layers can share code."""
    cache, (args, kwargs), owners = call.cache, values, call.owners()
    free = next((index for index, arg in enumerate(call.args) if owners and arg is owners[0]), None)
    for owner in owners[free is not None :]:
        guards.install(owner.source, "ID_MATCH")
    source = variables.pin(call.tx, cache.wrapper) if free is None else owners[0].source
    notes = effects.ledger(call.tx).notes
    if (mark := (cache.wrapper, source, cache.key(args, kwargs))) in notes:
        return
    notes[mark] = True
    before, after = (args, []) if free is None else (args[:free], args[free + 1 :])

    def agrees(owner: Any) -> bool:
        found = cache.peek(cache.key(before if free is None else [*before, owner, *after], kwargs))
        return found is MISSING or found is answer or same(found, answer)

    guards.that(source, agrees, "has another cached result", binding=False)


def _run_instead(call: _Call, trial: Trial, is_miss: bool) -> None:
    """Trace the frame again, since the body's trace cannot be taken back."""
    if call.values(specialise=True) is None:
        variables.decline(
            "this cached function has side effects and takes a tensor or a new object. Pass plain values."
        )
    if is_miss and trial.overtakes:
        variables.decline(
            f"filling this cache while compiling would come before {trial.overtakes} earlier in the call. "
            "Call the cached function once beforehand."
        )
    _untraceable.add(call.cache.wrapper)
    tracing.start_again(call.tx, "a cached function has to run for real")


def _read(call: _Call) -> Variable:
    tx = call.tx
    if (values := call.values(specialise=True)) is None:
        variables.decline(
            "this cached function has side effects and takes a tensor or a new object. Pass plain values."
        )
    entry = Entry(call.cache, *values)
    if call.cache.peek(entry.key) is MISSING and call.cache.wrapper in _untraceable:
        effects.require_place(tx, "filling a cache", in_arms=False, repeatable=True)
        if _has_modes(tx):
            variables.decline(
                "this cache would be filled outside the active mode. Call the function beforehand."
            )
    for owner in call.owners():
        guards.install(owner.source, "ID_MATCH")
    if call.cache.peek(entry.key) is MISSING and objects.changed(tx, [call.cache.wrapper.__wrapped__]):
        variables.decline(
            "this cached function reads what the call has just changed. Call it once beforehand."
        )
    try:
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            torch._dynamo.disable(entry.fill)()
    except Exception as error:
        variables.decline(
            f"this cached function raises {error!r}, which is not cached. Handle that inside it."
        )
    effects.record_early(tx, recipes.call(entry.use))
    return objects.read(tx, entry.value, binding=False)


def _is_ours(tx: Tracer, wrapper: Any) -> bool:
    """Torch's own cached helpers are written to be traced through."""
    if type(wrapper) is not _WRAPPER or variables.is_export(tx) or variables.is_captured(tx):
        return False
    if wrapper.cache_parameters()["maxsize"] == 0:
        return False
    return (getattr(wrapper, "__module__", None) or "").partition(".")[0] not in ("torch", "typing")


def _call_function(stock: Any, variable: Variable, args: Any, kwargs: Any) -> Variable:
    tx, given, named = args
    if variable.attr_to_trace != "__wrapped__" or not _is_ours(tx, variable.wrapper_obj):
        return stock(*args, **kwargs)
    notes, mark = effects.ledger(tx).notes, (_is, variable.source)
    if variable.source is not None and "obj" not in vars(variable) and mark not in notes:
        notes[mark] = True
        guards.that(
            variable.source,
            functools.partial(_is, variable.wrapper_obj),
            "is another function",
            binding=False,
        )
    bound = [variable.obj] if "obj" in vars(variable) else []
    call = _Call(
        tx,
        Cache(variable.wrapper_obj),
        [arg.realize() for arg in (*bound, *given)],
        {name: arg.realize() for name, arg in named.items()},
    )

    def body() -> Variable:  # Not through `stock`, which warns that the cache is ignored.
        function = variable.wrapper_obj.__wrapped__
        source = torch._dynamo.source.AttrSource(variables.pin(tx, variable.wrapper_obj), "__wrapped__")
        return variables.build(tx, function, source).call_function(tx, call.args, call.kwargs)

    activity.fired(PATCH.id)
    return _cached_call(call, body)


def _is(wrapper: Any, found: Any) -> bool:
    return getattr(found, "__func__", found) is wrapper


def _method(tx: Tracer, owner: Variable, name: str, stock: Callable[[], Variable]) -> Variable | None:
    """Older releases do not bind a cached method."""
    from dynamo_polyfills.hooks.stand_ins import Method

    value = objects.behind(owner)
    found = next((vars(kind)[name] for kind in type(value).__mro__ if name in vars(kind)), None)
    if type(found) is not _WRAPPER or name in getattr(value, "__dict__", ()):
        return None
    sources = torch._dynamo.source
    function = variables.build(tx, found, sources.AttrSource(sources.TypeSource(owner.source), name))
    return Method(owner, name, lambda tx, args, kwargs: function.call_function(tx, [owner, *args], kwargs))


def apply() -> Iterator[Undo]:
    check_layout()
    kinds = torch._dynamo.variables.functions
    yield effects.install()
    yield wrap(kinds.WrapperUserFunctionVariable, "call_function", _call_function)
    if not hasattr(kinds, "WrapperUserMethodVariable"):
        yield methods.attributes(object, _method)


def probe() -> None:
    def scenario(wrap: Any) -> Any:
        settings = {"gain": 2}
        gain = functools.cache(lambda: settings["gain"])
        step = wrap(lambda x: x * gain())
        first = step(torch.ones(2))
        settings["gain"] = 3
        return first, step(torch.ones(2))

    assert_scenario(scenario)


PATCH = Patch(
    id="effects.caches",
    summary="Let functools.lru_cache and cache really cache",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
    mends="compiled",
)
