"""What folded Python costs on each call, against graph breaks and against answers that are written in."""

import copy
import functools
import json
import re
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .timing import Variant, race, report


class Config:
    def __init__(self) -> None:
        self.options = '{"gain": 2.0}'
        vars(self).update({f"field{number}": number for number in range(60)})


def step(written_in: bool, fullgraph: bool) -> Callable[[], Any]:
    layer, config, x = torch.nn.Linear(64, 64), Config(), torch.ones(1, 64)
    shifts = weakref.WeakKeyDictionary({layer: 1.0})

    def looked_up(x: torch.Tensor, name: str) -> torch.Tensor:
        x = layer(x) * json.loads(copy.deepcopy(config).options)["gain"]
        return x * int(re.findall(r"\d+", name)[0]) + shifts[layer]

    def plain(x: torch.Tensor, name: str) -> torch.Tensor:
        return layer(x) * 2.0 * 3 + 1.0

    fn = torch.compile(plain if written_in else looked_up, backend="aot_eager", fullgraph=fullgraph)
    return lambda: fn(x, "blocks.3.mlp")


def main() -> None:
    variants = {
        "written in": Variant(functools.partial(step, True, True)),
        "stock, with graph breaks": Variant(functools.partial(step, False, False)),
        "patched, whole": Variant(functools.partial(step, False, True), patched=True),
    }
    report(f"Everyday Python in one step, torch {torch.__version__}", race(variants), "written in")


if __name__ == "__main__":
    main()
