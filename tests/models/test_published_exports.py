"""An export is its source's class in its source's files, written once and one weight at a time."""

import json
import shutil
import weakref

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from optforge.checkpoint import safetensors_writer
from optforge.checkpoint.safetensors_writer import TensorGroup, TensorSpec
from optforge.tasks import export as export_task
from tests import families, quantized_files
from tests.helpers import good_job, job
from tests.tiny_pretrained import fine_tune, sums

TOKENS = torch.arange(24)[None]
IN_CI = ("qwen3_5_moe", "mistral3")
MTP = {"mtp.fc.weight": torch.arange(12.0).view(3, 4)}
PROCESSOR = '{"image_processor_type": "Qwen2VLImageProcessor"}'


def publish_with_mtp(folder, family):
    families.publish(folder, family)
    save_file(load_file(folder / "model.safetensors") | MTP, folder / "model.safetensors", {"format": "pt"})
    (folder / "preprocessor_config.json").write_text(PROCESSOR)
    return folder


def train(tmp_path, base, *overrides):
    settings = fine_tune(base, sums(tmp_path / "sums.jsonl", count=4, longest=2))
    rate = ("optimizer.lr=0.01", "schedule.warmup=0")
    good_job(tmp_path / "train", *settings, *rate, "steps=1", "batch_size=2", "data.val_fraction=0", *overrides)


def export(tmp_path, name, *overrides):
    good_job(tmp_path / name, "task=export", f"model.weights={tmp_path / 'train'}", *overrides)
    return tmp_path / name / "export"


def load(family, folder):
    model, report = families.auto_class(family).from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"]
    return model


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits


def check_adapter_and_merge(tmp_path, base, family):
    """Both change the published class in the same way, and the merged model has all that its source has."""
    published = load(family, base)
    before = logits(published)
    adapter = export(tmp_path, "adapter") / "adapter"
    adapted = peft.PeftModel.from_pretrained(published, adapter)
    assert all(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)
    wanted = logits(adapted)
    assert not torch.allclose(wanted, before, atol=1e-3)

    task_type = json.loads((adapter / "adapter_config.json").read_text())["task_type"]
    auto_class = peft.AutoPeftModelForCausalLM if task_type else peft.AutoPeftModel
    torch.testing.assert_close(logits(auto_class.from_pretrained(adapter)), wanted)

    folder = export(tmp_path, "merged", "export.merge=true")
    merged = load(family, folder / "pretrained")
    assert merged.config.architectures == published.config.architectures
    torch.testing.assert_close(logits(merged), wanted, atol=1e-4, rtol=1e-4)
    [file] = [file for file in folder.rglob("*.safetensors") if not file.is_symlink()]
    source = load_file(base / "model.safetensors")
    written = load_file(file)
    assert {key: each.shape for key, each in written.items()} == {key: each.shape for key, each in source.items()}
    assert all(torch.equal(written[key], source[key]) for key in source if "vis" in key or key in MTP)
    assert (file.parent / "preprocessor_config.json").read_text() == PROCESSOR


@pytest.mark.parametrize(
    "family", [name if name in IN_CI else pytest.param(name, marks=pytest.mark.thorough) for name in families.FAMILIES]
)
def test_qlora_exports_for_the_published_class(tmp_path, monkeypatch, capsys, family):
    base = publish_with_mtp(tmp_path / "base", family)
    train(tmp_path, base, "model.lora=8", "quantization=nf4")
    export_full = export_task.export_full

    def export_from_meta(bundle, *arguments):
        written = export_full(bundle, *arguments)
        assert all(weight.is_meta for weight in bundle.model.parameters())
        return written

    monkeypatch.setattr(export_task, "export_full", export_from_meta)
    check_adapter_and_merge(tmp_path, base, family)
    assert f"vllm serve {tmp_path}/merged/export/pretrained" in capsys.readouterr().out


@pytest.mark.thorough
def test_a_text_only_class_exports_as_the_published_one(tmp_path):
    base = publish_with_mtp(tmp_path / "base", "qwen3_5")
    train(tmp_path, base, "model.lora=8", "model.auto_class=AutoModelForCausalLM")
    check_adapter_and_merge(tmp_path, base, "qwen3_5")


@pytest.mark.parametrize(
    "stored_as",
    [
        name if name == "nf4_double" else pytest.param(name, marks=pytest.mark.thorough)
        for name in quantized_files.FORMATS
    ],
)
def test_a_quantized_source_is_merged_as_its_dequantized_weights(tmp_path, stored_as):
    base = quantized_files.publish_quantized(tmp_path / "base", stored_as)
    plain = quantized_files.publish_dequantized(tmp_path / "plain", stored_as, base)
    train(tmp_path, base, "model.lora=8", "quantization=nf4")
    adapter = export(tmp_path, "adapter")
    assert not (adapter / "base").exists()
    folder = export(tmp_path, "merged", "export.merge=true", "export.dtype=fp32") / "pretrained"
    assert "quantization_config" not in (folder / "config.json").read_text()
    keys = set(load_file(folder / "model.safetensors"))
    assert all(key.endswith(("weight", "bias", "sinks", "_proj")) for key in keys)  # No scale is left.

    auto_class = families.auto_class(stored_as.partition("_")[0])
    published = auto_class.from_pretrained(plain, dtype=torch.float32)
    before = logits(published)
    wanted = logits(peft.PeftModel.from_pretrained(published, adapter / "adapter"))
    assert not torch.allclose(wanted, before, atol=1e-3)
    merged = auto_class.from_pretrained(folder)
    torch.testing.assert_close(logits(merged), wanted, atol=1e-4, rtol=1e-4)


def test_a_full_fine_tune_keeps_what_it_does_not_hold_but_not_the_layers_that_it_drops(tmp_path):
    base = publish_with_mtp(tmp_path / "base", "llama")
    train(tmp_path, base, "+model.config.num_hidden_layers=1")
    folder = export(tmp_path, "out", "export.state_dict=false")
    assert not (folder / "model.safetensors").exists()
    kept = {key for key in load_file(base / "model.safetensors") if ".layers.1." not in key}
    assert set(load_file(folder / "pretrained" / "model.safetensors")) == kept


def test_the_state_dict_is_a_link_where_it_is_the_same_file(tmp_path):
    train(tmp_path, families.publish(tmp_path / "base", "llama"))
    moved = shutil.move(export(tmp_path, "out"), tmp_path / "moved")
    assert (moved / "model.safetensors").is_symlink()
    families.build("llama").load_state_dict(load_file(moved / "model.safetensors"), strict=True)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize("saved", ["lm_head", pytest.param("embed_tokens", marks=pytest.mark.thorough)])
def test_a_trained_copy_of_a_tied_weight_under_qlora(tmp_path, saved):
    base = families.publish(tmp_path / "base", "qwen3")
    train(tmp_path, base, f"model.lora={{r:2,modules_to_save:[{saved}]}}", "quantization=nf4")
    folder = export(tmp_path, "adapter", "export.base=trained")
    embedding = load("qwen3", base).lm_head.weight
    exported_base = load("qwen3", folder / "base")
    assert exported_base.lm_head.weight is exported_base.get_input_embeddings().weight
    assert torch.equal(exported_base.lm_head.weight, embedding)

    merged = load("qwen3", export(tmp_path, "merged", "export.base=trained", "export.merge=true") / "pretrained")
    assert not merged.config.tie_word_embeddings
    tables = {"lm_head": merged.lm_head.weight, "embed_tokens": merged.get_input_embeddings().weight}
    assert 0 < (tables.pop(saved) - embedding).abs().max() < 0.011  # Adam's first step is the rate.
    assert torch.equal(*tables.values(), embedding)
    adapted = peft.PeftModel.from_pretrained(exported_base, folder / "adapter")
    torch.testing.assert_close(logits(merged), logits(adapted), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("merge", ["true", pytest.param("false", marks=pytest.mark.thorough)])
def test_a_base_that_has_changed_is_refused(tmp_path, merge):
    base = families.publish(tmp_path / "base", "llama")
    train(tmp_path, base, "model.lora=2", "quantization=nf4")
    weights = load_file(base / "model.safetensors")
    weights["model.layers.1.mlp.down_proj.weight"][-1, -1] += 1
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    refused = job(tmp_path / "out", "task=export", f"model.weights={tmp_path / 'train'}", f"export.merge={merge}")
    assert "down_proj.base_layer.weight differs" in refused["reason"]
    assert not (tmp_path / "out" / "export").exists()


def test_the_writer_holds_one_group_at_a_time_and_shards_as_transformers_does(tmp_path, monkeypatch):
    model = families.build("llama")
    model.model.norm.bfloat16()
    state = model.state_dict()
    alive = weakref.WeakValueDictionary()

    def group(key):
        def make():
            assert not alive
            alive[key] = tensor = state[key].clone()
            return {key: tensor}

        return TensorGroup({key: TensorSpec(tuple(state[key].shape), state[key].dtype)}, make)

    monkeypatch.setattr(safetensors_writer, "SHARD_BYTES", 200_000)
    safetensors_writer.write_model_files([group(key) for key in state], tmp_path)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    model.config.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    torch.testing.assert_close(loaded.state_dict(), model.float().state_dict(), atol=0, rtol=0)
