"""`with cudnn.flags(...)` and its kin stop a trace, as do reads of some flags, such as `matmul.allow_tf32`.

A flag is read at trace time and guarded. Operators that consult the flags as they run take them along.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import queries, reads, scopes
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles


def modules() -> list[Any]:
    """`torch.backends` and the public modules below it."""
    names = [name for name, part in vars(_plain(torch.backends)).items() if not name.startswith("_")]
    parts = [sys.modules.get(f"torch.backends.{name}") for name in {*names, *vars(torch.backends)}]
    return [torch.backends, *filter(None, parts)]


def _plain(module: Any) -> Any:
    """Modules with flags are proxies that keep the plain module in `m`."""
    return vars(module).get("m", module)


def holders() -> list[Any]:
    """The objects whose attributes are computed from torch's process-wide state."""
    proxies = [module for module in modules() if "m" in vars(module)]
    members = [member for proxy in proxies for member in (*vars(type(proxy)).values(), *vars(proxy).values())]
    precisions = [member for member in members if type(member).__name__ == "_FP32Precision"]
    return [*proxies, *precisions, torch.backends.cuda.matmul]


def _read(tx: Tracer, holder: Any, name: str) -> Variable | None:
    try:
        is_flag = not name.startswith("_") and type(getattr(holder, name)) in (
            bool,
            int,
            str,
            list,
            type(None),
        )
    except (AttributeError, RuntimeError):
        return None
    return queries.ask(tx, getattr, holder, name) if is_flag else None


def _pin(tx: Tracer, nodes: list[torch.fx.Node], specs: list[str]) -> None:
    from ._pinning import pin

    pin(tx, nodes, specs)


def apply() -> Iterator[Undo]:
    for holder in holders():
        yield reads.intercept(holder, _read)
    for module in modules():
        if "flags" in vars(_plain(module)):
            yield scopes.support(f"{module.__name__}.flags", _pin)


def probe() -> None:
    def convolve(x: torch.Tensor) -> tuple[torch.Tensor, bool, bool]:
        with torch.backends.mkldnn.flags(enabled=False):
            y, inside = torch.conv1d(x, x), torch.backends.mkldnn.enabled
        return y, inside, torch.backends.mkldnn.enabled

    assert_compiles(convolve, (torch.ones(2, 2, 4),))


PATCH = Patch(
    id="backends.flags",
    summary="Read the flags under torch.backends and enter their flags(...) blocks",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
)
