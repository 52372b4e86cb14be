"""Where LoRA's adapters go by default, and that PEFT builds the same ones from their saved config."""

import re

import peft
import pytest
import torch
import transformers

from optforge.checkpoint.folder import draft_of, publish, read_manifest
from optforge.errors import RecipeError
from optforge.models.partial import add_lora
from tests import families
from tests.helpers import final_weights, good_job
from tests.tiny_pretrained import fine_tune, sums

TOKENS = torch.arange(24)[None]
IN_CI = ("llama4", "gpt_oss", "deepseek_v3", "gemma3")
NOT_A_PROJECTION = re.compile(r"router|\.gate$|shared_expert_gate|vis|projector|lm_head|per_layer_model_projection")


def ranks(model):
    """The rank of each adapter, by its layer's name or by that of its experts' weight."""
    found = {}
    for name, module in model.get_base_model().named_modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            weight = f".{module.parameter_name}" if hasattr(module, "parameter_name") else ""
            found[name.replace(".base_layer", "") + weight] = module.r["default"]
    return found


@pytest.mark.parametrize(
    "family", [name if name in IN_CI else pytest.param(name, marks=pytest.mark.thorough) for name in families.FAMILIES]
)
def test_every_projection_and_expert_learns_and_peft_loads_the_same(tmp_path, family):
    model = families.build(family)
    linear = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    stacked = [name for name, weight in model.named_parameters() if ".experts." in name and weight.ndim == 3]
    wanted = {name: 16 for name in linear if not NOT_A_PROJECTION.search(name)} | dict.fromkeys(stacked, 2)
    assert bool(stacked) == (family in families.MIXTURES)

    model = add_lora(model, {"r": 16, "lora_alpha": 32, "init_lora_weights": False}, "causal")
    assert ranks(model) == wanted
    assert {module.scaling["default"] for module in model.modules() if hasattr(module, "lora_A")} == {2}
    logits = model(input_ids=TOKENS).logits
    logits.square().mean().backward()
    assert all(weight.grad.any() for weight in model.parameters() if weight.requires_grad)

    model.save_pretrained(tmp_path, save_embedding_layers=False)
    loaded = peft.PeftModel.from_pretrained(families.build(family), tmp_path)
    assert ranks(loaded) == wanted
    torch.testing.assert_close(loaded(input_ids=TOKENS).logits, logits)


def test_a_tower_gets_adapters_only_when_it_trains():
    adapted = ranks(add_lora(families.build("qwen3_vl"), 4, "causal", train_vision=True))
    assert {"model.visual.blocks.0.attn.qkv", "model.visual.merger.linear_fc1"} <= set(adapted)


def test_a_state_space_layer_gets_none_that_its_kernel_would_pass_by():
    config = transformers.MambaConfig(vocab_size=32, hidden_size=16, num_hidden_layers=2)
    adapted = ranks(add_lora(transformers.MambaForCausalLM(config), 4, "causal"))
    assert set(adapted) == {"backbone.layers.0.mixer.in_proj", "backbone.layers.1.mixer.in_proj"}


@pytest.mark.parametrize(
    ("settings", "layers", "rank"),
    [({"expert_rank": 3}, "01", 3), ({"expert_rank": 0}, "", None), ({"layers_to_transform": [1]}, "1", 1)],
)
def test_the_experts_adapters_can_be_changed(tmp_path, settings, layers, rank):
    model = add_lora(families.build("qwen3_moe"), {"r": 4, **settings}, "causal")
    names = [f"model.layers.{layer}.mlp.experts.{name}" for layer in layers for name in ("gate_up_proj", "down_proj")]
    assert {name: each for name, each in ranks(model).items() if "mlp" in name} == dict.fromkeys(names, rank)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    assert ranks(peft.PeftModel.from_pretrained(families.build("qwen3_moe"), tmp_path)) == ranks(model)


def test_what_peft_cannot_adapt_is_said():
    with pytest.warns(UserWarning, match="routed experts with lora_dropout=0.1, so they get none"):
        model = add_lora(families.build("gpt_oss"), {"lora_dropout": 0.1}, "causal")
    assert all("self_attn" in name for name in ranks(model))
    with pytest.raises(RecipeError, match="Drop that or expert_rank"):
        add_lora(families.build("gpt_oss"), {"use_dora": True, "expert_rank": 2}, "causal")
    with pytest.raises(RecipeError, match="router, which is no plain linear layer"):
        add_lora(families.build("llama4"), {"target_modules": "all-linear"}, "causal")


def test_a_checkpoint_of_an_earlier_release_keeps_its_targets(tmp_path):
    settings = fine_tune(families.publish(tmp_path / "base", "qwen3_moe"), sums(tmp_path / "sums.jsonl"))
    saved = f"save.dir={tmp_path / 'saved'}"
    first = good_job(tmp_path / "first", *settings, saved, "steps=1", "model.lora={r:4,target_modules:all-linear}")
    # That release trained these adapters when it was given only a rank.
    folder = tmp_path / "saved" / "step-00000001"
    manifest = read_manifest(folder)
    notes = manifest["notes"]
    del notes["lora_targets"], notes["config"]["model"]["lora"]["target_modules"]
    del notes["model_settings"]["lora"]["target_modules"]
    folder.rename(draft_of(folder))
    publish(folder, manifest)

    for steps in (2, 3):
        resumed = good_job(tmp_path / str(steps), "resume=auto", saved, f"steps={steps}")
        assert resumed["metrics"]["trainable_parameters"] == first["metrics"]["trainable_parameters"]
    assert any("mlp.gate.lora_A" in name for name in final_weights(resumed))
