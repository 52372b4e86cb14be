"""An export is the model that was trained, for older readers too, and a quantized source is read whole or refused."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.data_helpers import SMOL, written
from tests.helpers import good_job, job
from tests.tiny_pretrained import edit_json, fine_tune, publish, sums

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
TOKENS = torch.arange(40)[None]


def exported(tmp_path, base, *overrides, export=()):
    trained = good_job(tmp_path / "train", *fine_tune(base, sums(tmp_path / "sums.jsonl")), "steps=2", *overrides)
    weights = f"model.weights={trained['checkpoints']['last']}"
    good_job(tmp_path / "export", "task=export", weights, f"export.dir={tmp_path / 'out'}", *export)
    return tmp_path / "out", weights


def test_an_export_keeps_the_files_and_keys_of_its_source(tmp_path):
    base = publish(tmp_path / "base")
    older_keys = {"rope_theta": 5e5, "rope_scaling": LLAMA3, "torch_dtype": "float32", "for_a_server": [1]}
    edit_json(base / "config.json", rope_parameters=..., dtype=..., **older_keys)
    kept = ("LICENSE", "USE_POLICY.md", "preprocessor_config.json", "added_tokens.json")
    for name in (*kept, "README.md", "model.gguf", "onnx/model.onnx", "trainer_state.json"):
        written(base / name, "{}")
    folder = exported(tmp_path, base, export=["export.dtype=bf16"])[0] / "pretrained"

    config = json.loads((folder / "config.json").read_text())
    assert {key: config[key] for key in older_keys} == older_keys | {"torch_dtype": "bfloat16"}
    assert transformers.AutoConfig.from_pretrained(folder).rope_parameters == LLAMA3 | {"rope_theta": 5e5}
    names = {file.name for file in folder.iterdir()}
    assert names >= set(kept) and not names & {"README.md", "model.gguf", "onnx", "trainer_state.json"}


def test_a_key_that_the_job_changed_is_changed_for_older_readers_too(tmp_path):
    base = publish(tmp_path / "base")
    edit_json(base / "config.json", rope_parameters=..., rope_theta=5e5, rope_scaling=LLAMA3)
    folder, _ = exported(tmp_path, base, "+model.config.rope_parameters={rope_type:default,rope_theta:77.0}")
    config = json.loads((folder / "pretrained" / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"], config["rope_parameters"]["rope_theta"]) == (77, None, 77)


@pytest.mark.thorough
def test_a_hub_model_keeps_its_keys(tmp_path):
    folder, _ = exported(tmp_path, SMOL, "model.lora=2", "batch_size=1", export=["export.merge=true"])
    assert json.loads((folder / "pretrained" / "config.json").read_text())["rope_theta"] == 100000


@pytest.mark.parametrize("choice", ["published", "trained"])
def test_a_qlora_adapter_is_portable_and_names_the_base_that_was_chosen(tmp_path, monkeypatch, choice):
    monkeypatch.chdir(tmp_path)
    base = publish(tmp_path / "base")
    folder, weights = exported(tmp_path, base, "model.lora=4", "quantization=nf4", export=[f"export.base={choice}"])
    settings = json.loads((folder / "adapter" / "adapter_config.json").read_text())
    assert settings["task_type"] == "CAUSAL_LM"
    assert settings["base_model_name_or_path"] == {"published": "base", "trained": "out/base"}[choice]
    assert (folder / "base").exists() == (choice == "trained")
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in folder.rglob("*") if file.is_file())

    good_job(
        tmp_path / "merge", "task=export", weights, "export.dir=merged", "export.merge=true", f"export.base={choice}"
    )
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged/pretrained")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("out/adapter")
    torch.testing.assert_close(merged(TOKENS).logits, adapted(TOKENS).logits, atol=1e-5, rtol=0)
    name = "model.layers.0.mlp.up_proj"
    under_adapter = adapted.get_base_model().get_submodule(name).base_layer.weight
    assert torch.equal(under_adapter, load_file(base / "model.safetensors")[f"{name}.weight"]) == (
        choice == "published"
    )


def in_fp8(base, is_declared=True):
    """Rewrites it as DeepSeek and Qwen publish theirs, with a scale for each block."""
    weights = load_file(base / "model.safetensors")
    for name in [name for name in weights if name.endswith("proj.weight")]:
        scale = weights[name].abs().max() / 448
        weights[name] = (weights[name] / scale).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = scale.expand(2, 2).clone()
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    if is_declared:
        settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
        edit_json(base / "config.json", quantization_config=settings)
    return base


def test_an_fp8_source_is_read_with_its_scales_or_refused(tmp_path):
    data = sums(tmp_path / "sums.jsonl")

    def first_step(name, base, *overrides):
        return job(tmp_path / name, *fine_tune(base, data), "model.lora=4", "steps=1", *overrides)

    expected = first_step("a", publish(tmp_path / "plain", initializer_range=0.1))["metrics"]["loss"]
    base = in_fp8(publish(tmp_path / "fp8", initializer_range=0.1))
    assert first_step("b", base)["metrics"]["loss"] == pytest.approx(expected, rel=0.01)
    assert first_step("c", base, "quantization=nf4")["metrics"]["loss"] == pytest.approx(expected, rel=0.02)

    undeclared = in_fp8(publish(tmp_path / "undeclared"), is_declared=False)
    assert "with its scales" in first_step("e", undeclared)["reason"]
    assert "with its scales" in first_step("f", undeclared, "quantization=nf4")["reason"]
