"""Random programs of nested branches and loops with writes, aliases and raises. Each is exact or declined."""

import collections
import linecache
import os
import textwrap

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from dynamo_polyfills import cross_check

pytestmark = pytest.mark.torch("2.6-2.16")

INPUTS = [
    ([1.0, 2.0, 3.0], [0.5, -1.0, 0.25]),
    ([-1.0, -2.0, -3.0], [2.0, 1.0, 0.5]),
    ([-0.5, 2.0, 0.25], [-4.0, -1.0, 1.0]),
]

names = st.sampled_from("abx")
sources = st.sampled_from("abxy")


def filled(templates, *parts):
    return st.builds(str.format, st.sampled_from(templates), *parts)


tests = filled(
    ["{0}.sum() > 0", "{0}[0] > 0", "({0} < 0).any()", "{0}.max().item() > 1", "k > 1", "{0}[1] > {1}[1]",
     "{0}[0] > 0 and {1}[2] > 0.4", "not {0}[1] > 0 or k == 1"],
    sources, sources,
)  # fmt: skip
values = filled(
    ["{0} + {1}", "{0} * 0.5", "-{0}", "{0}.cumsum(0)", "{0} * {1}.sin()", "{0} + k", "{0}", "{0}.flip(0)",
     "{0}.view(3)", "torch.ones(3)", "({0} if {2} else {1} * 2)"],
    sources, sources, tests,
)  # fmt: skip
simple = filled(
    ["{0} = {1}", "{0} = {1}", "{0} = {1}", "k += 1", "{0} += ({1}) * 1", "{0}[0] = 1.5", "a, b = b, a",
     "state['t'] = {1}", "{0} = state['t'] * 1", "state['sum'].add_({1})", "{0} = {1} * torch.rand(3)"],
    names, values,
)  # fmt: skip


@st.composite
def blocks(draw, depth, in_loop=False):
    def inner(in_loop=in_loop):
        return textwrap.indent(draw(blocks(depth - 1, in_loop)), "    ")

    lines = []
    kinds = ["simple", "simple", "exit"] + ["if", "if", "else", "loop"] * (depth > 0)
    for kind in draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=2)):
        if kind == "simple":
            lines.append(draw(simple))
        elif kind == "exit":
            jumps = [f"return {draw(values)}, k", "raise ValueError(f'at {k}')"] + [
                "break",
                "continue",
            ] * 2 * in_loop
            lines.append(f"if {draw(tests)}:\n    {draw(st.sampled_from(jumps))}")
        elif kind == "loop":
            heads = [
                "for _ in range(2):",
                f"for _ in range(({draw(sources)} > 0).sum()):",
                f"while k < 3 and ({draw(tests)}):\n    k += 1",
            ]
            lines.append(f"{draw(st.sampled_from(heads))}\n{inner(True)}")
        else:
            lines.append(f"if {draw(tests)}:\n{inner()}" + (f"\nelse:\n{inner()}" if kind == "else" else ""))
    return "\n".join(lines)


@st.composite
def programs(draw):
    start = "a, b, k, state = x * 2, y + 1, 0, {'t': y * 3, 'sum': torch.zeros(3)}"
    grad = draw(st.sampled_from([False] * 5 + [True]))
    middle = draw(blocks(1 if grad else 2))  # The backward pass of deep nests takes long to compile.
    body = f"{start}\n{middle}\n{draw(simple)}\nreturn {draw(values)} + state['sum'], k"
    return f"def program(x, y):\n{textwrap.indent(body, '    ')}\n", grad


def outcome(source, grad, backend=None):
    """Without gradients the eager backend runs the same graph, and is quicker."""
    backend = backend or ("aot_eager" if grad else "eager")
    name, scope = f"<generated {abs(hash(source))}>", {"torch": torch, "__name__": "generated"}
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    try:
        exec(compile(source, name, "exec"), scope)
        calls = [(torch.tensor(x), torch.tensor(y, requires_grad=grad)) for x, y in INPUTS]
        torch._dynamo.reset()
        report = cross_check(scope["program"], *calls[0], then=calls[1:], backend=backend)
    finally:
        del linecache.cache[name]
    # Where eager itself cannot differentiate the program, there is nothing to match.
    hypothesis.assume(not any("eager gave RuntimeError" in found.detail for found in report.differences))
    assert report or (report.compile_error and len(report.differences) == 1), f"{source}\n{report}"
    return "exact" if report else "declined"


@hypothesis.settings(max_examples=5)
@hypothesis.given(programs())
def test_each_program_is_exact_or_declined(program):
    outcome(*program)


@pytest.mark.slow
def test_many_programs():
    """`PROGRAMS` sets how many."""
    outcomes = collections.Counter()

    @hypothesis.settings(max_examples=int(os.environ.get("PROGRAMS", 100)))
    @hypothesis.given(programs())
    def check(program):
        outcomes[outcome(*program)] += 1

    check()
    print(outcomes)
    assert outcomes["exact"] > 2 * outcomes["declined"]
