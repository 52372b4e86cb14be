"""Architectures whose code does something that most do not, as transformers builds them."""

import pytest
import torch
import transformers
from benchmarks.architectures.shrinking import shrunk_config, shrunk_model
from benchmarks.architectures.sweep import check_architecture
from torch import nn

from optforge.losses import builtin
from optforge.models.hf import bundle_of
from optforge.models.source_loading import weights_on_meta
from optforge.recipe.options.quantization import Quantization
from optforge.techniques.huggingface import causal_part, output_head
from optforge.techniques.quantization.quantized_linear import quantized_layouts
from tests.helpers import Training, job

TOKENS = torch.arange(3, 27).view(2, 12)


def quantized_kinds(model):
    return {name.split(".")[-2] for name in quantized_layouts(model.requires_grad_(False), Quantization("nf4"))}


@pytest.mark.parametrize(
    ("model_type", "left", "quantized"),
    [
        ("deepseek_v32", "weights_proj", "wk"),  # It casts its input to that weight's dtype.
        ("longcat_flash", "classifier", "o_proj"),  # It multiplies by the weight.
        # It clamps the weight, in a method that another module calls.
        pytest.param("gemma3n_text", "prediction_coefs", "modality_router", marks=pytest.mark.thorough),
        ("t5", "lm_head", "wo"),  # It looks at the dtype, and knows of int8.
        ("falcon", "lm_head", "query_key_value"),  # Its layers are of a class of its own.
        ("nemotron_h_omni", "lm_head", "in_proj"),  # Only the language model inside it names the head.
    ],
)
def test_a_weight_is_quantized_unless_the_model_reads_it(model_type, left, quantized):
    if model_type == "t5":
        model = transformers.T5ForConditionalGeneration(shrunk_config("t5"))
    else:
        model = shrunk_model(model_type)
    assert any(name.endswith(left) for name, _ in model.named_modules())
    kinds = quantized_kinds(model)
    assert left not in kinds and quantized in kinds


@pytest.mark.parametrize("model_type", ["dory", pytest.param("ergo", marks=pytest.mark.thorough)])
def test_the_loss_of_a_familys_own_head_is_chunked(model_type):
    training = Training(lambda: shrunk_model(model_type), lambda: [(TOKENS, TOKENS + 1)] * 2, builtin.token_loss)
    applied = training.check(atol=1e-4).applied
    assert "vocab_loss" in applied["fusions"] and "vocab_loss" not in applied.get("not_fused", {})


@pytest.mark.parametrize("model_type", ["chameleon", "bert-generation", "reformer"])
def test_a_causal_model_is_known_whatever_its_name(model_type):
    model = shrunk_model(model_type)
    assert causal_part(model) is model and output_head(model) is not None


def test_a_model_that_demands_token_types_trains_on_text():
    model = shrunk_model("molmo2").train()
    expected = model(TOKENS, mm_token_type_ids=torch.zeros_like(TOKENS)).logits
    assert torch.equal(bundle_of(model, "causal", None).model(TOKENS).logits, expected)


def test_reversible_layers_train_behind_a_frozen_embedding():
    model = bundle_of(shrunk_model("reformer"), "causal", None).model.requires_grad_(False)
    weight = model.reformer.encoder.layers[0].feed_forward.dense.dense.weight.requires_grad_()
    model(TOKENS).logits.square().sum().backward()
    assert weight.grad.any()


@pytest.mark.parametrize(("model_type", "fix"), [("xlnet", "attn_type=uni"), ("xlm", "causal=true")])
def test_a_model_that_would_see_the_next_token_is_refused(tmp_path, model_type, fix):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path / "base")
    results = job(tmp_path / "job", "model=hf", f"model.name={tmp_path / 'base'}", "model.head=causal")
    assert results["status"] == "refused" and f"+model.config.{fix}" in results["reason"]


def test_an_encoder_decoder_for_images_is_refused_with_its_cause(tmp_path):
    transformers.Florence2Config().save_pretrained(tmp_path / "base")
    results = job(tmp_path / "job", "model=hf", f"model.name={tmp_path / 'base'}")
    assert results["status"] == "refused" and "encoder-decoder for images" in results["reason"]


def test_a_recurrent_layer_on_the_meta_device_can_be_given_its_weights():
    with weights_on_meta():
        loaded = nn.LSTM(4, 4)
    source = nn.LSTM(4, 4)
    for weight, value in zip(loaded.parameters(), source.parameters(), strict=True):
        torch.utils.swap_tensors(weight, nn.Parameter(value.detach().clone()))
    inputs = torch.randn(3, 4)
    assert torch.equal(loaded(inputs)[0], source(inputs)[0])


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model_type", "check"),
    [("apertus1p5", "qlora"), ("reformer", "qlora"), ("big_bird", "default"), ("xlnet", "packed")],
)
def test_it_trains_as_a_plain_loop_does(model_type, check):
    outcome = check_architecture(model_type, [check]).outcomes[check]
    assert outcome.kind == "exact", outcome.detail


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [("reformer", "reversible layers"), pytest.param("prophetnet", "was tried", marks=pytest.mark.thorough)],
)
def test_a_model_that_has_to_keep_its_padding_says_why(model_type, reason):
    labels = TOKENS + 1
    labels[0, 4:] = -100
    training = Training(lambda: shrunk_model(model_type).train(), lambda: [(TOKENS, labels)], builtin.token_loss)
    assert reason in training.check(atol=1e-4).applied["ran_padded"]
