"""Python's `math` functions on numbers that only the graph knows. Imported at first use."""

from __future__ import annotations

import math
from typing import Any

import torch

from dynamo_polyfills.hooks.operators import define

_ERRORS = (OverflowError, ValueError, ZeroDivisionError)


def _run(name: str, numbers: list[torch.Tensor], keywords: str, raises: bool) -> torch.Tensor:
    """The result, and which of `_ERRORS` came instead, counted from one."""
    names, values = keywords.split(), [number.item() for number in numbers]
    split = len(values) - len(names)
    try:
        outcome = [getattr(math, name)(*values[:split], **dict(zip(names, values[split:], strict=True))), 0]
    except _ERRORS as error:
        if raises:
            raise
        outcome = [0, 1 + _ERRORS.index(type(error))]
    return torch.tensor(outcome, dtype=torch.float64, device="cpu")


_math = define(
    "math(str name, Tensor[] numbers, str keywords, bool raises) -> Tensor",
    _run,
    lambda name, numbers, *_: numbers[0].new_empty(2, device="cpu"),
    pure=True,
)


def as_tensor(number: Any) -> torch.Tensor:
    if isinstance(number, torch.Tensor):
        return number.detach().reshape(()).double()
    return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")


def _outcome(name: str, args: Any, kwargs: dict[str, Any], raises: bool) -> torch.Tensor:
    return _math(name, [as_tensor(n) for n in (*args, *kwargs.values())], " ".join(list(kwargs)), raises)


def _result(name: str, outcome: torch.Tensor) -> Any:
    return outcome[0].long().item() == 1 if name == "isclose" else outcome[0].item()


def compute(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _result(name, _outcome(name, args, kwargs, True))


def checked(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """As `compute`, with the error raised where the program's handlers see it."""
    outcome = _outcome(name, args, kwargs, False)
    if outcome[1] != 0:
        if outcome[1] == 1:
            raise OverflowError("math range error")
        if outcome[1] == 2:
            raise ValueError("math domain error")
        raise ZeroDivisionError("float division by zero")
    return _result(name, outcome)


def test(name: str, number: Any) -> bool:
    return getattr(torch, name)(as_tensor(number)).long().item() == 1


def is_itself(number: float, answer: bool) -> bool:
    return as_tensor(number).isnan().long().item() != int(answer)


def rounded(name: str, number: torch.Tensor) -> int:
    return getattr(math, name)(number.item())
