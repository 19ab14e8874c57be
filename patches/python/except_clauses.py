"""`except importlib.metadata.PackageNotFoundError:` stops a trace: only builtin classes can be matched."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def _as_builtin(expected: Variable) -> Variable:
    kinds, expected = torch._dynamo.variables, expected.realize()
    if isinstance(expected, kinds.TupleVariable):
        return kinds.TupleVariable(list(map(_as_builtin, expected.items)))
    if type(expected) is kinds.UserDefinedClassVariable and issubclass(expected.value, BaseException):
        activity.fired(PATCH.id)
        return kinds.BuiltinVariable(expected.value)
    return expected


def _matches(stock: Any, tx: Tracer, args: Any, kwargs: Any) -> Any:
    tx.stack[-1] = _as_builtin(tx.stack[-1])
    return stock(*args, **kwargs)


def apply() -> Iterator[Undo]:
    yield wrap(torch._dynamo.symbolic_convert.InstructionTranslatorBase, "check_if_exc_matches", _matches)


class _Unrelated(Exception):
    pass


def probe() -> None:
    def fn(x: torch.Tensor) -> torch.Tensor:
        try:
            raise ValueError("caught below")
        except _Unrelated:
            return x - 1
        except ValueError:
            return x + 1

    assert_compiles(fn, (torch.ones(2),))


PATCH = Patch(
    id="python.except_clauses",
    summary="Name a library's exception class in an except clause",
    torch="2.5-2.6",
    native="2.7-2.16",
    apply=apply,
    probe=probe,
)
