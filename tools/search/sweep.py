"""Each entry of torch's tables in an arm, in a loop and before a specialised value, against eager."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import entries, runner, verdicts
from .entries import Entry, Sample, flat
from .verdicts import Call, Verdict


def in_arm(call: Any, args: Any, kwargs: Any, count: Any, results: Any) -> Any:
    if count > 0:
        results = tuple(flat(call(*args, **kwargs))[: len(results)])
    return results


def in_loop(call: Any, args: Any, kwargs: Any, count: Any, results: Any) -> Any:
    while count > 0:
        results = tuple(flat(call(*args, **kwargs))[: len(results)])
        count = count - 1
    return results


def before_value(
    call: Any, args: Any, kwargs: Any, count: Any, results: Any, written: list[Any], after: list[Any]
) -> Any:
    """`extra` is None only if the test reads what eager mode wrote, or else returned.

    A test of both would depend on the entry through its result, whether or not its writes were noticed.
    """
    found, is_same = flat(call(*args, **kwargs))[: len(results)], count > 0
    for mine, eagers in zip(written or found[:1], after or results[:1], strict=True):
        if isinstance(mine, torch.Tensor):
            is_same = is_same & mine.isclose(eagers, 1e-3, 1e-3, True).all()
    extra = None if is_same else count
    return [*found, count + 1 if extra is None else extra - 5]


PLACES = {"arm": in_arm, "loop": in_loop, "value": before_value}
_TURNS = {"arm": (1, 0), "loop": (2, 0), "value": (1, 1)}
"""How often the entry runs in each of the two calls."""


def _calls(run: Callable[..., Any], place: str, entry: Entry, sample: Sample, *counts: Any) -> Iterator[Call]:
    for count in counts:
        call, args, kwargs = entries.copied(sample.call, sample.args, sample.kwargs)
        state = entries.state(call, args, kwargs)
        # An entry that is there for its writes has its result ignored, as in most programs.
        results = [] if entry.kind in entries.WRITERS else [_stand_in(leaf, place) for leaf in sample.results]
        more = [[state[i] for i in sample.written], list(sample.written.values())] * (place == "value")
        sources = [_source(t) for t in (*state, *results) if isinstance(t, torch.Tensor) and t.requires_grad]
        error, returned = None, []
        torch.manual_seed(0)
        try:
            returned = run(call, args, kwargs, count, tuple(results), *more)
        except Exception as raised:
            error = raised
        state = entries.state(call, args, kwargs)  # A module may have replaced a buffer.
        seen = verdicts.snapshot(result=returned, operands=state, random=torch.get_rng_state())
        try:
            verdicts.backward([*returned, *(t for t in state if not t.is_leaf)])
        except Exception as raised:
            error = error or raised
        gradients = [source.grad for source in sources]
        yield Call(error, seen | verdicts.snapshot(gradients=gradients, random_at_last=torch.get_rng_state()))


def _source(tensor: torch.Tensor) -> torch.Tensor:
    """The leaf that a copied operand is, or is a clone of."""
    return tensor if tensor.is_leaf else tensor.grad_fn.next_functions[0][0].variable


def _stand_in(result: Any, place: str) -> Any:
    """What the path without the entry gives, or what a value is compared with."""
    if not isinstance(result, torch.Tensor):
        return result
    if place == "value" or result.layout is not torch.strided:
        return result.detach().clone()
    return torch.full_like(result, 7).requires_grad_(result.requires_grad)


def check(entry: Entry, place: str, grad: bool, backend: str) -> Verdict:
    if (sample := entries.sample(entry, grad)) is None:
        return Verdict(verdicts.SKIPPED, "no sample runs in eager mode")
    program, counts = PLACES[place], (torch.tensor(2), torch.tensor(0))
    wanted = list(_calls(program, place, entry, sample, *counts))
    if error := wanted[0].error or wanted[1].error:
        return Verdict(verdicts.SKIPPED, f"eager mode raises {error!r}")
    # Specialising on the condition would hide a failure to convert.
    with contextlib.nullcontext() if place == "value" else verdicts.reverted("values"):
        compiled = torch.compile(program, fullgraph=True, backend=backend)
        verdict = verdicts.judge(wanted, _calls(compiled, place, entry, sample, *counts))
    if verdict.outcome == verdicts.RIGHT:
        return verdict
    return verdicts.unless_stock(verdict, lambda: _on_stock(entry, place, grad, backend))


def _on_stock(entry: Entry, place: str, grad: bool, backend: str) -> Verdict:
    """The count is a Python number, which leaves no branch."""
    sample = entries.sample(entry, grad)
    rest = ("loop", entry, sample, *_TURNS[place])
    compiled = torch.compile(in_loop, fullgraph=True, backend=backend)
    verdict = verdicts.judge(list(_calls(in_loop, *rest)), _calls(compiled, *rest))
    if place == "value" and verdict.outcome == verdicts.WRONG:  # The test would read the wrong value too.
        verdict.places |= {f"call 1, result[{0 if entry.kind in entries.WRITERS else len(sample.results)}]"}
    return verdict


def items(backend: str | None) -> Iterator[runner.Item]:
    """Only a write makes the graph that `aot_eager` runs without gradients differ from Dynamo's."""
    numbers = itertools.count()
    for index, entry in enumerate(entries.entries()):
        group = "in-place" if entry.kind in entries.WRITERS and entry.kind != "out" else entry.kind
        for grad, (turn, place) in itertools.product(
            (False, True)[: 1 + entry.has_gradients], enumerate(PLACES)
        ):
            is_lowered = grad or (entry.kind in entries.WRITERS and (index + turn) % 2)
            chosen = backend or ("aot_eager" if is_lowered else "eager")
            name = f"{entry.kind}:{entry.name} {place} {'grad' if grad else 'plain'} {chosen}"
            job = functools.partial(check, entry, place, grad, chosen)
            yield runner.Item(next(numbers), name, (group, f"{group} {place}"), job)


def main(arguments: list[str] | None = None) -> int:
    parser = runner.parser(f"{__doc__} A name reads `foreach_inplace:_foreach_add loop grad aot_eager`.")
    parser.add_argument("--sample", type=int, metavar="N", help="only N of the items, chosen at random")
    parser.add_argument("--each", type=int, metavar="N", help="only N items of each entry, chosen at random")
    parser.add_argument("--seed", type=int, default=0, help="of those choices")
    options = parser.parse_args(arguments)
    chosen = [item for item in items(options.backend) if re.search(options.match, item.name)]
    choose = random.Random(options.seed).sample
    if options.each:
        groups = [list(group) for _, group in itertools.groupby(chosen, lambda item: item.name.split()[0])]
        chosen = [item for group in groups for item in choose(group, min(options.each, len(group)))]
    if options.sample:
        chosen = choose(chosen, min(options.sample, len(chosen)))
    return runner.run(
        sorted(item for item in chosen if item.number in (options.range or [item.number])), options
    )


if __name__ == "__main__":
    sys.exit(main())
