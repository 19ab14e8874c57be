"""The classifier's answers are checked against what eager mode does."""

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from torch.nn import functional

from dynamo_polyfills.hooks import nodes, tracing


@torch.library.custom_op("nodes::untagged", mutates_args=())
def untagged(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


untagged.register_fake(torch.empty_like)


@torch.compiler.allow_in_graph
def allowed(x):
    return x + 1


def classified(program, *args):
    """The behaviour of the whole graph, the inputs that it writes to, and whether it may run anyway."""
    found = []

    def backend(graph, _):
        tx, calls = tracing.current(), [node for node in graph.graph.nodes if node.op.startswith("call")]
        inputs = graph.graph.find_nodes(op="placeholder")
        written = {node.name for node in inputs if nodes.writes(tx, node.meta["example_value"])}
        found.extend([nodes.behaviour(tx, *calls), written, all(nodes.can_run_anyway(tx, n) for n in calls)])
        return lambda *_: [None] * len(graph.graph.find_nodes(op="output")[0].args[0])

    torch._dynamo.reset()
    torch.compile(program, fullgraph=True, backend=backend)(*args)
    return found


STEPS = [
    lambda a, b: a + b,
    lambda a, b: a[0].add_(1),
    lambda a, b: a.clone().add_(b),
    lambda a, b: a.data.mul_(2),
    lambda a, b: a.__setitem__(1, 7.0),
    lambda a, b: torch.add(a, 1, out=b),
    lambda a, b: torch._foreach_add_([b], [a]),
    lambda a, b: torch._foreach_add([a], 1),
    lambda a, b: functional.batch_norm(torch.eye(3), a, b, training=True),
    lambda a, b: functional.batch_norm(torch.eye(3), a, b, training=False),
    lambda a, b: functional.embedding(torch.tensor([0]), a.view(1, 3), max_norm=0.1),
    lambda a, b: functional.dropout(a, training=True),
    lambda a, b: functional.dropout(a, training=False),
    lambda a, b: b.uniform_(),
    lambda a, b: torch.utils.checkpoint.checkpoint(torch.rand_like, a, use_reentrant=False),
]


@hypothesis.settings(max_examples=40)
@hypothesis.given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=3))
def test_writes_and_draws_are_those_of_eager_mode(steps):
    def program(a, b):
        for step in steps:
            step(a, b)
        return a + b

    start = {"l_a_": torch.tensor([1.0, 2.0, 3.0]), "l_b_": torch.tensor([4.0, 5.0, 6.0])}
    real, state = {name: tensor.clone() for name, tensor in start.items()}, torch.get_rng_state()
    program(*real.values())
    has_drawn = not torch.equal(state, torch.get_rng_state())
    does, written, _ = classified(program, *start.values())
    assert written == {name for name in start if not torch.equal(real[name], start[name])}
    assert bool(does.draws) == has_drawn and not does.opaque


@pytest.mark.parametrize(
    ("program", "is_safe"),
    [
        (lambda x: (x.abs().max() * x.t()).clamp(max=1).half(), True),
        (lambda x: x.long() % 2, True),
        (lambda x: x.long() % x.long(), False),
        (lambda x: x.half().masked_fill(x > 0, 1e9), False),
        (lambda x: x[x.long()], False),
        (lambda x: torch.linalg.cholesky(x), False),
        (lambda x: torch.rand_like(x), False),
    ],
)
def test_only_what_cannot_fail_may_run_anyway(program, is_safe):
    assert classified(program, torch.ones(2, 2))[2] is is_safe


@pytest.mark.parametrize("function", [untagged, allowed])
def test_third_parties_code_is_opaque(function):
    does, _, is_safe = classified(lambda x: function(x), torch.ones(2))
    assert does.opaque and not is_safe
