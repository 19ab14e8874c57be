"""`x.untyped_storage().size()` is folded with no guard, so a view of another storage gets the old answer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills import activity
from dynamo_polyfills.hooks import guards, tensors, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_scenario


def storage_size(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes()


def _call_method(stock: Any, storage: Variable, args: Any, kwargs: Any) -> Variable:
    result = stock(*args, **kwargs)
    if args[1:2] == ("size",) and result.is_python_constant():
        for node in tensors.graph_inputs(args[0]):
            source = node.meta["grapharg"].source
            ours = isinstance(source, torch._dynamo.source.SyntheticLocalSource)
            if not ours and tensors.share_storage(
                node.meta["example_value"], variables.example(storage.from_tensor)
            ):
                guards.answer(args[0], storage_size, source)
                activity.fired(PATCH.id)
    return result


def apply() -> Iterator[Undo]:
    yield wrap("torch._dynamo.variables.tensor", "UntypedStorageVariable.call_method", _call_method)


def probe() -> None:
    def scenario(wrap):  # type: ignore[no-untyped-def]
        step = wrap(lambda x: x + x.untyped_storage().size())
        return step(torch.ones(3)), step(torch.ones(9)[:3])

    assert_scenario(scenario)


PATCH = Patch(
    id="torch_api.storage_size",
    summary="Recompile when the size of an input's storage, once read, changes",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
    mends="compiled",
)
