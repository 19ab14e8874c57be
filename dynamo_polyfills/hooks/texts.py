"""The parts of a text that Dynamo formats only after the graph has run."""

from __future__ import annotations

import itertools
import string
from typing import NamedTuple

from .variables import Variable


class Field(NamedTuple):
    """A part that the trace does not know."""

    value: Variable | None
    """None unless the field takes the next argument as it is, with no name, index or conversion."""
    spec: str


def is_deferred(variable: Variable) -> bool:
    return type(variable).__name__ == "StringFormatVariable"


def parts(text: Variable) -> list[str | Field]:
    """What a deferred text is made of. Known parts that touch are joined."""
    found: list[str | Field] = []
    given = iter(text.sym_args)
    for literal, name, spec, conversion in string.Formatter().parse(text.format_string):
        found.append(literal)
        if name is None:
            continue
        value, spec = None if name else next(given).realize(), spec or ""
        nested = [next(given) for _ in range(spec.count("{}"))]
        if spec == "{}" and nested[0].is_python_constant():
            spec = str(nested[0].as_python_constant())
        if value is None or conversion or "{" in spec:
            found.append(Field(None, spec))
        elif is_deferred(value) and not spec:
            found += parts(value)
        else:
            found.append(
                format(value.as_python_constant(), spec) if value.is_python_constant() else Field(value, spec)
            )
    runs = itertools.groupby(filter(None, found), key=type)
    return [part for kind, run in runs for part in (["".join(map(str, run))] if kind is str else run)]
