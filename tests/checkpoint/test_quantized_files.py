"""Each quantized format is read as its own library reads it, and any other is refused."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from optforge.checkpoint.published import encoded
from optforge.checkpoint.published.quantized import dequantized
from optforge.checkpoint.weight_files import list_weights
from optforge.errors import RecipeError
from optforge.models.build import build_source
from optforge.recipe.settings import ModelSettings
from tests import families, tiny_pretrained
from tests.quantized_files import FORMATS, edit_quantization, edit_weights, publish_dequantized, publish_quantized

FP8 = torch.float8_e4m3fn


def loaded(folder, **settings):
    return build_source(ModelSettings("hf", str(folder), **settings), half=True)


@pytest.mark.parametrize("name", FORMATS)
def test_the_weights_are_those_that_the_formats_library_decodes(tmp_path, name, monkeypatch):
    monkeypatch.setattr(encoded, "_VALUES_AT_ONCE", 500)  # Each weight is then decoded in several uneven parts.
    quantized = publish_quantized(tmp_path / "quantized", name)
    expected = loaded(publish_dequantized(tmp_path / "plain", name, quantized)).model
    bundle = loaded(quantized)

    torch.testing.assert_close(bundle.model.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert [type(module) for module in bundle.model.modules()] == [type(module) for module in expected.modules()]
    assert len(list(bundle.model.parameters())) == len(list(expected.parameters()))  # A tied head stays tied.
    assert not bundle.source.published.unused
    assert "quantization_config" not in bundle.model.config.to_dict()


def decoded_fp8(tmp_path, codes, scales, scale_key="w.weight_scale_inv", **settings):
    save_file({"w.weight": codes, scale_key: scales, "norm": torch.ones(1)}, tmp_path / "model.safetensors")
    config = {"quantization_config": {"quant_method": "fp8", **settings}}
    return dequantized(list_weights(tmp_path), config).tensors["w.weight"].read()


def test_the_configs_block_size_holds_where_the_scales_would_also_divide_the_weight_evenly(tmp_path):
    weight = decoded_fp8(tmp_path, torch.ones(192, 128).to(FP8), torch.tensor([[2.0], [3.0]]))
    assert weight[:, 0].tolist() == [2.0] * 128 + [3.0] * 64


@pytest.mark.parametrize("shape", [(3,), (3, 1, 1), (3, 4), (3, 2, 2)])
def test_stacked_experts_each_have_their_own_scales(tmp_path, shape):
    scales = torch.tensor([1.0, 2.0, 4.0]).view(3, *[1] * (len(shape) - 1)).expand(shape).contiguous()
    codes = torch.randn(3, 4, 6).to(FP8)
    assert torch.equal(decoded_fp8(tmp_path, codes, scales), codes.float() * torch.tensor([1, 2, 4]).view(3, 1, 1))


@pytest.mark.parametrize("dtype", [FP8, torch.int8])
def test_scales_that_are_exponents_and_packed_fp4_are_read_as_transformers_reads_them(tmp_path, dtype):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    codes = (40 * torch.randn(4, 64)).to(dtype)
    scales = torch.randint(120, 130, (4, 2), dtype=torch.uint8)
    expected = Fp8Dequantize(None).convert({"weight": codes, "weight_scale_inv": scales})["weight"]
    assert torch.equal(decoded_fp8(tmp_path, codes, scales, "w.scale"), expected.float())


def as_int8(weights, key):
    """Stores a weight as bitsandbytes does in 8 bits."""
    largest = weights[key].abs().amax(dim=1, keepdim=True)
    weights[key] = (weights[key] / largest * 127).round().to(torch.int8).contiguous()
    weights[key.replace(".weight", ".SCB")] = largest.flatten()


def test_the_transposed_layers_of_gpt2_are_turned_back(tmp_path):
    base = tiny_pretrained.publish(tmp_path, "gpt2")
    expected = transformers.AutoModelForCausalLM.from_pretrained(base).state_dict()

    def quantize(weights):
        for key in [key for key in weights if key.endswith(("c_attn.weight", "c_proj.weight"))]:
            weights[key] = weights[key].T
            as_int8(weights, key)

    edit_weights(base, quantize)
    edit_quantization(base, load_in_8bit=True)
    torch.testing.assert_close(loaded(base).model.state_dict(), expected, atol=1e-3, rtol=0)


def test_the_experts_of_llama_4_are_stacked_as_in_its_unquantized_files(tmp_path):
    base = families.publish(tmp_path, "llama4")
    expected = load_file(base / "model.safetensors")

    def quantize(weights):
        for module in [key.removesuffix(".down_proj") for key in weights if key.endswith("experts.down_proj")]:
            gate, up = weights.pop(f"{module}.gate_up_proj").chunk(2, dim=2)
            stacks = {"gate_proj": gate, "up_proj": up, "down_proj": weights.pop(f"{module}.down_proj")}
            for layer, stack in stacks.items():
                for expert, weight in enumerate(stack):
                    weights[f"{module}.{expert}.{layer}.weight"] = weight.T
                    as_int8(weights, f"{module}.{expert}.{layer}.weight")

    edit_weights(base, quantize)
    edit_quantization(base, quant_method="bitsandbytes", load_in_8bit=True)
    in_files = loaded(base, meta=True).source.published.in_files
    torch.testing.assert_close({key: each.read() for key, each in in_files.items()}, expected, atol=1e-3, rtol=0)


INT4 = {"group_0": {"weights": {"type": "int", "num_bits": 4}}}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "gptq"}, "as gptq"),
        ({"quant_method": "awq"}, "as awq"),
        ({"quant_method": None, "bits": 4}, "its config does not name"),
        ({"config_groups": INT4, "format": "pack-quantized"}, "4-bit int weights"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse weights"),
        ({"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "rotated weights"),
    ],
)
def test_another_format_is_refused_from_its_config_alone(tmp_path, settings, cause):
    base = publish_quantized(tmp_path / "base", "fp8_channel")
    edit_quantization(base, **settings)
    (base / "model.safetensors").unlink()
    with pytest.raises(RecipeError, match=f"{cause}.*unquantized version"):
        loaded(base)


UP = "model.layers.0.mlp.up_proj"
DAMAGES = {
    "no scale": ("fp8_channel", lambda weights: weights.pop(f"{UP}.weight_scale"), "cannot be read with its scales"),
    "other scales": ("fp8_block", lambda weights: weights.update({f"{UP}.weight_scale": torch.ones(7, 2)}), "blocks"),
    "zero point": ("fp8_tensor", lambda weights: weights.update({f"{UP}.weight_zero_point": torch.ones(1)}), "zero_"),
    "widened": ("fp8_tensor", lambda weights: weights.update({f"{UP}.weight": torch.ones(40, 32)}), "weight_scale"),
    "no table": ("nf4_double", lambda weights: weights.pop(f"{UP}.weight.nested_quant_map"), "nested_quant_map"),
    "no state": ("nf4_double", lambda weights: weights.pop(f"{UP}.weight.quant_state.bitsandbytes__nf4"), "absmax"),
    "tiled": ("int8", lambda weights: weights[f"{UP}.weight_format"].fill_(2), "tiles"),
    "no row scales": ("int8", lambda weights: weights.pop(f"{UP}.SCB"), "cannot be read with its scales"),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_weight_that_cannot_be_decoded_is_refused(tmp_path, damage):
    name, change, cause = DAMAGES[damage]
    base = publish_quantized(tmp_path / "base", name)
    edit_weights(base, change)
    with pytest.raises(RecipeError, match=cause):
        loaded(base)


@pytest.mark.parametrize("name", ["qwen3_moe_fp8", "gpt_oss_mxfp4", "nf4_double", "fp4_in_floats", "int8"])
@pytest.mark.parametrize("meta", [False, True])
def test_quantized_files_whose_config_does_not_say_so_are_refused(tmp_path, name, meta):
    base = publish_quantized(tmp_path / "base", name)
    tiny_pretrained.edit_json(base / "config.json", quantization_config=...)
    with pytest.raises(RecipeError, match="quantized"):
        loaded(base, meta=meta)


def test_an_estimate_holds_the_frozen_weights_of_quantized_files_in_bf16(tmp_path):
    base = publish_quantized(tmp_path / "base", "gpt_oss_mxfp4")
    assert "dtype" not in json.loads((base / "config.json").read_text())
    assert loaded(base, pretrained=False).source.published_dtype == torch.bfloat16
