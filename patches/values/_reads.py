"""Hooks, for one attempt, at the places where a trace needs a tensor's value. Imports Dynamo."""

from __future__ import annotations

import operator
import re
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import output_graph, symbolic_convert
from torch._dynamo import variables as kinds
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from dynamo_polyfills.hooks import calls, fixes, instructions, nodes, retry, tracing, variables
from dynamo_polyfills.hooks.attributes import shared, wrap
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Undo

from . import _knowledge
from ._knowledge import Knowledge, Reading, Site, Unknowable, read
from ._slices import READERS, fakes, needed, roots

__all__ = ["Unknowable", "blamed_sites", "changes", "sizes_from_settings"]

_TESTS = re.compile(r"(POP_)?JUMP\w*_IF_(TRUE|FALSE)\w*|UNARY_NOT")
_item = operator.methodcaller("item")
_CONVERSIONS: dict[Any, Reading] = {
    bool: bool,
    operator.not_: bool,
    operator.truth: bool,
    int: int,
    float: float,
    operator.index: operator.index,
    range: operator.index,
}
_SEQUENCES = (kinds.BaseListVariable, kinds.ConstantVariable, kinds.UserDefinedObjectVariable)


def blamed_sites(failure: retry.Failure, needs_a_value: bool) -> list[Site]:
    """Where to take a value so that this failure goes away, the likeliest first."""
    tx = failure.frames[0].tracer
    origins, formats = tracing.notes(tx, Knowledge).origins, tracing.notes(tx, Knowledge).formats
    text = " ".join(str(error).partition("\n\n")[0] for error in retry.chain(failure.error))
    operands = _operands(failure)
    symbols = re.findall(r"\bz?uf?\d+\b", text) + [str(s) for arg in operands for s in _symbols(arg)]
    sites = [origins[symbol][0] for symbol in symbols if symbol in origins]
    has_unknown_operand = symbols or any(map(_is_scalar, operands))
    if failure.mentions("data-dependent text") and formats:
        return formats[::-1]
    return [*sites, _knowledge.site(tx)] if needs_a_value or has_unknown_operand else formats[-1:]


def sizes_from_settings(failure: retry.Failure) -> bool:
    """Whether the operator that failed was given numbers that come from modules' integer buffers alone."""
    tx = failure.frames[0].tracer
    graph = tx.output.graph
    given = next(iter(reversed(graph.nodes))).all_input_nodes if graph.nodes else []
    numbers = [node for node in given if any(not t.dim() and not t.is_floating_point() for t in fakes(node))]
    sources = roots(needed(tx.output, numbers))
    return bool(sources) and all(_knowledge.is_setting(tx, source) for source in sources)


def _operands(failure: retry.Failure) -> list[Variable]:
    """The arguments of the call or operator that the innermost traced frame failed on."""
    found: list[Variable] = []
    for frame, _ in traceback.walk_tb(failure.error.__traceback__):
        if frame.f_code.co_name == "step":
            found = []
        elif frame.f_code.co_name == "call_function" and type(frame.f_locals.get("args")) is list:
            found += frame.f_locals["args"]
    found = [arg.unwrap() for arg in found if issubclass(type(arg), kinds.VariableTracker)]
    return [arg for arg in found if arg.is_realized()]  # The trace is over, so nothing can be realised.


def _symbols(value: Variable) -> set[Any]:
    is_number = isinstance(value, kinds.SymNodeVariable)
    return set(free_unbacked_symbols(value.sym_num)) if is_number else set()


def _is_scalar(value: Variable) -> bool:
    found = fakes(value.as_proxy().node) if isinstance(value, kinds.TensorVariable) else []
    return bool(found) and all(type(size) is int and size == 1 for size in found[0].shape)


def _known(tx: Tracer, value: Variable, reading: Reading) -> Variable:
    """A constant in place of a scalar tensor or a data-dependent number, if its value is to be taken."""
    if _is_scalar(value.realize()) or _symbols(value.realize()):
        if _knowledge.is_asked(tx) and not _knowledge.is_shallow(tx, value.as_proxy().node):
            _take_shallow_sizes(tx)
        if answer := read(tx, value.as_proxy().node, reading):
            return variables.constant(answer[0])
    return value


def changes() -> Iterator[Undo]:
    yield _hooks()
    yield fixes.data_dependent_sizes()


@shared
def _hooks() -> Iterator[Undo]:
    yield nodes.install()
    yield wrap(symbolic_convert.InstructionTranslatorBase, "step", _step)
    yield wrap(kinds.TensorVariable, "call_method", _method)
    yield wrap(kinds.builder, "wrap_fx_proxy_cls", _operator)
    yield wrap(output_graph.OutputGraph, "compile_subgraph", _finish)
    yield wrap(output_graph.OutputGraph, "remove_unused_graphargs", _drop_what_only_guards_read)
    yield wrap(kinds.ConstantVariable, "call_method", _template)
    for function in _CONVERSIONS:
        yield calls.intercept(function, _convert, lazy=True)
    for function in (operator.getitem, operator.mul):
        yield calls.intercept(function, _index_or_repeat, lazy=True)


def _finish(stock: Any, output: Any, args: Any, kwargs: Any) -> Any:
    _knowledge.install_guard(output.root_tx)
    return stock(*args, **kwargs)


def _drop_what_only_guards_read(stock: Any, output: Any, args: Any, kwargs: Any) -> Any:
    """A parameter that is left in the graph for nothing would have its hooks called with `None`."""
    read = tracing.notes(output, Knowledge).nodes if output.graph.find_nodes(op="output") else ()
    for node in reversed(output.graph.nodes):
        is_idle = node in read and fakes(node) and not (node.users or node.meta.get("unbacked_bindings"))
        if is_idle and node.op.startswith("call_") and nodes.behaviour(output, node) == nodes.Behaviour():
            output.remove_node(node)
    return stock(*args, **kwargs)


def _step(stock: Any, tx: Tracer, args: Any, kwargs: Any) -> Any:
    instruction = tx.instructions[tx.instruction_pointer or 0]
    if instruction.opname in ("BUILD_SLICE", "BINARY_SLICE", "STORE_SLICE"):
        count = instruction.argval if instruction.opname == "BUILD_SLICE" else 2
        tx.stack[-count:] = [_known(tx, bound, operator.index) for bound in tx.stack[-count:]]
    elif instruction.opname in instructions.FORMATS:
        has_spec, is_converted = instructions.format_flags(instruction)
        if not is_converted:
            tx.stack[-1 - has_spec] = _formatted(tx, tx.stack[-1 - has_spec].realize())
    elif _TESTS.fullmatch(instruction.opname):
        if instruction.starts_line:
            tx.lineno = instruction.starts_line
        tested, depth = tx.stack[-1], len(tx.stack)
        tx.stack[-1] = _known(tx, tested, bool)
        result = stock(*args, **kwargs)
        if instruction.opname.endswith("OR_POP") and len(tx.stack) == depth:
            tx.stack[-1] = tested  # `a or b` gives `a` itself.
        return result
    return stock(*args, **kwargs)


def _formatted(tx: Tracer, value: Variable) -> Variable:
    """Stock torch puts a placeholder into the text, which fails only where the text is used."""
    if _symbols(value) or (_is_scalar(value) and not variables.example(value).dim()):
        tracing.notes(tx, Knowledge).formats.append(_knowledge.site(tx))
        return _known(tx, value, _item if _is_scalar(value) else _itself)
    return value


def _template(stock: Any, template: Variable, args: Any, kwargs: Any) -> Variable:
    """`"e{}".format(i)`, where no field asks for more of a tensor than its number."""
    if len(args) == 4 and args[1] == "format" and not re.search(r"{[^}:]*[!.\[]", str(template.value)):
        tx, name, given, named = args
        given = [_formatted(tx, value.realize()) for value in given]
        return stock(tx, name, given, {key: _formatted(tx, value.realize()) for key, value in named.items()})
    return stock(*args, **kwargs)


def _itself(value: Any) -> Any:
    return value


def _method(stock: Any, tensor: Variable, args: Any, kwargs: Any) -> Variable:
    tx, name, *_ = args
    if name in ("item", "tolist") and (
        answer := read(tx, tensor.as_proxy().node, operator.methodcaller(name))
    ):
        return _nested(tx, answer[0])
    return stock(*args, **kwargs)


def _nested(tx: Tracer, value: Any) -> Variable:
    if type(value) is not list:
        return variables.constant(value)
    items = kinds.TupleVariable([_nested(tx, item) for item in value])
    return variables.build(tx, list).call_function(tx, [items], {})


def _convert(call: calls.Call) -> Variable | None:
    return _again(call, [_known(call.tx, arg, _CONVERSIONS[call.function]) for arg in call.args])


def _index_or_repeat(call: calls.Call) -> Variable | None:
    container = call.args[0].realize()
    if len(call.args) != 2 or not isinstance(container, _SEQUENCES):
        return None
    if not issubclass(container.python_type(), (list, tuple, str, torch.nn.ModuleList, torch.nn.Sequential)):
        return None
    return _again(call, [container, _known(call.tx, call.args[1], operator.index)], since=1)


def _again(call: calls.Call, args: list[Variable], since: int = 0) -> Variable | None:
    if all(new is old for new, old in zip(args[since:], call.args[since:], strict=True)):
        return None
    function = variables.build(call.tx, call.function, variables.pin(call.tx, call.function))
    return function.call_function(call.tx, args, call.kwargs)


def _operator(stock: Any, _: Any, args: Any, kwargs: Any) -> Variable:
    """An operator may read scalar tensors as sizes, and the shape of its result may depend on data."""
    given = dict(zip(("target_cls", "tx", "proxy", "example_value"), args, strict=False)) | kwargs
    tx, node = given["tx"], given["proxy"].node
    if given.get("example_value") is not None or not node.op.startswith("call_"):
        return stock(*args, **kwargs)
    numbers: dict[torch.fx.Node, int] = {}

    def answer(dispatch: Any, mode: Any, args: Any, kwargs: Any) -> Any:
        is_read = args[0] is torch.ops.aten._local_scalar_dense.default and not args[2][0].is_floating_point()
        if is_read and torch._dynamo.utils.get_current_node() is node:
            for source in node.all_input_nodes:
                if source.meta.get("example_value") is args[2][0]:
                    if taken := read(tx, source, _item):
                        numbers[source] = taken[0]
                        return taken[0]
        return dispatch(*args, **kwargs)

    undo = wrap(torch._subclasses.FakeTensorMode, "dispatch", answer) if _takes_scalars(node) else None
    try:
        result = stock(*args, **kwargs)
    except torch._dynamo.exc.Unsupported as error:
        if getattr(node.target, "__module__", None) not in READERS or "non-Tensor" not in str(error):
            raise
        error.remove_from_stats()  # The tensor's value was taken before, so reading it gave a plain number.
        number = node.meta["example_value"] = torch._dynamo.utils.get_fake_value(node, tx)
        node.target, node.args = int, (number,)
        return variables.constant(number)
    finally:
        if undo:
            undo()
    if numbers:
        _pass_numbers(node, numbers)
    _note_sizes(tx, node)
    return result


def _takes_scalars(node: torch.fx.Node) -> bool:
    """Whether it may read a scalar for its own use. `item` and the other patches' readers hand it on."""
    if node.target == "item" or getattr(node.target, "__module__", None) in READERS:
        return False
    return any(t.dim() <= 1 and not t.is_floating_point() for arg in node.all_input_nodes for t in fakes(arg))


def _pass_numbers(node: torch.fx.Node, numbers: dict[torch.fx.Node, int]) -> None:
    """The backend traces the node again, and has to meet the same constants."""
    if node.op == "call_method" and node.args[0] in numbers:
        variables.decline(f"`Tensor.{node.target}` needs the tensor's own value. Call `.item()` first.")
    node.args, node.kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda arg: numbers.get(arg, arg))
    if node.target in (torch.tensor, torch.as_tensor) and "dtype" not in node.kwargs:
        node.update_kwarg("dtype", fakes(node)[0].dtype)


def _shapes(value: Any) -> list[int]:
    """The sizes of the tensors in a result, or the result itself if it is an integer."""
    if isinstance(value, (int, torch.SymInt)):
        return [value]
    tensors = [leaf for leaf in torch.utils._pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]
    return [size for tensor in tensors for size in tensor.shape]


def _note_sizes(tx: Tracer, node: torch.fx.Node) -> None:
    origins, value = tracing.notes(tx, Knowledge).origins, node.meta.get("example_value")
    sizes = [value] if isinstance(value, (torch.SymFloat, torch.SymBool)) else _shapes(value)
    if new := {str(symbol) for size in sizes for symbol in free_unbacked_symbols(size)} - set(origins):
        origins.update(dict.fromkeys(new, (_knowledge.site(tx), node)))
        _take_sizes(tx, node)


def _take_sizes(tx: Tracer, node: torch.fx.Node) -> None:
    sizes = _shapes(node.meta["example_value"])
    if any(map(free_unbacked_symbols, sizes)) and (answer := read(tx, node, _shapes)):
        for size, real in zip(sizes, answer[0], strict=True):
            if free_unbacked_symbols(size):
                torch._check(size == real)


def _take_shallow_sizes(tx: Tracer) -> None:
    """A value may reach deep into the model only through sizes, such as padding that comes from a buffer."""
    for _, node in list(tracing.notes(tx, Knowledge).origins.values()):
        if node.graph is tx.output.graph and not node._erased and _knowledge.is_shallow(tx, node):
            _take_sizes(tx, node)
