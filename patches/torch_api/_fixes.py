"""Hooks that are installed for one more attempt at a frame that stock torch could not compile whole.

A graph break already behaves as eager code does, so most of this subject stays out of `fullgraph=False`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import retry
from dynamo_polyfills.hooks.attributes import combine
from dynamo_polyfills.patch import Undo

Changes = Callable[[], Iterator[Undo]]


def when(concerned: Callable[[retry.Failure], bool], summary: str, changes: Changes) -> Undo:
    """Retry under `changes` after a failure that is `concerned`. The fix's key is `changes`."""
    owner = activity.owner()

    @contextlib.contextmanager
    def context() -> Iterator[None]:
        with activity.applying(owner):
            undo = combine(changes())
        try:
            yield
        finally:
            undo()

    fix = retry.Fix(key=changes, summary=summary, context=context)
    # These answer one particular error, so they go before the general rewriting of control flow.
    return retry.register(lambda failure: fix if concerned(failure) else None, rank=-10)


def mentioning(*phrases: str) -> Callable[[retry.Failure], bool]:
    return lambda failure: failure.mentions(*phrases)


def inside(failure: retry.Failure, file: str, *functions: str) -> bool:
    """Whether tracing stopped under one of these functions of a file such as `nn/init.py`."""
    return any(
        frame.code.co_name in functions and frame.code.co_filename.replace("\\", "/").endswith(f"/{file}")
        for frame in failure.frames
    )


def active(changes: Changes) -> bool:
    return any(fix.key is changes for fix in retry.in_force())


def setting(**values: bool) -> Undo:
    """Change those of these `torch._dynamo.config` settings that this release has."""
    import torch._dynamo.config as config

    stack = contextlib.ExitStack()
    stack.enter_context(
        config.patch({name: value for name, value in values.items() if hasattr(config, name)})
    )
    return stack.close


def data_dependent_sizes() -> Undo:
    return setting(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
