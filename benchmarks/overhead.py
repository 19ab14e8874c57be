"""What the package costs a process that does not need it."""

import functools
import json
import os
import statistics
import subprocess
import sys

from .decoder import step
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


def main() -> None:
    startup()
    build = functools.partial(step, options={"fullgraph": True})
    timings = race({"stock": Variant(build), "patched": Variant(build, patched=True)}, rounds=201)
    report("A decoder that needs no patch: 12 layers, width 64, 1 token", timings, "stock")


if __name__ == "__main__":
    main()
