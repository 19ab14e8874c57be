"""A decoder with a graph break in each layer: eager, stock, patched and fixed by hand.

With BENCHMARK_CHART=FILE it also draws the speed-ups, which needs matplotlib.
"""

import functools
import os
import statistics
from typing import Any

from .decoder import step
from .layers import CASES
from .timing import Timing, Variant, race

HEADER = """
Microseconds per call, and in brackets the seconds of the first call

| In each layer | Eager | Stock | Patched | By hand | Speed against stock | Time against by hand |
|---|---|---|---|---|---|---|"""


def measure(title: str, case: str, **size: Any) -> dict[str, Timing]:
    written, by_hand = CASES[case]
    build, whole = functools.partial(functools.partial, step, **size), {"fullgraph": True}
    timings = race(
        {
            "eager": Variant(build(**written)),
            "stock": Variant(build(**written, options={})),
            "patched": Variant(build(**written, options=whole), patched=True),
            "by hand": Variant(build(**by_hand, options=whole)),
        }
    )
    eager, stock, patched, fixed = timings.values()
    cells = [f"{each.microseconds:,.0f} ({each.first_call:.0f})" for each in (stock, patched, fixed)]
    ratios = [f"{stock.over(patched):.2f}x", f"{patched.over(fixed):.2f}"]
    print("|", " | ".join([title, f"{eager.microseconds:,.0f}", *cells, *ratios]), "|", flush=True)
    return timings


def draw(rows: dict[str, dict[str, Timing]], file: str) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "benchmark"})
    figure, axes = pyplot.subplots(figsize=(8, 5), layout="constrained")
    for offset, name in ((-0.2, "patched"), (0.2, "by hand")):
        speeds = [timings["stock"].over(timings[name]) for timings in rows.values()]
        bars = axes.barh([place + offset for place in range(len(rows))], speeds, 0.4, label=name)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(rows)), [title.replace("`", "") for title in rows])
    axes.invert_yaxis()
    axes.set_xlabel("Speed against stock torch.compile")
    axes.legend()
    figure.savefig(file, metadata={"Date": None, "Creator": None})


def main() -> None:
    print(HEADER)
    rows = {}
    for case in CASES:
        rows[case] = measure(case, case)
        rows[f"{case}, training"] = measure(f"{case}, training", case, train=True)
    mean = statistics.geometric_mean(timings["stock"].over(timings["patched"]) for timings in rows.values())
    for case in ("Attention check", "Tensor `if`"):
        rows[f"{case}, compute-bound"] = measure(f"{case}, compute-bound", case, width=512, tokens=256)
    print(f"\nGeometric mean of the speed against stock, without the compute-bound rows: {mean:.2f}x")
    if file := os.environ.get("BENCHMARK_CHART"):
        draw(rows, file)


if __name__ == "__main__":
    main()
