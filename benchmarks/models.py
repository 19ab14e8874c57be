"""Unmodified transformers models with Inductor, checked against eager and timed beside it and stock torch.

    python -m benchmarks.models [NAME ...]

Needs transformers, and downloads three small pretrained models.
"""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from .decoder import DEVICE
from .timing import Variant, race, report

Job = Callable[[], Any]


def tokens(*shape: int) -> torch.Tensor:
    return torch.randint(100, 1000, shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def gpt2() -> Any:
    # Without dropout, because Inductor draws other random numbers than eager.
    off = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **off)


def train(model: Any) -> Job:
    optimizer, ids = torch.optim.SGD(model.train().parameters(), lr=1e-4), tokens(2, 16)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def generate(model: Any) -> Job:
    ids = tokens(1, 8)
    options = {
        "cache_implementation": "static",
        "do_sample": False,
        "disable_compile": True,
        "pad_token_id": 0,
    }
    return lambda: model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, **options)


def forward(model: Any, **inputs: Callable[[], torch.Tensor]) -> Job:
    given = {name: make() for name, make in inputs.items()}
    return torch.no_grad()(lambda: model(**given).logits)


def checked_attention(module: Any, q: Any, k: Any, v: Any, mask: Any, scaling: float, **_: Any) -> Any:
    causal = mask is None and q.shape[2] > 1
    grouped = can_use_flash_attention(SDPAParams(q, k, v, mask, 0.0, causal, True))
    if not grouped:
        k, v = (t.repeat_interleave(module.num_key_value_groups, 1) for t in (k, v))
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scaling, enable_gqa=grouped)
    return out.transpose(1, 2).contiguous(), None


def llama() -> Any:
    transformers.AttentionInterface.register("checked", checked_attention)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 8, "vocab_size": 1000}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="checked")


DECODER_INPUT = {"decoder_input_ids": lambda: tokens(1, 4)}
JOBS = {
    "distilgpt2-train": (gpt2, train),
    "distilgpt2-generate": (gpt2, generate),
    "flan-t5-small": (
        lambda: transformers.AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small"),
        functools.partial(forward, input_ids=lambda: tokens(1, 16), **DECODER_INPUT),
    ),
    "whisper-tiny": (
        lambda: transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny"),
        functools.partial(forward, input_features=lambda: tokens(1, 80, 3000) / 1000, **DECODER_INPUT),
    ),
    "llama-checked-attention": (llama, functools.partial(forward, input_ids=lambda: tokens(1, 8))),
}


def build(name: str, options: dict[str, Any] | None) -> Job:
    """The job. Its first ten results are compared with those of an eager copy of the model."""
    transformers.logging.set_verbosity_error()
    load, job = JOBS[name]
    model = load().to(DEVICE).eval()
    if options is None:
        return job(model)
    reference = job(copy.deepcopy(model))
    wanted = [reference() for _ in range(10)]
    model.forward = torch.compile(model.forward, **options)
    step = job(model)

    def checked() -> None:
        result = step()
        if wanted:
            torch.testing.assert_close(result, wanted.pop(0), rtol=1e-3, atol=1e-3)

    return checked


def main() -> None:
    for name in sys.argv[1:] or JOBS:
        variants = {
            "eager": Variant(functools.partial(build, name, None)),
            "stock": Variant(functools.partial(build, name, {})),
            "patched": Variant(functools.partial(build, name, {"fullgraph": True}), patched=True),
        }
        report(name, race(variants, rounds=9), "stock")


if __name__ == "__main__":
    main()
