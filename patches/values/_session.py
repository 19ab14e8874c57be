"""What stands during an attempt that takes values, and at no other time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from dynamo_polyfills.hooks import retry


@contextlib.contextmanager
def session() -> Iterator[None]:
    from ._reads import hooks

    with contextlib.ExitStack() as stack:
        stack.callback(hooks())
        stack.enter_context(
            retry.switch_on("capture_scalar_outputs", "capture_dynamic_output_shape_ops").context()
        )
        yield
