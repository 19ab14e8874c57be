"""Which patch fired at which line, and which graph breaks remain."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from . import activity
from .hooks import frames

_DECLINED = "dynamo-polyfills declined: "
_ADVICE = (
    (
        r"generic_jump|data.dependent|dynamic control flow|Tensor\.item|dynamic shape op",
        "Compile with fullgraph=True, which traces branches, loops and sizes that depend on tensor values.",
    ),
    (
        r"graph_break|compiler\.disable|dynamo\.disable",
        "The code asks for this break. Remove the request to join the graphs.",
    ),
    (r"", "Move this line out of the compiled region, or wrap it in a torch.library.custom_op."),
)


@dataclasses.dataclass(frozen=True, order=True)
class Firing:
    file: str
    line: int
    patch: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.patch}"


@dataclasses.dataclass(frozen=True, order=True)
class GraphBreak:
    file: str
    line: int
    reason: str
    advice: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.reason}\n    {self.advice}"


@dataclasses.dataclass
class Explanation:
    fired: list[Firing] = dataclasses.field(default_factory=list)
    graph_breaks: list[GraphBreak] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        sections = (("Patches that fired", self.fired), ("Graph breaks that remain", self.graph_breaks))
        return "\n".join(
            "\n  ".join([f"{title}: {len(items) or 'none'}", *map(str, items)]) for title, items in sections
        )


def explain(
    fn: Callable[..., Any], /, *args: Any, kwargs: dict[str, Any] | None = None, **options: Any
) -> Explanation:
    """Compile `fn` afresh, call it once, and say what the patches did. `options` go to `torch.compile`.

    Under `fullgraph=True`, the break that stops the compile is reported and not raised.
    """
    import torch

    from .comparison import with_own_cache

    if not callable(fn):
        raise TypeError(f"explain needs a function or a module, not {type(fn).__name__}")
    options = {"backend": lambda graph, inputs: graph.forward, **options}
    with recording() as found:
        try:
            torch.compile(with_own_cache(fn), **options)(*args, **(kwargs or {}))
        except Exception as error:
            if not frames.is_refusal(error):
                raise
    return found


@contextlib.contextmanager
def recording() -> Iterator[Explanation]:
    """Collect from every compile in the block. The result is filled in when the block ends."""
    found = Explanation()
    fired: set[Firing] = set()
    breaks: dict[tuple[str, int], GraphBreak] = {}

    def on_break(message: str, stack: list[traceback.FrameSummary]) -> None:
        where = activity.user_line(stack)
        breaks.setdefault(where, GraphBreak(*where, *_digest(message)))

    with contextlib.ExitStack() as undos:
        undos.callback(activity.listen(lambda patch, file, line: fired.add(Firing(file, line, patch))))
        undos.callback(frames.on_graph_break(on_break))
        try:
            yield found
        finally:
            found.fired, found.graph_breaks = sorted(fired), sorted(breaks.values())


def _digest(message: str) -> tuple[str, str]:
    """The reason and the advice in one of Dynamo's messages."""
    text = message.partition("from user code:")[0].strip()
    if _DECLINED in message:
        reason, _, advice = message.rpartition(_DECLINED)[2].splitlines()[0].partition(". ")
    else:
        explanation = re.search(r"Explanation: (.*)", text)
        reason = text.partition("\n")[0] + (f": {explanation[1]}" if explanation else "")
        advice = ""
    hints = [hint for hint in re.findall(r"Hint: (.*)", text) if not re.search("report|file an issue", hint)]
    ours, fallback = next(
        (said, not pattern) for pattern, said in _ADVICE if re.search(pattern, reason, re.IGNORECASE)
    )
    return reason, advice or (hints[0] if hints and fallback else ours)
