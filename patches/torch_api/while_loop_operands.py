"""A `while_loop` that carries a tensor and also reads it confuses the two.

Up to 2.6 the loop gives a wrong result in silence. Later releases reject it as aliasing.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from dynamo_polyfills import releases
from dynamo_polyfills.hooks import calls, fixes, retry, tensors, variables
from dynamo_polyfills.hooks.variables import Variable
from dynamo_polyfills.patch import Patch, Undo


def _separate(call: calls.Call) -> Variable:
    result = call.stock()  # What the loop reads is known only once its body has been traced.
    graph = call.tx.output.graph
    loop = next(node for node in reversed(graph.nodes) if node.target is call.function)
    carried, read = list(loop.args[2]), list(loop.args[3])
    for place, node in enumerate(carried):
        fakes = [getattr(n, "meta", {}).get("example_value") for n in (node, *carried[:place], *read)]
        if any(tensors.share_storage(fakes[0], other) for other in fakes[1:]):
            with graph.inserting_before(loop):
                carried[place] = tensors.append(call.tx, torch.clone, node)
                tensors.variable(call.tx, carried[place])
    loop.update_arg(2, tuple(carried))
    return result


def _copy_all(call: calls.Call) -> Variable:
    """For the releases that reject the loop while they trace its body."""
    carried = call.args[2].items
    originals = list(carried)
    carried[:] = [
        variables.emit(call.tx, torch.clone, [item]) if tensors.is_tensor(item.realize()) else item
        for item in originals
    ]
    try:
        return call.stock()
    finally:
        carried[:] = originals


def changes() -> Iterator[Undo]:
    yield calls.intercept(torch.ops.higher_order.while_loop, _copy_all)


def _concerned(failure: retry.Failure) -> bool:
    return failure.mentions("while_loop") and failure.mentions("aliasing")


def apply() -> Iterator[Undo]:
    if releases.current() <= (2, 6):
        yield calls.intercept(torch.ops.higher_order.while_loop, _separate)
    else:
        yield fixes.when(_concerned, "copying the tensors that the loop carries", changes)


def probe() -> None:
    def halve(x: torch.Tensor) -> torch.Tensor:
        loop = torch._higher_order_ops.while_loop
        return loop(lambda n, y: n < 3, lambda n, y: (n + 1, y / 2 + x), (torch.tensor(0), x))[1]

    compiled = torch.compile(halve, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(torch.ones(2)), torch.full((2,), 1.875))


PATCH = Patch(
    id="torch_api.while_loop_operands",
    summary="Read the starting value of a `while_loop` inside its body",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
    mends="compiled",
)
