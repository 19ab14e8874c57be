"""A sparse input as a carrier tensor, and its product with a dense matrix. Imported at first use."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch

from dynamo_polyfills.hooks import boundary, calls, guards, tensors, variables
from dynamo_polyfills.hooks.attributes import wrap
from dynamo_polyfills.hooks.operators import define
from dynamo_polyfills.hooks.stand_ins import StandIn
from dynamo_polyfills.hooks.variables import Tracer, Variable
from dynamo_polyfills.patch import Undo

from ._operators import carrier, unload

_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def _multiply(matrix: torch.Tensor, dense: torch.Tensor, rows: int, transposed: bool) -> torch.Tensor:
    return torch.mm(unload(matrix).t() if transposed else unload(matrix), dense).contiguous()


def _keep(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
    ctx.matrix, dense, _, ctx.transposed = inputs
    ctx.rows = dense.size(0)


_product = define(
    "sparse_product(Tensor matrix, Tensor dense, SymInt rows, bool transposed) -> Tensor",
    _multiply,
    lambda matrix, dense, rows, transposed: dense.new_empty(rows, dense.size(1)),
    pure=True,
)
torch.library.register_autograd(
    _product,
    lambda ctx, grad: (None, _product(ctx.matrix, grad, ctx.rows, not ctx.transposed), None, None),
    setup_context=_keep,
)


def _facts(matrix: Any) -> dict[str, Any]:
    """What the graph assumes. The entries and their number may change from call to call."""
    names = ("shape", "ndim", "dtype", "device", "layout", "requires_grad", "is_sparse", "is_cuda")
    return {name: getattr(matrix, name) for name in names}


class Sparse(StandIn):
    kind = torch.Tensor

    def __init__(
        self, facts: dict[str, Any], carried: Variable, transposed: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.facts, self.carried, self.transposed = facts, carried, transposed

    def var_getattr(self, tx: Tracer, name: str) -> Variable:
        return variables.constant(self.facts[name]) if name in self.facts else super().var_getattr(tx, name)

    tp_getattro_impl = var_getattr

    def do_size(self, tx: Tracer, dim: Variable | None = None) -> Variable:
        shape = self.facts["shape"]
        return variables.constant(shape if dim is None else shape[dim.as_python_constant()])

    def do_dim(self, tx: Tracer) -> Variable:
        return variables.constant(2)

    def do_t(self, tx: Tracer) -> Variable:
        swap = {torch.sparse_csr: torch.sparse_csc, torch.sparse_csc: torch.sparse_csr}
        layout = swap.get(self.facts["layout"], torch.sparse_coo)
        facts = {**self.facts, "shape": self.facts["shape"][::-1], "layout": layout}
        return Sparse(facts, self.carried, not self.transposed)

    get_T = do_t

    def do_mm(self, tx: Tracer, dense: Variable) -> Variable:
        fake = variables.example(dense) if tensors.is_tensor(dense) else None
        wanted = (2, self.facts["dtype"], self.facts["device"])
        if (
            fake is None
            or (fake.dim(), fake.dtype, fake.device) != wanted
            or fake.size(0) != self.facts["shape"][1]
        ):
            variables.decline("a sparse matrix can multiply a dense matrix of matching size and type only")
        if torch.is_autocast_enabled(fake.device.type):
            variables.decline("a sparse product cannot be traced under autocast. Switch it off around this")
        options = map(variables.constant, (self.facts["shape"][0], self.transposed))
        return variables.emit(tx, _product, [self.carried, dense, *options])

    do_matmul = do_mm


def _build(stock: Any, builder: Any, args: Any, kwargs: Any) -> Variable:
    value, tx, source = args[0], builder.tx, builder.source
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout not in _LAYOUTS:
        return stock(*args, **kwargs)
    if value.requires_grad or value.dim() != 2 or value.is_complex():
        variables.decline("a sparse tensor must be a real matrix that does not require grad")
    guards.install(source, "TYPE_MATCH")
    real = torch._dynamo.variables.UserDefinedObjectVariable(object(), source=source)
    carried = boundary.before(tx, carrier, real, example=carrier(value))
    return Sparse(guards.answer(tx, _facts, source), carried, source=source)


def _mm(call: calls.Call) -> Variable | None:
    if len(call.args) != 2 or call.kwargs or not isinstance(call.args[0], Sparse):
        return None
    return call.args[0].do_mm(call.tx, call.args[1])


def install() -> Iterator[Undo]:
    yield wrap("torch._dynamo.variables.builder", "VariableBuilder._wrap", _build)
    for function in (torch.sparse.mm, torch.mm, torch.spmm, torch.matmul, operator.matmul):
        yield calls.intercept(function, _mm)
