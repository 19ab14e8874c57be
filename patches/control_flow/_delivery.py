"""Puts the epilogue around the graph that the backend has compiled."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch._dynamo import codegen, output_graph
from torch._dynamo.bytecode_transformation import add_push_null, create_call_function, create_instruction

from dynamo_polyfills.hooks import tracing, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.patch import Undo

from ._epilogue import Epilogue
from ._graph import notes


def hooks() -> Iterator[Undo]:
    yield wrap(output_graph.OutputGraph, "call_user_compiler", _add_epilogue)
    yield wrap(codegen.PyCodegen, "load_function_name", _load_graph)


class _Late:
    """For `aot_compile` and the like, which compile the graph later and put the result into the frame.

    The frame's bytecode holds this object, and runs `late(compiled_graph)(*inputs)`.
    """

    def __init__(self, epilogue: Epilogue, inputs: list[torch.fx.Node]) -> None:
        self._given = given = threading.local()
        self._run = torch._dynamo.disable(epilogue.around(lambda *args: given.graph(*args), inputs))
        torch._dynamo.eval_frame.skip_code(_Late.__call__.__code__)

    def __call__(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        self._given.graph = graph
        return self._run

    def __reduce__(self) -> NoReturn:
        raise pickle.PicklingError(
            "dynamo-polyfills declined: this function cannot be saved. A branch on tensor values in it "
            "raises, returns an input as it is or uses a tensor that needs a gradient, and that takes Python "
            "after each run of the graph. Use `torch._assert_async` or `torch.where`, or `torch.export`."
        )


class _Pending(dict[str, _Late]):
    """By the name that the frame has for its graph."""


def _add_epilogue(stock: Any, output: Any, args: Any, kwargs: Any) -> Any:
    epilogue, graph = notes(output).epilogue, args[0]
    inputs, (end,) = graph.graph.find_nodes(op="placeholder"), graph.graph.find_nodes(op="output")
    is_late = variables.is_captured(output.root_tx)
    if epilogue and (epilogue.is_needed or len(end.args[0]) > epilogue.results):
        variables.keep_in_process(output.root_tx)  # The precompile cache stores the backend's result alone.
        if is_late:
            tracing.notes(output, _Pending)[graph.meta["backend_id"]] = _Late(epilogue, inputs)
    compiled = stock(*args, **kwargs)
    return epilogue.around(compiled, inputs) if epilogue and not is_late else compiled


def _load_graph(stock: Any, generator: Any, args: Any, kwargs: Any) -> Any:
    if (late := tracing.notes(generator.tx, _Pending).get(args[0])) is None:
        return stock(*args, **kwargs)
    load = [create_instruction("LOAD_CONST", argval=late), generator.create_load_global(args[0], add=True)]
    return add_push_null([*load, *create_call_function(1, True)])
