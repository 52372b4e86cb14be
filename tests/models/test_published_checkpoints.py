"""Jobs on checkpoints as they are published: multimodal, renamed, merged or quantized, and with no further setting."""

import json
import shutil

import pytest
import torch
import transformers

from optforge.models.build import build_model
from optforge.models.tokenizer import load_tokenizer
from optforge.recipe.settings import ModelSettings
from optforge.techniques.huggingface import text_decoder, tower_weights
from tests import families, image_families
from tests.helpers import ROOT, final_weights, good_job, in_ci, job
from tests.quantized_files import FORMATS, publish_dequantized, publish_quantized
from tests.tiny_pretrained import TEMPLATE, fine_tune, sums

OLDER = ROOT / "tests/fixtures/multimodal_jobs"
SHORT = ("steps=2", "batch_size=2", "optimizer=sgd", "optimizer.lr=0.01", "clip_norm=null", "schedule=constant")


def publish_with_towers(folder, name):
    image_families.build(name).save_pretrained(folder)
    load_tokenizer(None).with_template(TEMPLATE).save(folder)
    return folder


def trained(folder, base, *overrides):
    return good_job(folder, *fine_tune(base, sums(folder.parent / "sums.jsonl", 12, 4)), *SHORT, *overrides)


def exported(folder, results, *overrides):
    paths = good_job(folder, "task=export", f"model.weights={results['checkpoints']['last']}", *overrides)["export"]
    return paths["pretrained"]


@pytest.mark.parametrize("name", in_ci(image_families.IMAGE_FAMILIES, "llava"))
def test_a_multimodal_model_learns_a_text_as_in_a_plain_loop(tmp_path, name):
    base = publish_with_towers(tmp_path / "base", name)
    text = "A tower that sees no image stays as it is."
    (tmp_path / "same.jsonl").write_text((json.dumps({"prompt": text[:7], "answer": text[7:]}) + "\n") * 12)
    results = good_job(tmp_path / "job", *fine_tune(base, tmp_path / "same.jsonl"), *SHORT)

    model = transformers.AutoModelForImageTextToText.from_pretrained(base).train()
    prompt = f"user: {text[:7]}~assistant: ".encode()
    tokens = torch.tensor([[*prompt, *f"{text[7:]}~".encode()]])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        logits = model(input_ids=tokens[:, :-1], use_cache=False).logits
        torch.nn.functional.cross_entropy(logits[0, len(prompt) - 1 :], tokens[0, len(prompt) :]).backward()
        optimizer.step()
        optimizer.zero_grad()

    weights = final_weights(results)
    towers = tower_weights(model)
    expected = {key: weight for key, weight in model.named_parameters() if weight not in towers}
    assert towers and not any(key in weights for key, weight in model.named_parameters() if weight in towers)
    torch.testing.assert_close({key: weights[key] for key in expected}, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", families.FAMILIES)
def test_the_text_decoder_has_the_blocks_and_neither_the_head_nor_a_tower(name):
    with torch.device("meta"):
        model = families.auto_class(name).from_config(families.tiny_config(name))
    decoder = text_decoder(model)
    assert len(decoder.layers) == model.config.get_text_config().num_hidden_layers
    assert model.get_output_embeddings() not in decoder.modules()
    assert not tower_weights(model) & set(decoder.parameters())


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.parametrize("train_vision", [False, True])
def test_towers_train_only_on_request(tmp_path, lora, train_vision):
    base = families.publish(tmp_path, "gemma3")
    model = build_model(ModelSettings("hf", str(base), lora=lora, train_vision=train_vision)).model
    trainable = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert any("vision_tower" in name for name in trainable) == train_vision
    assert any("language_model" in name for name in trainable)


def test_whisper_is_refused_because_it_reads_audio(tmp_path):
    transformers.WhisperConfig(architectures=["WhisperForConditionalGeneration"]).save_pretrained(tmp_path / "base")
    for head in ("auto", "seq2seq"):
        results = job(tmp_path / head, "model=hf", f"model.name={tmp_path / 'base'}", f"model.head={head}")
        assert results["status"] == "refused"
        assert "reads or writes audio" in results["reason"]


def test_a_diffusion_model_is_refused_because_it_predicts_no_next_token(tmp_path):
    config = transformers.DiffusionGemmaConfig(architectures=["DiffusionGemmaForBlockDiffusion"])
    config.save_pretrained(tmp_path / "base")
    results = job(tmp_path / "job", "model=hf", f"model.name={tmp_path / 'base'}")
    assert results["status"] == "refused"
    assert "not for the next token" in results["reason"]


@pytest.mark.parametrize("name", in_ci(["qwen3_moe", "gemma3", "qwen3_5", "llama4", "deepseek_v3"]))
def test_qlora_block_by_block_trains_as_on_the_whole_model(tmp_path, name):
    base = families.publish(tmp_path / "base", name, torch.bfloat16)
    by_block = trained(tmp_path / "by_block", base, "model.lora=2", "quantization=nf4")
    whole = trained(tmp_path / "whole", base, "model.lora=2", "quantization=nf4", "model.meta=false")
    torch.testing.assert_close(final_weights(by_block), final_weights(whole), atol=0, rtol=0)


WAYS = {"lora": ["model.lora=2"], "qlora": ["model.lora=2", "quantization=nf4"], "full": []}
CASES = [f"{name}-{way}" for name in FORMATS for way in WAYS]


@pytest.mark.parametrize("case", in_ci(CASES, "gpt_oss_mxfp4-qlora", "fp8_block-full"))
def test_a_quantized_checkpoint_trains_and_exports_as_its_dequantized_copy(tmp_path, case):
    name, way = case.split("-")
    quantized = publish_quantized(tmp_path / "quantized", name)
    plain = publish_dequantized(tmp_path / "plain", name, quantized)
    merge = [] if way == "full" else ["export.merge=true"]

    outcomes = []
    for base in (quantized, plain):
        results = trained(tmp_path / f"{base.name}_job", base, *WAYS[way])
        folder = exported(tmp_path / f"{base.name}_export", results, *merge)
        config = transformers.AutoConfig.from_pretrained(folder)
        assert not hasattr(config, "quantization_config")
        model, info = getattr(transformers, config.architectures[0]).from_pretrained(folder, output_loading_info=True)
        assert not (info["missing_keys"] or info["unexpected_keys"])
        outcomes.append((results["metrics"]["losses"], final_weights(results), model.state_dict()))
    torch.testing.assert_close(*outcomes, atol=0, rtol=0)

    published = type(model).from_pretrained(plain).state_dict()
    assert any(not torch.equal(value, published[key]) for key, value in model.state_dict().items())


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["qwen3_moe_fp8", "mistral3_fp8_tensor"])
def test_sharded_ranks_load_a_quantized_checkpoint_block_by_block(tmp_path, name):
    base = publish_quantized(tmp_path / "base", name)
    alone = trained(tmp_path / "alone", base)
    sharded = trained(tmp_path / "sharded", base, "sharding=full", "ranks=2", "model.meta=true")
    torch.testing.assert_close(final_weights(sharded), final_weights(alone), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", in_ci(["qwen3_5_lora", "gemma3_lora", "gemma3_partial"], "qwen3_5_lora"))
def test_a_multimodal_job_of_version_0_2_resumes_and_exports(tmp_path, name):
    """That version built Qwen3.5 without its tower, and trained Gemma 3's tower or gave it adapters."""
    written_then = json.loads((OLDER / "expected.json").read_text())[name]
    moved = [text.replace("FIXTURES", str(OLDER)) for text in written_then["arguments"]]
    saved = shutil.copytree(OLDER / name, tmp_path / "saved")
    resumed = good_job(tmp_path / "job", *moved, f"resume={saved}", f"save.dir={saved}", "steps=4")
    assert resumed["metrics"]["losses"] == pytest.approx(written_then["losses"], rel=1e-5)

    merge = ["export.merge=true"] if "lora" in name else []
    weights = f"model.weights={OLDER / name}"
    paths = good_job(tmp_path / "export", *moved[:2], "task=export", weights, "export.dtype=fp32", *merge)["export"]
    scored = good_job(tmp_path / "scored", "task=evaluate", *fine_tune(paths["pretrained"], OLDER / "sums.jsonl"))
    assert scored["metrics"]["val_loss"] == pytest.approx(written_then["val_loss"], rel=1e-5)
