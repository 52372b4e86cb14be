"""PEFT garbles the keys of some layers as it loads an adapter. An exported adapter loads whole all the same."""

import peft
import pytest
import torch
from benchmarks.architectures import shrinking
from safetensors.torch import load_file

from optforge.models.lora_targets import with_default_targets
from optforge.models.tokenizer import load_tokenizer
from tests.helpers import good_job, job

TOKENS = torch.arange(40, 64)[None]


def saved_by_peft(folder, model_type, targets):
    shrinking.shrunk_model(model_type).save_pretrained(folder / "base")
    load_tokenizer(None).save(folder / "base")
    base = shrinking.auto_class(model_type).from_pretrained(folder / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    model.save_pretrained(folder / "theirs")
    return model.eval()


@pytest.mark.parametrize(
    "model_type",
    ["laguna", *(pytest.param(each, marks=pytest.mark.thorough) for each in ("unlimited_ocr", "mistral_large4"))],
)
def test_an_adapter_that_peft_would_garble_is_read_and_exported_whole(model_type, tmp_path):
    targets = ["o_proj"] if model_type == "unlimited_ocr" else r".*(o_proj|shared_experts\.up_proj)"
    wanted = saved_by_peft(tmp_path, model_type, targets)
    export = good_job(tmp_path / "job", "task=export", "model=hf", f"model.name={tmp_path / 'theirs'}")["export"]

    ours = load_file(f"{export['adapter']}/adapter_model.safetensors")
    assert set(ours) != set(load_file(tmp_path / "theirs" / "adapter_model.safetensors"))
    base = shrinking.auto_class(model_type).from_pretrained(tmp_path / "base")
    loaded = peft.PeftModel.from_pretrained(base, export["adapter"])
    torch.testing.assert_close(loaded(input_ids=TOKENS).logits, wanted(input_ids=TOKENS).logits)


def test_a_layer_that_no_key_reaches_is_no_default_target():
    model = shrinking.shrunk_model("inkling2_text")
    assert any(name.endswith("sconv.weight_proj") for name, _ in model.named_modules())
    targets = with_default_targets(model, {"r": 8}, train_vision=False, reads_base=False)["target_modules"]
    assert "k_proj.linear" in targets
    assert not any(target.endswith("weight_proj") for target in targets)


@pytest.mark.thorough
def test_an_adapter_on_a_layer_that_no_key_reaches_is_not_exported(tmp_path):
    shrinking.shrunk_model("inkling2_text").save_pretrained(tmp_path / "base")
    load_tokenizer(None).save(tmp_path / "base")
    model = ("model=hf", f"model.name={tmp_path / 'base'}", "model.lora={r:4,target_modules:[weight_proj]}")
    good_job(tmp_path / "run", *model, "steps=1", "batch_size=1", "seq_len=16", "save.every=1")
    results = job(tmp_path / "job", "task=export", f"model.weights={tmp_path / 'run'}")
    assert results["status"] == "refused"
    assert "export.merge=true" in results["reason"]
