"""Files whose tensors transformers renames, merges or transposes are read one weight at a time, and written back."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import optforge
from optforge.checkpoint.published.quantized import dequantized
from optforge.checkpoint.published.weights import PublishedWeights
from optforge.checkpoint.weight_files import list_weights
from optforge.errors import RecipeError
from optforge.models.build import build_model, build_source
from optforge.models.source_loading import weights_on_meta
from optforge.models.tokenizer import load_tokenizer
from optforge.recipe.settings import ModelSettings
from tests import families, tiny_pretrained
from tests.helpers import recipe_of, sgd
from tests.quantized_files import edit_weights, publish_dequantized, publish_quantized

CONVERTED = ("qwen3_moe", "gemma3", "mistral3", "qwen3_5_moe")


def on_meta(folder, **settings):
    return build_source(ModelSettings("hf", str(folder), meta=True, **settings), half=True)


def check_reads_and_writes_back(folder, expected, **settings):
    bundle = on_meta(folder, **settings)
    assert all(weight.is_meta for weight in bundle.model.parameters())
    published = bundle.source.published
    weights = {name: stored.read() for name, stored in published.weights.items()}
    assert {name: stored.shape for name, stored in published.weights.items()} == {
        name: weight.shape for name, weight in weights.items()
    }
    assert set(expected) - set(weights) <= {"lm_head.weight"}
    torch.testing.assert_close(weights, {name: expected[name] for name in weights}, atol=0, rtol=0)

    written = {key: published.in_files[key].read() for key in published.unused}
    for group in published.groups:
        written |= published.to_files(group, weights)
    torch.testing.assert_close(written, load_file(folder / "model.safetensors"), atol=0, rtol=0)
    return published


@pytest.mark.parametrize(
    "name",
    [name if name in CONVERTED else pytest.param(name, marks=pytest.mark.thorough) for name in families.FAMILIES],
)
def test_each_family_is_read_as_transformers_reads_it(tmp_path, name):
    base = families.publish(tmp_path, name)
    published = check_reads_and_writes_back(base, families.auto_class(name).from_pretrained(base).state_dict())
    assert not published.unused
    if name in CONVERTED:
        assert set(published.weights) != set(published.in_files)


def test_more_than_ten_experts_are_stacked_in_their_order(tmp_path):
    base = tiny_pretrained.publish(tmp_path, "mixtral", num_local_experts=12, num_key_value_heads=2)
    check_reads_and_writes_back(base, transformers.AutoModelForCausalLM.from_pretrained(base).state_dict())


def test_experts_that_the_files_hold_transposed(tmp_path):
    settings = families.tiny_config(
        "qwen3_vl", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=48
    ).to_dict()
    for part in (settings, settings["text_config"], settings["vision_config"]):
        del part["model_type"]
    model = transformers.Qwen3VLMoeForConditionalGeneration(transformers.Qwen3VLMoeConfig(**settings))
    model.save_pretrained(tmp_path, save_original_format=False)

    def transpose(weights):
        weights.update({key: value.mT.contiguous() for key, value in weights.items() if ".experts." in key})

    edit_weights(tmp_path, transpose)
    check_reads_and_writes_back(tmp_path, model.state_dict())


def test_tensors_that_the_model_has_no_place_for_are_listed(tmp_path):
    base = families.publish(tmp_path, "qwen3_5")
    edit_weights(base, lambda weights: weights.update({"mtp.fc.weight": torch.ones(2, 2)}))
    assert on_meta(base).source.published.unused == ["mtp.fc.weight"]

    text_only = transformers.AutoModelForCausalLM.from_pretrained(base).state_dict()
    published = check_reads_and_writes_back(base, text_only, auto_class="AutoModelForCausalLM")
    assert any(".visual." in key for key in published.unused)


@pytest.mark.parametrize("missing", [["3.up_proj"], ["3.up_proj", "3.gate_proj", "3.down_proj"]])
def test_a_missing_expert_is_refused(tmp_path, missing):
    base = families.publish(tmp_path, "qwen3_moe")
    edit_weights(base, lambda weights: [weights.pop(f"model.layers.1.mlp.experts.{key}.weight") for key in missing])
    with pytest.raises(RecipeError, match=r"layers\.1\.mlp\.experts\.gate_up_proj"):
        on_meta(base)


@pytest.mark.parametrize("differs", [False, True])
def test_a_tied_head_stays_tied_unless_the_files_have_other_values_for_it(tmp_path, differs):
    base = families.publish(tmp_path, "qwen3")
    edit_weights(
        base, lambda weights: weights.update({"lm_head.weight": weights["model.embed_tokens.weight"] + differs})
    )
    for model in (on_meta(base).model, transformers.AutoModelForCausalLM.from_pretrained(base)):
        assert (model.lm_head.weight is not model.model.embed_tokens.weight) == differs


def test_apply_recipe_fills_a_meta_model_from_quantized_and_merged_files(tmp_path):
    quantized = publish_quantized(tmp_path / "quantized", "qwen3_moe_fp8")
    plain = publish_dequantized(tmp_path / "plain", "qwen3_moe_fp8", quantized)
    expected = transformers.AutoModelForCausalLM.from_pretrained(plain, dtype=torch.float32)
    with weights_on_meta():
        model = transformers.AutoModelForCausalLM.from_config(expected.config)
    with optforge.apply_recipe(model, sgd, recipe_of("fusion=none"), weights=quantized, device="cpu") as run:
        torch.testing.assert_close(dict(run.state_dict()), dict(expected.state_dict()), atol=0, rtol=0)


def test_reading_every_weight_of_a_quantized_mixture_takes_the_room_of_about_one_block(tmp_path):
    base = publish_quantized(tmp_path / "base", "qwen3_moe_fp8")
    model = on_meta(base).model
    # The tracker would count the whole of a mapped file, so each read makes a new tensor in its place.
    stored = {key: each._replace(read=each.read().clone) for key, each in list_weights(base).items()}
    block_bytes = sum(weight.nbytes for weight in model.model.layers[0].parameters())
    with optforge.track_memory("cpu") as memory:
        before = memory.allocated_bytes
        published = PublishedWeights(model, dequantized(stored, json.loads((base / "config.json").read_text())))
        largest = max(each.read().nbytes for each in published.weights.values())
    assert largest <= memory.peak_bytes - before <= 1.2 * block_bytes


def with_added_token(folder, token):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([token], special_tokens=True)
    tokenizer.save_pretrained(folder)
    assert load_tokenizer(str(folder)).vocab_size == 257
    return folder


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_meta_model_gets_rows_for_added_tokens(tmp_path, is_tied):
    base = with_added_token(tiny_pretrained.publish(tmp_path, tie_word_embeddings=is_tied), "<new>")
    whole, by_block = (build_model(ModelSettings("hf", str(base), meta=meta), grow=True) for meta in (False, True))
    assert by_block.source.grown == whole.source.grown == {"model.embed_tokens.weight", "lm_head.weight"}
    assert by_block.model.model.layers[0].mlp.up_proj.weight.is_meta
    with optforge.apply_recipe(by_block.model, sgd, recipe_of(), weights=by_block.weights, device="cpu") as run:
        torch.testing.assert_close(dict(run.state_dict()), dict(whole.model.state_dict()), atol=0, rtol=0)
    assert (by_block.model.lm_head.weight is by_block.model.model.embed_tokens.weight) == is_tied


def test_a_text_model_gets_no_row_for_the_image_token_of_its_familys_tokenizer(tmp_path):
    base = with_added_token(tiny_pretrained.publish(tmp_path), "<image_soft_token>")
    tiny_pretrained.edit_json(base / "tokenizer_config.json", image_token="<image_soft_token>")
    bundle = build_model(ModelSettings("hf", str(base), lora=2), grow=True)
    assert bundle.interface.vocab_size == 256
    assert all("lora_" in name for name, weight in bundle.model.named_parameters() if weight.requires_grad)
