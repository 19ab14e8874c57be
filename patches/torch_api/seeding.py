"""`manual_seed`, `get_rng_state`, `set_rng_state` and `fork_rng` stop a trace."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from dynamo_polyfills.hooks import calls, fixes, variables
from dynamo_polyfills.patch import Patch, Undo
from dynamo_polyfills.probing import assert_compiles

DEFAULT_GENERATOR = "this is a default generator"
_NEEDED_BY_OTHERS = (DEFAULT_GENERATOR, "The backward pass would draw others")


def changes() -> Iterator[Undo]:
    from . import _seeding

    yield from _seeding.install()


def _keep_out_of_the_graph(call: calls.Call) -> None:
    """Most releases put CUDA's seeding into the graph, where it runs while compiling and never again."""
    if torch.cuda.is_available() and not fixes.active(changes) and not variables.is_export(call.tx):
        variables.decline(f"torch.cuda.{call.function.__name__} has to run on every call")


def apply() -> Iterator[Undo]:
    yield calls.intercept(torch.cuda.manual_seed, _keep_out_of_the_graph)
    yield calls.intercept(torch.cuda.manual_seed_all, _keep_out_of_the_graph)
    concerned = fixes.mentioning("manual_seed", "_rng_state", "fork_rng", "initial_seed", *_NEEDED_BY_OTHERS)
    # A generator's own methods have the same names, and need the default generators left alone.
    own = fixes.mentioning("Variable(Generator)", "_C.Generator", "Generator.")
    yield fixes.when(
        lambda failure: (
            (concerned(failure) and not own(failure)) or failure.is_inside("torch/random.py", "fork_rng")
        ),
        "passing the default generators' states through the graph",
        changes,
    )


def probe() -> None:
    def noise(x: torch.Tensor) -> torch.Tensor:
        torch.manual_seed(1)
        return x + torch.rand(2)

    assert_compiles(noise, (torch.ones(2),), (torch.ones(2),))


PATCH = Patch(
    id="torch_api.seeding",
    summary="Seed, save, restore and fork the default random generators",
    torch="2.5-2.16",
    apply=apply,
    probe=probe,
    mends="compiled",
)
