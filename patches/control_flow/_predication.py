"""Arms that are cheap and cannot fail both run, and `where` picks the result.

That fuses with the code around it, does not wait for the device and keeps CUDA graphs whole.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from dynamo_polyfills.hooks import nodes
from dynamo_polyfills.hooks.variables import Tracer, Variable

from ._graph import call

LONGEST_ARM = 24


def is_cheap(tx: Tracer, arm: list[Node]) -> bool:
    return len(arm) <= LONGEST_ARM and all(nodes.can_run_anyway(tx, node) for node in arm)


def replay(tx: Tracer, node: Node, env: dict[Node, Any]) -> Variable:
    """Make the same call in the current graph, on the values that `env` gives for its arguments."""
    args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), env.__getitem__)
    result = call(tx, node.target, *args, **kwargs)
    if isinstance(made := getattr(result, "proxy", None), torch.fx.Proxy):
        made.node.meta.update({k: node.meta[k] for k in ("stack_trace", "nn_module_stack") if k in node.meta})
    return result
