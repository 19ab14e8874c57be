"""One file a gap: `sdpa/params.py` defines the patch `sdpa.params`. Names that start with `_` are support."""

# Every module that some patch waits for. They are listed here so that `import torch` loads no patch file.
TARGETS = (
    "torch._dynamo",
    "torch._functorch._aot_autograd.autograd_cache",
    "torch._inductor.codecache",
    "torch._inductor.compile_fx",
    "torch.export._trace",
    "torch.nn.attention.bias",
    "torch.nn.attention.flex_attention",
)
