"""Well-known architectures with random weights, built with no download."""

from dataclasses import replace
from typing import Any

import torch

from optforge.errors import RecipeError, suggest
from optforge.interface import Interface
from optforge.models.bundle import ModelBundle
from optforge.models.hf import change_config, describe, import_transformers
from optforge.models.vision import build_timm
from optforge.recipe.job import ModelSettings


def _sizes(width: int, mlp: int, layers: int, heads: int) -> dict[str, int]:
    return {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads}


_LLAMA_31 = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_LLAMA_31 |= {"rms_norm_eps": 1e-5, "rope_theta": 500000.0}  # type: ignore[dict-item]
_TIMM = {
    "vit_h14": "vit_huge_patch14_clip_224.laion2b_ft_in12k_in1k",
    "convnextv2_huge": "convnextv2_huge.fcmae_ft_in22k_in1k_512",
}
# The model's class, its objective and the settings that differ from its config's defaults.
_TRANSFORMERS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "gpt2_large": ("GPT2LMHeadModel", "causal", {"n_embd": 1280, "n_layer": 36, "n_head": 20}),
    "t5_large": (
        "T5ForConditionalGeneration",
        "seq2seq",
        {"d_model": 1024, "d_kv": 64, "d_ff": 4096, "num_layers": 24, "num_heads": 16, "decoder_start_token_id": 0},
    ),
    "llama32_1b": (
        "LlamaForCausalLM",
        "causal",
        _sizes(2048, 8192, 16, 32)
        | {"vocab_size": 128256, "num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 131072}
        | {"rms_norm_eps": 1e-5, "rope_theta": 500000.0, "tie_word_embeddings": True},
    ),
    "llama31_8b": ("LlamaForCausalLM", "causal", _sizes(4096, 14336, 32, 32) | _LLAMA_31),
    "llama31_70b": ("LlamaForCausalLM", "causal", _sizes(8192, 28672, 80, 64) | _LLAMA_31),
    "llama31_405b": ("LlamaForCausalLM", "causal", _sizes(16384, 53248, 126, 128) | _LLAMA_31),
    "mixtral_8x7b": ("MixtralForCausalLM", "causal", _sizes(4096, 14336, 32, 32) | {"max_position_embeddings": 32768}),
    "gemma_2b": (
        "GemmaForCausalLM",
        "causal",
        _sizes(2048, 16384, 18, 8)
        | {"vocab_size": 256000, "num_key_value_heads": 1, "head_dim": 256, "max_position_embeddings": 8192},
    ),
    "clip_l14": (
        "CLIPModel",
        "image_text",
        {
            "projection_dim": 768,
            "text_config": _sizes(768, 3072, 12, 12),
            "vision_config": _sizes(1024, 4096, 24, 16) | {"image_size": 336, "patch_size": 14},
        },
    ),
}
_PUBLISHED_IN_BF16 = ("llama32_1b", "llama31_8b", "llama31_70b", "llama31_405b", "mixtral_8x7b", "gemma_2b")


def build_preset(settings: ModelSettings) -> ModelBundle:
    name = str(settings.name)
    if name in _TIMM:
        bundle = build_timm(replace(settings, name=_TIMM[name], pretrained=False))
        return replace(bundle, interface=replace(bundle.interface, image_size=settings.config.get("img_size", 224)))
    if name not in _TRANSFORMERS:
        raise RecipeError(f"There is no preset '{name}'. {suggest(name, [*_TIMM, *_TRANSFORMERS])}")
    class_name, objective, sizes = _TRANSFORMERS[name]
    model_class = getattr(import_transformers(), class_name)
    config = model_class.config_class(**sizes)
    change_config(config, settings.config)
    model = model_class(config)
    if objective != "image_text":
        bundle = describe(model, objective, (settings.tokenizer, None))
        bundle.source.published_dtype = torch.bfloat16 if name in _PUBLISHED_IN_BF16 else None
        return bundle
    interface = Interface("image_text", config.text_config.vocab_size, image_size=config.vision_config.image_size)
    return ModelBundle(model, interface, None)
