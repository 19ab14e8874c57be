"""Imported once by the process that forks the probes, so that each starts from a warm and unpatched torch."""

import os
import warnings

from .. import registry

os.environ["OMP_NUM_THREADS"] = os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = (
    "1"  # Threads do not survive a fork.
)
warnings.simplefilter("ignore")
registry.revert()


def _warm_up() -> None:
    import torch

    # A compile would start CUDA, which cannot be used again after a fork.
    if torch.backends.cuda.is_built() and torch.cuda.device_count():
        import torch._dynamo.backends.debugging
    else:
        torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(1))
        torch._dynamo.reset()


_warm_up()
