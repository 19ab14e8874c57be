"""Eager mode runs no hook of a parameter that the path did not use.

A compiled graph has an edge to each of its parameters, and autograd runs the hooks at the end of every edge,
if need be with `None`. So for one backward pass, they are skipped unless a gradient does arrive.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch


class _Conditional:
    def __init__(self, hook: Callable[..., Any], has_gradient: Callable[..., bool]) -> None:
        self.hook, self.has_gradient = hook, has_gradient

    def __call__(self, *args: Any) -> Any:
        return self.hook(*args) if self.has_gradient(*args) else None


def skip_without_gradient(accumulator: Any) -> None:
    """Call during a backward pass, with the node that accumulates a leaf's gradient."""
    leaf, arrived = accumulator.variable, list[bool]()
    # A handle is the only way to a node's hooks. The first one also sees what arrives.
    before = accumulator.register_prehook(lambda gradients: arrived.append(gradients[0] is not None))
    after = accumulator.register_hook(lambda *_: None)
    after.remove()
    tables = [
        (leaf._backward_hooks, lambda gradient: gradient is not None),
        (before.hooks_dict_ref(), lambda gradients: gradients[0] is not None),
        (leaf._post_accumulate_grad_hooks, lambda _: any(arrived[-1:])),
        (after.hooks_dict_ref(), lambda *_: any(arrived[-1:])),
    ]
    changed = []
    for table, has_gradient in tables:
        for key, hook in list((table or {}).items()):
            if not (isinstance(hook, _Conditional) or _counts_arrivals(hook)):
                table[key] = _Conditional(hook, has_gradient)
                changed.append((table, key))
    torch.autograd.Variable._execution_engine.queue_callback(functools.partial(_restore, before, changed))


def _counts_arrivals(hook: Any) -> bool:
    """`register_multi_grad_hook` waits for every edge, and hands on `None` as it does in eager mode."""
    return getattr(hook, "__module__", None) == torch.autograd.graph.__name__


def _restore(handle: Any, changed: list[tuple[dict[int, Any], int]]) -> None:
    handle.remove()
    for table, key in changed:
        if key in table:
            table[key] = table[key].hook
