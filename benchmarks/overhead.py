"""What the package costs a process that does not need it."""

import functools
import gc
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

from .decoder import step
from .layers import consult_settings
from .timing import Variant, race, report

# Each share is taken within one process, because whole imports vary by more than the package costs.
STARTUP = """
import json, time
clock = time.process_time
marks = [clock()]
import torch
marks.append(clock())
import dynamo_polyfills
marks.append(clock())
import wrapt
wrapt.importer._post_import_hooks.setdefault("torch._dynamo", []).insert(0, lambda _: marks.append(clock()))
import torch._dynamo
marks.append(clock())
print(json.dumps([later - earlier for earlier, later in zip(marks, marks[1:])]))
"""


def startup(runs: int = 7) -> None:
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "DYNAMO_POLYFILLS": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    samples = [
        json.loads(subprocess.check_output([sys.executable, "-c", STARTUP], env=environment))
        for _ in range(runs)
    ]
    torch, activation, dynamo, applying = map(statistics.median, zip(*samples, strict=True))
    print("\nStart-up\n\n| step | CPU ms | share |\n|---|---|---|")
    print(f"| added to `import torch` | {activation * 1e3:.0f} | {activation / torch:.1%} of it |")
    print(
        f"| applying the patches | {applying * 1e3:.0f} | {applying / (torch + dynamo):.1%} of both imports |"
    )


def compile_time(backend: str, pairs: int) -> None:
    """In turns within one process, which has compiled once before, and without torch's caches of graphs."""
    import torch

    import dynamo_polyfills

    def seconds(switch: Callable[[], None]) -> float:
        switch()
        torch._dynamo.reset()
        call = step(options={"fullgraph": True, "backend": backend})
        gc.collect()
        start = time.process_time()
        call()
        return time.process_time() - start

    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with torch._inductor.config.patch(fx_graph_cache=False):
        seconds(dynamo_polyfills.apply)
        switches = (dynamo_polyfills.revert, dynamo_polyfills.apply)
        turns = [{switch: seconds(switch) for switch in switches[:: (-1) ** turn]} for turn in range(pairs)]
    samples = [[turn[switch] for switch in switches] for turn in turns]
    stock, patched = map(statistics.median, zip(*samples, strict=True))
    ratio = statistics.median(after / before for before, after in samples)
    print(f"| {backend} | {stock:.2f} | {patched:.2f} | {ratio:.3f} |", flush=True)


def main() -> None:
    startup()
    print("\nCompiling a decoder that needs no patch\n")
    print("| backend | stock, CPU s | patched | ratio |\n|---|---|---|---|")
    compile_time("inductor", 8)
    compile_time("eager", 20)
    build = functools.partial(functools.partial, step, options={"fullgraph": True})
    variants = {
        "stock": Variant(build()),
        "stock again, which shows the noise": Variant(build()),
        "patched": Variant(build(), patched=True),
        "patched, reading `os.getenv` and a cached function": Variant(
            build(hook=consult_settings), patched=True
        ),
    }
    report("Calling it: 12 layers, width 64, 1 token", race(variants, rounds=201), "stock")


if __name__ == "__main__":
    main()
