"""Strict and non-strict export of branches, loops and checks."""

import functools
import os
import subprocess
import sys
import threading
import types

import pytest
import torch
from torch import nn

from dynamo_polyfills.hooks import operators
from dynamo_polyfills.probing import assert_exports, assert_same

pytestmark = pytest.mark.torch("2.6-2.16")

CALLS = [
    (torch.tensor([1.0, 2.0, 3.0]) * scale, torch.tensor([n])) for scale, n in ((1, 3), (-1, 0), (20, 1))
]


def branches(x, n):
    if x.sum() > 10:
        return x.cumsum(0)
    steps = 1
    if x.sum() > 0:
        x.mul_(2)
        steps += 2
    return x * steps


def loops(x, n):
    while x.abs().max() > 0.5:
        x = x / 2
    for j in torch.arange(n.sum().item()):
        x = x + j
    return x


def bounded(x, n):
    count = n.sum().item()
    torch._check(count < 4)
    for j in reversed(range(count)):
        x = x.cumsum(0) + j
    return x


def checked(x, n):
    if x.abs().sum() > 1:
        x = x.cumsum(0)
        if x.min() < 0:
            raise ValueError(f"fell to {x.min()}")
    return x * 2


class Model(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program = program

    def forward(self, *args):
        return self.program(*args)


def targets(program):
    graphs = [module.graph for module in program.graph_module.modules()]
    return {str(node.target) for graph in graphs for node in graph.nodes if node.op == "call_function"}


@pytest.mark.parametrize("strict", [pytest.param(True, marks=pytest.mark.slow), False])
@pytest.mark.parametrize("program", [branches, loops])
def test_one_program_serves_every_input(program, strict):
    assert_exports(program, *CALLS, strict=strict)


def test_dynamic_shapes():
    shapes = ((({0: torch.export.Dim("length")}, None),),)
    assert_exports(branches, *CALLS, (torch.ones(5), CALLS[0][1]), strict=False, dynamic_shapes=shapes[0])


def test_parameters_and_buffers():
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(3, 3), nn.Linear(3, 3)
            self.register_buffer("peak", torch.zeros(()))

        def forward(self, x, n):
            if x.max() > self.peak:
                self.peak.copy_(x.max())
            return self.a(x) + self.peak if x.sum() > 0 else self.b(x)

    assert_exports(Gate(), *CALLS, CALLS[0], strict=False)


def test_a_bounded_count_needs_no_while_loop():
    assert "while_loop" not in targets(assert_exports(bounded, *CALLS, strict=False))


def test_a_raise_becomes_an_assertion():
    exported = torch.export.export(Model(checked), CALLS[0], strict=False).run_decompositions().module()
    assert_same(exported(*CALLS[2]), checked(*CALLS[2]))
    with pytest.raises(RuntimeError, match="ValueError: fell to"):
        exported(*CALLS[1])


def test_no_effect_happens_twice_and_other_threads_run_the_original():
    started, seen = [], []

    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0

        def forward(self, x):
            started.append(True)
            self.calls += 1
            return x + self.calls if x.sum() > 0 else x

    model, code, done = Counting(), Counting.forward.__code__, threading.Event()

    def watch():
        while not done.wait(0.001):
            seen.append(Counting.forward.__code__ is code)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        exported = torch.export.export(model, CALLS[0][:1], strict=False).module()
    finally:
        done.set()
        watcher.join()
    assert len(started) == 1 and model.calls <= 1 and all(seen)
    assert exported(torch.ones(3)).tolist() == [2, 2, 2]


def test_a_failure_keeps_stocks_error():
    def program(x, n):
        return None if x.sum() > 0 else x

    with pytest.raises(
        torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode, match="None on one path"
    ):
        torch.export.export(Model(program), CALLS[0], strict=False)


@pytest.mark.slow
@pytest.mark.torch("2.7-2.16")
def test_a_saved_program_runs_without_this_package(tmp_path):
    def program(x, n):
        return checked(loops(branches(x + 0, n), n), n)

    torch.export.save(torch.export.export(Model(program), CALLS[0], strict=False), tmp_path / "model.pt2")
    torch.save((CALLS[2], program(*CALLS[2])), tmp_path / "io.pt")
    script = (
        "import torch; args, want = torch.load('io.pt');"
        "torch.testing.assert_close(torch.export.load('model.pt2').module()(*args), want)"
    )
    subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env={**os.environ, "DYNAMO_POLYFILLS": "0"}, check=True
    )


def test_a_raise_inside_cond_is_a_stock_assertion():
    def program(x, n):
        return torch.cond(n > 0, lambda x: checked(x, n), lambda x: x - 1, (x,))

    exported = torch.export.export(Model(program), CALLS[0], strict=False)
    assert not [target for target in targets(exported) if "polyfills" in target]
    assert_same(exported.module()(*CALLS[1]), CALLS[1][0] - 1)
    with pytest.raises(RuntimeError, match="fell to"):
        exported.module()(CALLS[1][0], CALLS[0][1])


@functools.cache
def an_operator_of_ours():
    return operators.define("doubled(Tensor x) -> Tensor", lambda x: x * 2, torch.empty_like, pure=True)


@pytest.mark.parametrize("strict", [False, True])
def test_no_operator_of_ours_gets_into_a_program(strict):
    operator = an_operator_of_ours()
    with pytest.raises(Exception, match="cannot hold dynamo_polyfills.doubled"):
        torch.export.export(Model(lambda x, n: operator(x)), CALLS[0], strict=strict)


def bounded_by_a_raise(x, n):
    turns = torch.zeros(())
    while x.abs().max() > 0.5:
        x, turns = x / 2, turns + 1
        if turns > 10:
            raise RuntimeError("no convergence")
    return x


@pytest.mark.parametrize("program", [checked, bounded_by_a_raise])
def test_a_raise_is_declined_for_onnx(program):
    """The exporter needs packages that may be absent, so a function of its module stands in for it."""

    def exporter(export, *args):
        return export(*args, strict=False)

    with pytest.raises(Exception, match="ONNX has no operator that raises"):
        types.FunctionType(exporter.__code__, vars(torch.onnx))(torch.export.export, Model(program), CALLS[0])
