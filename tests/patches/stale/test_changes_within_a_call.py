"""The region changes something, and its later lines and its caller have to see that."""

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from torch import nn

from dynamo_polyfills.probing import assert_compiles, assert_scenario

X = torch.tensor([1.0, -2.0, 3.0])


def enter(span):
    with span:
        pass


@pytest.mark.parametrize(
    "use",
    [
        lambda s: s.mark(),
        lambda s: s.count(),
        lambda s: s.size,
        lambda s: s.shared(),
        lambda s: s.remember(),
        enter,
    ],
)
def test_a_new_object_updates_its_closure(use):
    def scenario(wrap):
        events, total = [], 0

        class Span:
            def __init__(self):
                events.append("made")

            def mark(self):
                events.append("marked")

            def count(self):
                nonlocal total
                total += 1

            def remember(self, log=events):
                log.append("remembered")

            size = property(lambda self: events.append("measured"))
            shared = classmethod(lambda cls: events.append("shared"))
            __enter__ = mark

            def __exit__(self, *error):
                events.append("left")

        def program(x):
            use(Span())
            return x + len(events)

        run = wrap(program)
        return run(X), run(X), events, total

    assert_scenario(scenario, backend="eager")


def test_a_list_grows_during_its_loop():
    def plain(x):
        pending = [x]
        for item in pending:
            if len(pending) < 4:
                pending.append(item / 2)
        return pending

    def numbered(x):
        pending = [x]
        for index, item in enumerate(pending, 1):
            if index < 4:
                pending += [item / index]
        return pending

    def zipped(x):
        pending = [x]
        for item, divisor in zip(pending, (2, 3, 4), strict=False):
            pending.extend([item / divisor])
        return pending

    for program in (plain, numbered, zipped):
        assert_compiles(program, (X,))


def test_a_list_from_outside_grows_during_its_loop():
    def program(pending):
        for item in pending:
            if len(pending) < 3:
                pending.append(item / 2)
        return sum(pending)

    assert_compiles(program, ([X],))


@hypothesis.given(st.lists(st.sampled_from(["append", "pop", "insert", "replace", "clear"]), max_size=4))
def test_any_changes_during_a_loop(changes):
    def program(x):
        items, step = [1, 2, 3], 0
        for item in items:
            x = x * 2 + item
            change = changes[step] if step < len(changes) else None
            step += 1
            if change == "append":
                items.append(step + 4)
            elif change == "pop":
                items.pop(0)
            elif change == "insert":
                items.insert(0, 9)
            elif change == "replace":
                items[-1] = 7
            elif change == "clear":
                items.clear()
        return x

    assert_compiles(program, (X,), backend="eager")


def test_a_finished_iterator_stays_finished():
    def program(x):
        items = [1]
        iterator = iter(items)
        for item in iterator:
            x = x + item
        items.append(2)
        for item in iterator:
            x = x + item
        return x

    assert_compiles(program, (X,))


def tempered(base):
    class Tempered(base):
        sets = 0

        @property
        def heat(self):
            return self.stored

        @heat.setter
        def heat(self, value):
            self.stored = value.clamp(min=1.0)
            self.sets += 1

        @heat.deleter
        def heat(self):
            self.stored = torch.ones(3)

    return Tempered


@pytest.mark.parametrize("base", [object, nn.Module])
@pytest.mark.parametrize("is_new", [False, True])
def test_a_property_setter_runs_at_the_assignment(base, is_new):
    def scenario(wrap):
        kind = tempered(base)
        existing = kind()

        def program(x):
            holder = kind() if is_new else existing
            holder.heat = x
            first = x / holder.heat
            setattr(holder, "heat", -x)  # noqa: B010
            return first, holder.stored, holder.sets

        run = wrap(program)
        return run(X), run(-X), existing.sets

    assert_scenario(scenario)


def test_a_property_deleter():
    def scenario(wrap):
        holder = tempered(object)()
        holder.heat = X

        def program(x):
            del holder.heat
            return x + holder.stored

        return wrap(program)(X)

    assert_scenario(scenario, fullgraph=False)


def test_a_descriptor_of_ones_own():
    class Doubling:
        def __set__(self, holder, value):
            holder.stored = value * 2

    class Holder(nn.Module):
        gain = Doubling()

        def forward(self, x):
            self.gain = x
            return self.stored + 1

    assert_compiles(Holder(), (X,), (-X,))


@pytest.mark.torch("2.11")
def test_a_setter_that_cannot_be_traced():
    class Holder:
        @property
        def mode(self):
            return self.stored

        @mode.setter
        def mode(self, value):
            torch._dynamo.graph_break()
            self.stored = value + 1

    def writes(holder, x):
        holder.mode = 1
        return x + 1

    def reads(holder, x):
        holder.mode = 1
        return x + holder.mode

    holder = Holder()
    torch.compile(writes, fullgraph=True, backend="eager")(holder, X)
    assert holder.mode == 2
    with pytest.raises(Exception, match="setter that cannot be traced"):
        torch.compile(reads, fullgraph=True, backend="eager")(holder, X)
    assert_compiles(reads, (holder, X), fullgraph=False)
