"""An address as the start of an input, or of a new allocation, plus some bytes. Imported at first use."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import calls, guards, nodes, tensors, variables
from dynamo_polyfills.hooks.attributes import put
from dynamo_polyfills.hooks.stand_ins import StandIn
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Undo

from .addresses import QUESTIONS
from .storage_size import storage_size

_ALLOCATOR_ALIGNMENT = 64


def _address(tensor: torch.Tensor, offset: int | None) -> int:
    return tensor.untyped_storage().data_ptr() if offset is None else tensor.data_ptr() + offset


def _input_behind(tx: Tracer, fake: torch.Tensor) -> torch.fx.Node | None:
    aliases = [n for n in tensors.graph_inputs(tx) if tensors.share_storage(fake, n.meta["example_value"])]
    if len(aliases) > 1 and not any(node.meta["example_value"] is fake for node in aliases):
        # Another call may pass tensors that do not overlap, so follow the view and not the memory.
        variables.decline("this is a view of inputs that overlap. Ask for the address of an input itself")
    return next((node for node in aliases if node.meta["example_value"] is fake), next(iter(aliases), None))


def _bytes(fake: torch.Tensor) -> int:
    return int(fake.storage_offset()) * fake.element_size()


class Address(StandIn):
    kind = int

    def __init__(self, tx: Tracer, fake: torch.Tensor, of_storage: bool) -> None:
        super().__init__()
        if fake.numel() == 0:
            variables.decline("an empty tensor has no address to reason about")
        node = _input_behind(tx, fake)
        self.fake, self.origin = fake, node and node.meta["grapharg"].source
        self.offset: Any
        if node is None:
            self.offset = 0 if of_storage else _bytes(fake)
        elif of_storage:
            self.offset = None
        else:
            start = node.meta["example_value"]
            self.offset = 0 if start is fake else _bytes(fake) - _bytes(start)

    def recipe(self) -> tuple[Callable[..., Any], list[Variable]]:
        if self.origin is None:
            return super().recipe()
        tensor = torch._dynamo.variables.UserDefinedObjectVariable(object(), source=self.origin)
        return _address, [tensor, variables.constant(self.offset)]

    def remainder(self, tx: Tracer, modulus: int) -> int:
        offset = self.offset

        def address_remainder(tensor: torch.Tensor) -> int:
            return _address(tensor, offset) % modulus

        if self.origin is not None:
            return guards.answer(tx, address_remainder, self.origin)
        if _ALLOCATOR_ALIGNMENT % modulus:
            variables.decline(f"a new tensor is known to be aligned to {_ALLOCATOR_ALIGNMENT} bytes only")
        return offset % modulus

    def equals(self, tx: Tracer, other: Address) -> bool:
        offsets = (self.offset, other.offset)

        def same_address(first: torch.Tensor, second: torch.Tensor) -> bool:
            return _address(first, offsets[0]) == _address(second, offsets[1])

        if self.origin is not None and other.origin is not None:
            return guards.answer(tx, same_address, self.origin, other.origin)
        return tensors.share_storage(self.fake, other.fake) and self.offset == other.offset


class Storage(StandIn):
    kind = torch.UntypedStorage

    def __init__(self, tensor: Variable) -> None:
        super().__init__()
        self.tensor = tensor

    def get_device(self, tx: Tracer) -> Variable:
        return variables.attribute(tx, self.tensor, "device")

    def do_data_ptr(self, tx: Tracer) -> Variable:
        return Address(tx, variables.example(self.tensor), of_storage=True)

    def do_nbytes(self, tx: Tracer) -> Variable:
        fake = variables.example(self.tensor)
        node = _input_behind(tx, fake)
        size = (
            storage_size(fake)
            if node is None
            else guards.answer(tx, storage_size, node.meta["grapharg"].source)
        )
        return variables.constant(int(size))

    do_size = do_nbytes


def _about_an_input(call: calls.Call) -> Variable | None:
    """A question that the guards of a tensor do not settle, so it gets a guard of its own."""
    if call.kwargs or not all(map(tensors.is_tensor, call.args)):
        return None
    if any(arg.source is None or nodes.writes(call.tx, variables.example(arg)) for arg in call.args):
        variables.decline(f"{call.function}() is known for unchanged inputs only. Ask outside the region")
    sources = [arg.source for arg in call.args]
    return variables.constant(guards.answer(call.tx, getattr(torch.Tensor, call.function), *sources))


def _arithmetic(call: calls.Call) -> Variable | None:
    address, operand = call.args
    if not isinstance(address, Address) or not operand.is_python_constant():
        return None
    number = operand.as_python_constant()
    if type(number) is not int or number <= 0:
        return None
    if call.function is operator.mod:
        return variables.constant(address.remainder(call.tx, number))
    return variables.constant(address.remainder(call.tx, 1 << number.bit_length()) & number)


def _compare(equal: bool, stock: Callable[..., Variable], tx: Tracer, args: Any, kwargs: Any) -> Variable:
    first, second = (arg.realize() for arg in args)
    if isinstance(first, Address) and isinstance(second, Address):
        return variables.constant(first.equals(tx, second) == equal)
    if isinstance(first, Address) or isinstance(second, Address):
        variables.decline("an address can be compared with another address only")
    return stock(tx, args, kwargs)


def install() -> Iterator[Undo]:
    yield nodes.install()
    yield tensors.intercept_method("data_ptr", lambda c: Address(c.tx, variables.example(c.args[0]), False))
    yield tensors.intercept_method("untyped_storage", lambda call: Storage(call.args[0]))
    for name in QUESTIONS:
        yield tensors.intercept_method(name, _about_an_input)
    yield calls.intercept(operator.mod, _arithmetic)
    yield calls.intercept(operator.and_, _arithmetic)
    # The table holds methods that were bound at import, out of reach of `intercept`.
    table = torch._dynamo.symbolic_convert.compare_op_handlers
    for symbol in ("==", "!="):
        yield put(table, symbol, functools.partial(_compare, symbol == "==", table[symbol]))
