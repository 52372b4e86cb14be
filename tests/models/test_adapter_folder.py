"""A PEFT adapter's folder as `model.name`: it is trained on, resumed and exported, whichever tool has saved it."""

import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests import families
from tests.helpers import good_job, job
from tests.tiny_pretrained import edit_json, fine_tune, sums

TOKENS = torch.arange(24)[None]
PLAIN_SGD = ("optimizer=sgd", "optimizer.lr=0.1", "schedule=constant", "schedule.warmup=0", "batch_size=2")


def save_with_peft(tmp_path, family, auto_class=None, rows=None, **settings):
    """Saves an adapter that has an effect, as another tool would, and returns the model with it."""
    base = families.publish(tmp_path / "base", family)
    model = (auto_class or families.auto_class(family)).from_pretrained(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    usual = {"r": 4, "lora_alpha": 3, "target_modules": ["q_proj", "up_proj"], "task_type": "CAUSAL_LM"}
    model = peft.get_peft_model(model, peft.LoraConfig(**usual | settings))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(0.05 * torch.randn_like(weight))
    model.save_pretrained(tmp_path / "theirs", save_embedding_layers=bool(rows))
    return model.eval()


def on(tmp_path, folder="theirs"):
    return (*fine_tune(tmp_path / folder, sums(tmp_path / "sums.jsonl", count=4, longest=2)), "data.val_fraction=0")


def exported(tmp_path, name, *overrides):
    return good_job(tmp_path / name, "task=export", *overrides)["export"]


def assert_same_logits(model, wanted):
    torch.testing.assert_close(model(input_ids=TOKENS).logits, wanted(input_ids=TOKENS).logits, atol=1e-4, rtol=1e-4)


def test_an_adapter_trains_on_resumes_and_exports(tmp_path):
    save_with_peft(tmp_path, "llama")
    start = load_file(tmp_path / "theirs" / "adapter_model.safetensors")

    def weights(name, checkpoint):
        folder = exported(tmp_path, f"{name}-export", f"model.weights={tmp_path / checkpoint}")["adapter"]
        return load_file(f"{folder}/adapter_model.safetensors")

    good_job(tmp_path / "both", *on(tmp_path), *PLAIN_SGD, "steps=2")
    after_two = weights("both", "both")
    assert set(after_two) == set(start)
    assert all(0 < (after_two[key] - start[key]).norm() < 0.5 * start[key].norm() for key in start)

    good_job(tmp_path / "first", *on(tmp_path), *PLAIN_SGD, "steps=1")
    good_job(tmp_path / "second", f"resume={tmp_path / 'first'}", "steps=2")
    torch.testing.assert_close(weights("second", "second"), after_two, atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"modules_to_save": ["lm_head"]}),
        ("qwen3_5", {"auto_class": transformers.AutoModelForCausalLM}),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [
                ("qwen3", {"modules_to_save": ["lm_head", "embed_tokens"], "ensure_weight_tying": True}),
                ("qwen3", {"rows": 330}),
                ("llama", {"rows": 330, "modules_to_save": ["lm_head", "embed_tokens"]}),
                ("qwen3_moe", {"target_modules": "all-linear"}),
                ("gemma3", {"use_rslora": True, "rank_pattern": {"up_proj": 2}}),
                ("glm4_moe", {"target_modules": ["q_proj"], "bias": "lora_only", "lora_bias": True}),
                ("llama", {"use_dora": True}),
                ("qwen3", {"trainable_token_indices": [3, 5]}),
            ]
        ),
    ],
)
def test_another_tools_adapter_is_the_same_model_here(tmp_path, family, settings):
    theirs = save_with_peft(tmp_path, family, **settings)
    auto_class = families.auto_class(family)
    at_once = exported(tmp_path, "at-once", "model=hf", f"model.name={tmp_path / 'theirs'}", "export.merge=true")
    assert_same_logits(auto_class.from_pretrained(at_once["pretrained"]), theirs)

    # At a rate of zero, a training has to give back what it began with.
    quantization = [] if {"use_dora", "trainable_token_indices"} & set(settings) else ["quantization=nf4"]
    good_job(tmp_path / "train", *on(tmp_path), *quantization, "optimizer.lr=0", "steps=1", "batch_size=2")
    paths = exported(tmp_path, "ours", f"model.weights={tmp_path / 'train'}")
    base = auto_class.from_pretrained(paths.get("base", tmp_path / "base"))
    assert_same_logits(peft.PeftModel.from_pretrained(base, paths["adapter"]), theirs)


@pytest.mark.thorough
def test_our_own_export_trains_on_after_it_has_moved(tmp_path):
    families.publish(tmp_path / "base", "qwen3_moe")
    validation = f"data.val_path={tmp_path / 'sums.jsonl'}"
    training = ("model.lora=8", "quantization=nf4", "optimizer.lr=0.01", "steps=2", "batch_size=2")
    trained = good_job(tmp_path / "train", *on(tmp_path, "base")[:-1], validation, *training)
    exported(tmp_path, "out", f"model.weights={tmp_path / 'train'}", "export.base=trained")
    shutil.move(tmp_path / "out" / "export", tmp_path / "moved")
    again = good_job(tmp_path / "again", *on(tmp_path, "moved/adapter")[:-1], validation, "optimizer.lr=0", "steps=1")
    assert again["metrics"]["trainable_parameters"] == trained["metrics"]["trainable_parameters"]
    assert again["metrics"]["val_loss"] == pytest.approx(trained["metrics"]["val_loss"], rel=1e-5)


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    save_with_peft(tmp_path, "llama")
    config = tmp_path / "theirs" / "adapter_config.json"
    file = tmp_path / "theirs" / "adapter_model.safetensors"
    tensors = load_file(file)

    def reason(*overrides):
        return job(tmp_path / "refused", *on(tmp_path), "steps=1", *overrides)["reason"]

    assert "has r=4, and model.lora has r=8" in reason("model.lora=8")
    other = families.publish(tmp_path / "other", "llama", intermediate_size=64)
    assert "does not fit this model" in reason(f"model.name={other}", f"model.adapter={file.parent}")
    save_file({key: value for key, value in tensors.items() if "up_proj" not in key}, file)
    assert "lacks base_model.model.model.layers.0.mlp.up_proj" in reason()
    save_file(tensors, file)
    edit_json(config, target_modules=["q_proj"])
    assert "up_proj.lora_A.weight, and this model not" in reason()
    edit_json(config, base_model_name_or_path="/elsewhere/base")
    assert "model.name=BASE model.adapter=" in reason()
    edit_json(config, peft_type="IA3")
    assert "only LoRA" in reason()
