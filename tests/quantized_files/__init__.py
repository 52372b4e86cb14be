"""Tiny models in each quantized format, and the same models as the format's own library dequantizes them."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from optforge.models.tokenizer import load_tokenizer
from tests import families
from tests.quantized_files import make
from tests.tiny_pretrained import TEMPLATE, edit_json

_LARGEST_FP8 = 448
# These are written here, and dequantized by transformers. Each has its family and its size of a block.
_FP8 = {"qwen3_moe_fp8": ("qwen3_moe", [32, 16]), "mistral3_fp8_tensor": ("mistral3", None)}
FORMATS = (*make.FORMATS, *_FP8, "gpt_oss_mxfp4")


def edit_weights(folder, change):
    """Lets `change` edit the dict of the folder's tensors in place."""
    weights = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    change(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def publish_quantized(folder, name):
    """Saves a model in the format `name` in `folder`."""
    if name in make.FORMATS:
        shutil.copytree(make.FOLDER / name, folder, ignore=shutil.ignore_patterns("expected.pt"))
        load_tokenizer(None).with_template(TEMPLATE).save(folder)
    elif name in _FP8:
        family, block = _FP8[name]
        families.publish(folder, family, torch.bfloat16)
        edit_weights(folder, lambda weights: _to_fp8(weights, block))
        scheme = "dynamic" if block else "static"
        settings = {"quant_method": "fp8", "activation_scheme": scheme, "weight_block_size": block}
        edit_json(folder / "config.json", quantization_config=settings)
    else:
        families.publish(folder, "gpt_oss", torch.bfloat16)
        edit_weights(folder, _to_mxfp4)
        edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"}, dtype=...)
    return folder


def publish_dequantized(folder, name, quantized):
    """Saves in `folder` the model in `quantized` with ordinary weights, without the help of optforge."""
    shutil.copytree(quantized, folder)
    if name in make.FORMATS:
        decoded = torch.load(make.FOLDER / name / "expected.pt")
        stored = load_file(quantized / "model.safetensors")
        weights = {key: value for key, value in stored.items() if "_proj." not in key} | decoded
    else:
        auto_class = families.auto_class(_FP8[name][0] if name in _FP8 else "gpt_oss")
        config = transformers.AutoConfig.from_pretrained(quantized)
        config.quantization_config["dequantize"] = True
        weights = auto_class.from_pretrained(quantized, config=config, dtype=torch.bfloat16).state_dict()
    save_file(
        {key: value.contiguous() for key, value in weights.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    edit_json(folder / "config.json", quantization_config=..., dtype="bfloat16")
    return folder


def edit_quantization(folder, **changes):
    """Changes keys of the folder's quantization_config."""
    settings = json.loads((folder / "config.json").read_text()).get("quantization_config", {})
    edit_json(folder / "config.json", quantization_config=settings | changes)


def _to_fp8(weights, block):
    for key in [key for key in weights if key.endswith("proj.weight") and "vision" not in key]:
        weight = weights[key].float()
        rows, columns = block or weight.shape
        blocks = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / _LARGEST_FP8
        weights[key] = (blocks / scales).view_as(weight).to(torch.float8_e4m3fn)
        weights[f"{key}_scale_inv"] = scales[:, 0, :, 0].contiguous() if block else scales.view(())
        if not block:
            weights[key.replace(".weight", ".activation_scale")] = torch.tensor(0.5)


def _to_mxfp4(weights):
    """Any bytes are valid MXFP4, so random ones replace the experts."""
    generator = torch.Generator().manual_seed(0)
    for key in [key for key in weights if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(key).shape
        blocks = (experts, outputs, inputs // 32)
        weights[f"{key}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8, generator=generator)
        weights[f"{key}_scales"] = torch.randint(118, 123, blocks, dtype=torch.uint8, generator=generator)
