"""Keeps a `flags(...)` block in force for operators that choose their kernel as they run.

A compiling backend drops the nodes that enter and leave the block. So while it traces, convolutions, matrix
products and custom operators in the block become operators of ours that enter the block around the real one.
The swap happens below autograd, so the backward pass runs under the caller's flags, as in eager.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dynamo_polyfills.hooks import cache_keys, operators, schemas, scopes, variables
from dynamo_polyfills.hooks.variables import Tracer

_MAY_READ_FLAGS = re.compile(r"conv|mm_?$|mv_?$|matmul|linear|einsum|dot$|lstm|gru|rnn|attention|ctc_loss")
_READS_FLAGS = re.compile(
    r"_?convolution|(add|b|badd|addb)?mm|(add)?mv|dot|_cudnn_(rnn|ctc_loss)|mkldnn_rnn_layer"
)


def pin(tx: Tracer, nodes: list[torch.fx.Node], specs: list[str], module: Any = None) -> None:
    """Make the nodes of a block, and of the subgraphs that it calls, carry the block's flags."""
    if variables.is_export(tx):  # An exported program leaves the choice of kernels to whatever runs it.
        return
    for node in nodes:
        if node.op == "get_attr":
            inner = getattr(module, node.target) if module else tx.output.nn_modules.get(node.target)
            if isinstance(inner, torch.fx.GraphModule):
                pin(tx, list(inner.graph.nodes), specs, inner)
                inner.recompile()
        elif node.op in ("call_function", "call_method") and _may_read_flags(node.target):
            node.op, node.target = "call_function", _pinned_call(node.target, json.dumps(specs))


def _may_read_flags(target: Any) -> bool:
    if isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        if not str(target).startswith(("aten.", cache_keys.NAMESPACE)):
            return True
    return bool(_MAY_READ_FLAGS.search(getattr(target, "__name__", str(target)).split(".")[0]))


@functools.cache
def _pinned_call(target: Any, specs: str) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        is_traced = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None
        with _Swap(specs) if is_traced else contextlib.nullcontext():
            if isinstance(target, str):
                return getattr(args[0], target)(*args[1:], **kwargs)
            return target(*args, **kwargs)

    call.__name__ = call.__qualname__ = (
        f"pinned_{hashlib.sha256(f'{target}{specs}'.encode()).hexdigest()[:12]}"
    )
    globals()[call.__name__] = call  # FX prints a function as its import path.
    return call


class _Swap(TorchDispatchMode):
    def __init__(self, specs: str) -> None:
        super().__init__()
        self.specs = specs

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads = op.namespace not in ("aten", "prim", "prims") or _READS_FLAGS.fullmatch(op._opname)
        if reads and not any(argument.alias_info for argument in op._schema.arguments):
            return _pinned_operator(op)(self.specs, *args, **(kwargs or {}))
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def _entered(specs: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for spec in json.loads(specs):
            stack.enter_context(scopes.manager(spec))
        yield


@functools.cache
def _pinned_operator(op: Any) -> Any:
    def run(specs: str, *args: Any, **kwargs: Any) -> Any:
        with _entered(specs):
            return op(*args, **kwargs)

    name = "pinned_" + str(op).replace(".", "_")
    signature = str(op._schema).partition("(")[2]
    separator = "" if signature.startswith(")") else ", "
    return operators.define(
        f"{name}(str flags{separator}{signature}",
        run,
        run,
        pure=schemas.is_pure(op),
        random=torch.Tag.nondeterministic_seeded in op.tags,
        capturable=getattr(torch.Tag, "cudagraph_unsafe", None) not in op.tags,
    )
