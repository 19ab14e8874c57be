"""The trace in progress: its frames, their handlers, whether it may break, and our notes on it."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import torch

from .. import activity
from .variables import Tracer, is_export

T = TypeVar("T")

_NOTES = "polyfills"
_ENDS_A_CLAUSE_HEAD = ("POP_", "STORE_", "JUMP", "RERAISE", "RETURN", "RAISE")


def current() -> Tracer:
    """The outermost frame that this thread is tracing, or None."""
    return getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)


def stack(tx: Tracer) -> Iterator[Tracer]:
    """The frames being traced, innermost first."""
    while tx is not None:
        yield tx
        tx = getattr(tx, "parent", None)


def user_line(tx: Tracer) -> tuple[str, int]:
    """The user's line, and not one in torch or the standard library that other calls pass through too."""
    lines = [traceback.FrameSummary(f.f_code.co_filename, f.lineno, "", lookup_line=False) for f in stack(tx)]
    return activity.user_line(reversed(lines))


def is_one_graph(tx: Tracer) -> bool:
    """Whether the whole frame has to be one graph, as under `fullgraph=True` and export."""
    return bool((tx.output.root_tx or tx).one_graph or is_export(tx))


def forbids_breaks(tx: Tracer) -> bool:
    """Whether a graph break is an error at this point."""
    return is_one_graph(tx) or bool(getattr(tx, "error_on_graph_break", False))


def earlier_compiles() -> int:
    """How often Dynamo has compiled the outermost frame before."""
    compile_id = torch._guards.CompileContext.current_compile_id()
    return (compile_id and compile_id.frame_compile_id) or 0


def handlers(tx: Tracer) -> list[str]:
    """What an exception would meet in this one frame: `except`, `finally` or `with`, innermost first."""
    if sys.version_info < (3, 11):
        blocks = [block for block in reversed(tx.block_stack) if block.inst.opname != "EXCEPT_HANDLER"]
        return [_kind_before_311(block) for block in blocks]
    found, entry = [], tx.current_instruction.exn_tab_entry
    while entry is not None:
        if entry.target.opname == "PUSH_EXC_INFO":
            found.append(_kind([step.opname for step in tx.instructions[tx.indexof[entry.target] + 1 :]]))
        entry = entry.target.exn_tab_entry
    return found


def may_be_caught(tx: Tracer) -> bool:
    """Whether an `except` clause in any traced frame encloses this point."""
    return any("except" in handlers(frame) for frame in stack(tx))


def _kind_before_311(block: Any) -> str:
    if block.inst.opname == "SETUP_WITH":
        return "with"
    return "except" if block.target.opname in ("DUP_TOP", "POP_TOP") else "finally"


def _kind(opnames: list[str]) -> str:
    if opnames[0] == "WITH_EXCEPT_START":
        return "with"
    end = next(name for name in opnames if name.startswith((*_ENDS_A_CLAUSE_HEAD, "CHECK_E")))
    return "except" if opnames[0] == "POP_TOP" or end.startswith("CHECK_E") else "finally"


def notes(owner: Any, kind: Callable[[], T]) -> T:
    """The one `kind()` that belongs to this trace. `owner` is a frame being traced, or its output graph."""
    found = vars(getattr(owner, "output", owner)).setdefault(_NOTES, {})
    if kind not in found:
        found[kind] = kind()
    return found[kind]


def notes_if_any(owner: Any, kind: Callable[..., T]) -> T | None:
    """As `notes`, without making them."""
    return vars(getattr(owner, "output", owner)).get(_NOTES, {}).get(kind)


def memory(tx: Tracer) -> dict[str, Any]:
    """A dict that lasts across `start_again`."""
    return vars(tx.speculation_log).setdefault(_NOTES, {})


def start_again(tx: Tracer, reason: str) -> NoReturn:
    """Trace the frame anew. Note in `memory` first what is to go differently."""
    tx.speculation_log.clear()
    raise torch._dynamo.exc.RestartAnalysis(restart_reason=f"dynamo-polyfills: {reason}")
