"""A few of the programs of `python -m tools.search.programs`. Each is exact or declined, and most compile."""

import collections

import hypothesis
import pytest
from hypothesis import strategies as st

pytestmark = pytest.mark.torch("2.6-2.16")


@pytest.fixture(scope="module")
def without_the_fallback():
    """Unlike the other tests here, these combine control flow with specialised values."""


def outcome(number, backend=None):
    from tools.search import programs, verdicts

    program = programs.numbered(number)
    verdict = programs.check(program, backend)
    assert verdict.outcome not in verdicts.FAILURES, f"{number}\n{program.source}\n{verdict.detail}"
    return verdict.outcome


@pytest.mark.parametrize("count", [16, pytest.param(200, marks=pytest.mark.slow)])
def test_each_program_is_exact_or_declined_and_most_compile(count):
    outcomes = collections.Counter()

    # A smaller number is not a smaller program, so there is nothing to shrink.
    @hypothesis.settings(max_examples=count, phases=[hypothesis.Phase.generate])
    @hypothesis.given(st.integers(0, 2999))
    def check(number):
        outcomes[outcome(number)] += 1

    check()
    assert outcomes["right"] > count / 2, outcomes


def test_a_program_on_inductor():
    assert outcome(2, "inductor") == "right"


def test_a_number_stands_for_one_program():
    from tools.search.programs import numbered

    assert numbered(1) == numbered(1) != numbered(2)
