"""Notes what is in doubt about a tensor that stands for one of several. `_questions` reads these notes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from dynamo_polyfills.hooks.variables import Tracer, Variable

from . import _aliases, _layouts, _tracking
from ._graph import Option, decline, fake, notes, storage
from ._region import Region
from ._strides import dense_order, offset


def note(
    tx: Tracer, joined: Variable, sides: list[Variable], arms: Sequence[Region], is_always: bool
) -> None:
    """`is_always` says whether the sides require grad on every path."""
    fakes, stores = [*map(fake, sides)], tx.output.side_effects.store_attr_mutations
    _tracking.note_join(tx, fake(joined), fakes, is_always)
    older, may_be_new = [], False
    for side in sides:
        noted = notes(tx).candidates.get(id(fake(side)))
        may_be_new |= bool(noted and noted.may_be_new)
        for each in noted.older if noted else [side]:
            if not any(arm.owns(each) for arm in arms):
                older.append(each)
            elif stores.get(each) or each.python_type() is not joined.python_type():
                decline(
                    "a data-dependent branch or loop makes a parameter, or a tensor with attributes, and "
                    "hands it on. Do that after the branch."
                )
            else:
                may_be_new = True
    if older or storage(fake(joined)) in notes(tx).aliases:
        _aliases.note_candidates(tx, joined, older, may_be_new)


def note_carry(
    tx: Tracer, carry: Variable, values: list[Variable], bodies: Sequence[Region], is_always: bool
) -> None:
    """As `note`. Which of its values a loop's carry has is not known to the graph."""
    options = [Option(like, None) for value in values for like, _ in _layouts.of(tx, fake(value))]
    _layouts.note(tx, fake(carry), options)
    note(tx, carry, values, bodies, is_always)


def traits(tx: Tracer, value: Variable, arms: Sequence[Region]) -> set[Hashable]:
    """All that `note` would take from a side. A loop's body is traced until no turn adds to them."""
    tensor, noted = fake(value), notes(tx).candidates.get(id(fake(value)))
    older = [each for each in (noted.older if noted else [value]) if not any(arm.owns(each) for arm in arms)]
    return {
        ("new", not older or bool(noted and noted.may_be_new)),
        ("grad", tensor.requires_grad, _tracking.is_certain(tx, tensor)),
        *(("older", id(fake(each))) for each in older),
        *(
            ("layout", dense_order(each, exactly=False), offset(each) == 0)
            for each, _ in _layouts.of(tx, tensor)
        ),
    }
