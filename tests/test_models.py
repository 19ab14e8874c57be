"""Tiny random-weight transformers models, unmodified, compiled whole and compared with eager."""

import json

import pytest
import torch

from dynamo_polyfills.probing import assert_same

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.torch("2.11-2.16")

SIZES = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
SEQ2SEQ = {"vocab_size": 64, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
MODELS = {
    "logging with labels": ("gpt2", {"vocab_size": 64, "n_embd": 16, "n_layer": 1, "n_head": 2}, {}),
    "a lock and hooks": ("llama", SIZES, {"output_hidden_states": True}),
    "a branch that changes the module": (
        "llama",
        SIZES
        | {
            "max_position_embeddings": 6,
            "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4},
        },
        {},
    ),
    "a loop over experts": (
        "mixtral",
        SIZES | {"num_local_experts": 3, "experts_implementation": "eager"},
        {},
    ),
    "layer drop with dropout and a cache": (
        "bart",
        SEQ2SEQ | {"decoder_layerdrop": 0.5},
        {"use_cache": True},
    ),
    "gradient checkpointing": ("llama", SIZES | {"attention_dropout": 0.1}, {"checkpointing": True}),
}


@pytest.mark.parametrize("kind, sizes, options", MODELS.values(), ids=MODELS)
def test_a_training_step_matches_eager(kind, sizes, options):
    def steps(wrap):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(kind, **sizes)
        )
        given = {"use_cache": False, **options}
        if given.pop("checkpointing", False):
            model.gradient_checkpointing_enable()
        call, seen = wrap(model.train()), []
        for _ in range(2):
            ids = torch.randint(4, 64, (2, 8))
            model.zero_grad()
            output = call(input_ids=ids, labels=ids, **given)
            output.loss.backward()
            seen.append((output.loss, output.hidden_states, [p.grad for p in model.parameters()]))
        return seen

    assert_same(
        steps(lambda model: torch.compile(model, fullgraph=True, backend="eager")), steps(lambda model: model)
    )


def test_a_model_that_stock_compiles_keeps_its_graph(revert):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model("llama", **SIZES))

    def graphs():
        found = []
        compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: found.append(g.code) or g)
        compiled(torch.ones(1, 4, dtype=torch.long), use_cache=False)
        return found

    patched = graphs()
    revert()
    assert graphs() == patched != []


def test_explain_on_a_script(python, tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch, transformers\n"
        "model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2))\n"
        "ids = torch.ones(1, 4, dtype=torch.long)\n"
        "print(torch.compile(model, backend='eager')(ids, labels=ids).logits.shape)\n"
    )
    command = ("-m", "dynamo_polyfills", "explain", "--json", "--output", "report.json", "train.py")
    assert python(None, *command).stdout == "torch.Size([1, 4, 50257])\n"
    report = json.loads((tmp_path / "report.json").read_text())
    logged = [fired["file"] for fired in report["fired"] if fired["patch"] == "effects.logging"]
    assert any("transformers" in file for file in logged) and not report["graph_breaks"]
