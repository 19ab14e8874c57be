"""Two ranks under torchrun train a model that uses patched features, and take different branches."""

import json
import socket

import pytest

TRAINING = """
import json, logging, pathlib, sys, torch
import torch.distributed as dist
from torch import nn
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel

log = logging.getLogger("training")

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        # Large enough to fill a gradient bucket, at which Dynamo splits the graph for DDP.
        self.mix = nn.Sequential(nn.Linear(8, 40_000), nn.Linear(40_000, 8))

    def forward(self, x, sign):
        log.debug("block input %s", x.shape)
        q = self.mix(x)
        with sdpa_kernel(SDPBackend.MATH):
            if not can_use_flash_attention(SDPAParams(q, q, q, None, 0.0, True, False)):
                q = nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
        if sign.sum() > 0:
            return q @ q.mT @ x
        return x - q

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x, sign):
        for block in self.blocks:
            x = block(x, sign)
        return x.square().mean()

def train(kind, compiled):
    torch.manual_seed(0)
    model = Model()
    if kind == "fsdp":
        from torch.distributed.fsdp import fully_shard
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
        for block in model.blocks:
            if compiled:
                block.forward = torch.compile(block.forward, fullgraph=True, backend="aot_eager")
            fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh)
    else:
        model = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=1e-4), []
    torch.manual_seed(dist.get_rank())
    for step in range(4):
        loss = model(torch.randn(1, 2, 4, 8) / 2, torch.tensor([(-1.0) ** (step + dist.get_rank())]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses

dist.init_process_group("gloo")
found = {kind: [train(kind, False), train(kind, True)] for kind in ("ddp", "fsdp")}
pathlib.Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(found))
dist.destroy_process_group()
"""


@pytest.mark.torch("2.10-2.16")
def test_losses_match_eager_with_ddp_and_fsdp(python, tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    python(
        None, *launch, f"--master-port={port}", "train.py", GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES=""
    )
    for rank in (0, 1):
        for eager, compiled in json.loads((tmp_path / f"rank{rank}.json").read_text()).values():
            assert compiled == pytest.approx(eager, rel=1e-4)
