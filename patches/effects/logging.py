"""Any call on a logger stops a trace.

A call that its level disables leaves only a guard. The others are ordered effects, so filters, handlers and
formatters are the real ones at the time of the call.
"""

from __future__ import annotations

import functools
import inspect
import logging
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch

from dynamo_polyfills.hooks import (
    calls,
    effects,
    guards,
    methods,
    objects,
    queries,
    recipes,
    sites,
    tracing,
    variables,
)
from dynamo_polyfills.hooks.attributes import assign, wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario

from ._shared import is_stocks, known

_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "warn": None,  # It also issues a DeprecationWarning, at any level.
    "error": logging.ERROR,
    "exception": logging.ERROR,
    "critical": logging.CRITICAL,
    "fatal": logging.CRITICAL,
    "log": None,
    "_log": None,
    "handle": None,
}
_QUERIES = ("isEnabledFor", "getEffectiveLevel", "hasHandlers")
_SETTERS = ("setLevel", "addHandler", "removeHandler", "addFilter", "removeFilter", "disable", "basicConfig")
_KINDS = (logging.Logger, logging.LoggerAdapter)
_RECONFIGURED = "logging was reconfigured"


def _emit(name: str, is_method: bool, call: calls.Call) -> Variable | None:
    if is_stocks(call):
        return None
    tx = call.tx
    logger = objects.behind(call.args[0]) if is_method else logging.root
    level = known(call, int(is_method), "level") if name == "log" else _LEVELS[name]
    if type(level) is int and logger is not objects.UNKNOWN and not _is_reconfigured(tx, logger):
        if is_method and not _answer(call.tx, call.args[0], "isEnabledFor", level):
            return variables.constant(None)
        if not is_method and queries.ask(tx, _root_ignores, level).as_python_constant():
            return variables.constant(None)
    effects.require_place(tx, "logging")
    depth = known(call, -1, "stacklevel", 1)
    function = sites.caller(tx, call.function, depth if type(depth) is int else 16)
    kwargs = {key: recipes.snapshot(tx, arg) for key, arg in call.kwargs.items()}
    if known(call, -1, "stack_info", False):
        variables.decline("the stack of a compiled call is not eager mode's. Log without stack_info.")
    if (error := _logged_error(call, name)) is not None:
        kwargs["exc_info"] = _with_traceback(tx, error)
    args = [recipes.snapshot(tx, arg) for arg in call.args]
    effects.record(tx, "logging", recipes.call(function, *args, **kwargs))
    effects.keep_apart(tx, "a log handler", _handlers(logger))
    return variables.constant(None)


def _root_ignores(level: int) -> bool:
    """Without handlers, even a disabled call configures the root logger."""
    return bool(logging.root.handlers) and not logging.root.isEnabledFor(level)


def _is_reconfigured(tx: Tracer, logger: Any) -> bool:
    known_objects = tx.output.side_effects
    written = logger in known_objects and known_objects.is_modified(known_objects[logger])
    return written or _RECONFIGURED in effects.ledger(tx).notes


def _answer(tx: Tracer, logger: Variable, method: str, *args: Any) -> Any:
    """Guards the answer and not the logger, so layers with a logger each can share their code."""
    answer = getattr(objects.behind(logger), method)(*args)
    notes = effects.ledger(tx).notes
    if (key := (logger.source, method, args)) not in notes:
        notes[key] = True
        guards.that(
            logger.source,
            lambda other: isinstance(other, _KINDS) and getattr(other, method)(*args) == answer,
            f"no longer answers {method}{args} with {answer}",
        )
    return answer


def _logged_error(call: calls.Call, name: str) -> Variable | None:
    """The exception whose traceback the record gets, if it was raised in this trace."""
    given = call.kwargs.get("exc_info")
    if given is not None and issubclass(recipes.kind_of(given), BaseException):
        return given.realize() if tracing.notes(call.tx, _Raises) else None
    if (handled := _handled(call.tx)) is None:
        return None
    if given is not None and recipes.kind_of(given) is tuple:
        variables.decline("exc_info is a tuple, whose traceback the trace lacks. Pass the exception.")
    return handled if known(call, -1, "exc_info", name == "exception") else None


def _handled(tx: Tracer) -> Variable | None:
    """The exception of the enclosing `except` block. Early releases keep one stack of them for each frame."""
    return next((frame.exn_vt_stack[-1] for frame in tracing.stack(tx) if len(frame.exn_vt_stack)), None)


class _Raises(list[tuple[Tracer, Any]]):
    """Each frame and instruction that an exception has passed in this trace."""


def _note_raise(stock: Any, tx: Tracer, args: Any, kwargs: Any) -> Any:
    tracing.notes(tx, _Raises).append((tx, tx.current_instruction))
    return stock(*args, **kwargs)


def _with_traceback(tx: Tracer, error: Variable) -> recipes.Recipe:
    """A call may hide frames from the trace, so the frame itself must have raised, and only once."""
    passed = [(frame, step) for frame, step in tracing.notes(tx, _Raises) if frame in tracing.stack(tx)]
    step = passed[0][1] if len(passed) == 1 else None
    is_plain = step and (step.opname, step.arg) == ("RAISE_VARARGS", 1)
    if not is_plain or error is not _handled(tx) or _has_history(error) or _came_from_inside(tx, passed[0]):
        variables.decline(
            "the trace does not know the whole traceback of this exception. Log its text, without exc_info."
        )
    frame, offset = sites.frame(passed[0][0]), passed[0][1].offset
    line = next(number for _, end, number in frame.f_code.co_lines() if offset < end) or 0

    def raised(exception: BaseException) -> BaseException:
        exception.__context__ = sys.exc_info()[1]
        return exception.with_traceback(types.TracebackType(None, frame, offset, line))

    return recipes.call(raised, recipes.snapshot(tx, error))


def _has_history(error: Variable) -> bool:
    cause = getattr(error, "__cause__", None)
    return error.source is not None or (cause is not None and recipes.kind_of(cause) is not type(None))


def _came_from_inside(tx: Tracer, passed: tuple[Tracer, Any]) -> bool:
    """Whether a callee has raised earlier, and so may have handed over an exception with a traceback."""
    every = tracing.notes(tx, _Raises)
    earlier = every[: every.index(passed)]
    return bool(earlier) and passed[0] in tracing.stack(earlier[-1][0])


def _handlers(logger: Any) -> Iterator[Any]:
    while isinstance(logger, logging.LoggerAdapter):
        logger = logger.logger
    while isinstance(logger, logging.Logger):
        yield from (*logger.handlers, *logger.filters)
        logger = logger.parent if logger.propagate else None


def _query(name: str, call: calls.Call) -> Variable | None:
    logger, rest = objects.behind(call.args[0]), [*call.args[1:], *call.kwargs.values()]
    if logger is objects.UNKNOWN or not all(arg.is_python_constant() for arg in rest):
        return None
    if _is_reconfigured(call.tx, logger):
        variables.decline("logging was reconfigured earlier in this call. Configure it before the call.")
    return variables.constant(
        _answer(call.tx, call.args[0], name, *[arg.as_python_constant() for arg in rest])
    )


def _set(call: calls.Call) -> Variable | None:
    if is_stocks(call):
        return None
    effects.record(
        call.tx, "configuring logging", recipes.of_call(call.tx, call.function, call.args, call.kwargs)
    )
    effects.ledger(call.tx).notes[_RECONFIGURED] = True
    return variables.constant(None)


def _find(call: calls.Call) -> Variable | None:
    """Loggers are never removed, so a name always gives the same one."""
    args = [*call.args, *call.kwargs.values()]
    owner = objects.behind(args[0]) if args else None
    if isinstance(owner, logging.Logger):
        guards.install(args.pop(0).source, "ID_MATCH")
    if not all(arg.is_python_constant() for arg in args):
        return None
    first = [owner] if isinstance(owner, logging.Logger) else []
    return queries.fold(call.tx, call.function, *first, *[arg.as_python_constant() for arg in args])


def _attribute(tx: Tracer, owner: Variable, name: str, stock: Callable[[], Variable]) -> Variable | None:
    """Treat a logger as the ordinary object that it is, so that methods added by libraries are traced."""
    from dynamo_polyfills.hooks.stand_ins import Method

    logger, sources = objects.behind(owner), torch._dynamo.source
    if (
        variables.is_export(tx)
        or name.startswith("__")
        or _is_reconfigured(tx, logger)
        and name in vars(logger)
    ):
        return None
    found = inspect.getattr_static(logger, name, None)
    guards.install(owner.source, "TYPE_MATCH")
    if name in vars(logger):
        return variables.build(tx, found, sources.AttrSource(owner.source, name))
    if not (inspect.isfunction(found) or hasattr(found, "cache_info")):
        return None

    def call(tx: Tracer, args: list[Variable], kwargs: dict[str, Variable]) -> Variable:
        if is_stocks(calls.Call(tx, found, [owner], {}, stock)):
            return stock().call_function(tx, args, kwargs)
        source = sources.AttrSource(sources.TypeSource(owner.source), name)
        return variables.build(tx, found, source).call_function(tx, [owner, *args], kwargs)

    return Method(owner, name, call)


def apply() -> Iterator[Undo]:
    yield effects.install()
    yield wrap(torch._dynamo.symbolic_convert.InstructionTranslatorBase, "exception_handler", _note_raise)
    yield methods.attributes(logging.Logger, _attribute)
    if "python_type" not in vars(kind := torch._dynamo.variables.misc.LoggingLoggerVariable):
        yield assign(kind, "python_type", lambda logger: type(logger.value))  # `super()` asks for it.
    for home in (logging, logging.Logger, logging.LoggerAdapter):
        handlers: dict[str, calls.Handler] = {
            **{name: functools.partial(_emit, name, home is not logging) for name in _LEVELS},
            **{name: functools.partial(_query, name) for name in _QUERIES},
            **dict.fromkeys(_SETTERS, _set),
            **dict.fromkeys(("getLogger", "getChild"), _find),
        }
        for name, handler in handlers.items():
            # The logger's own function, if a library has replaced it, is traced down to these.
            if getattr(function := getattr(home, name, None), "__module__", None) == "logging":
                yield calls.intercept(function, handler, lazy=True)


def probe() -> None:
    def scenario(wrap: Any) -> Any:
        lines: list[str] = []
        logger = logging.Logger("probe", logging.INFO)
        logger.addFilter(cast(Any, lambda record: lines.append(record.getMessage())))

        def step(x: torch.Tensor) -> torch.Tensor:
            logger.info("sum %s", x.sum())
            return x + 1

        compiled = wrap(step)
        return compiled(torch.ones(2)), compiled(torch.zeros(2)), lines

    assert_scenario(scenario)


PATCH = Patch(
    id="effects.logging",
    summary="Log on every call, with the values, level and line of that moment",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
