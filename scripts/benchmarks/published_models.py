"""Published models, each with the fine-tuning whose peak memory has a target.

Each config has the sizes and the settings of the model's config.json on the Hugging Face Hub.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple


class Published(NamedTuple):
    """A model's config, the overrides of its job, and the most that the job may reserve."""

    title: str
    config: dict[str, Any]
    overrides: tuple[str, ...]
    most_gib: float


_QWEN3_30B_A3B = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}
_GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "attention_bias": True,
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "sliding_window": 128,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
    "pad_token_id": 199999,
    "eos_token_id": 200002,
    "tie_word_embeddings": False,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
}
_GEMMA3_4B = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "model_type": "gemma3",
    "dtype": "bfloat16",
    "mm_tokens_per_image": 256,
    "image_token_index": 262144,
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "sliding_window": 1024,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "vision_config": {
        "model_type": "siglip_vision_model",
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "image_size": 896,
        "patch_size": 14,
        "vision_use_head": False,
    },
}
_LLAMA3_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
}

_QLORA = ("quantization=nf4", "seq_len=2048")
MODELS = {
    "qwen3_30b_a3b": Published("Qwen3-30B-A3B, QLoRA, 2,048 tokens", _QWEN3_30B_A3B, _QLORA, 21),
    "gpt_oss_20b": Published("gpt-oss-20b, QLoRA, 2,048 tokens", _GPT_OSS_20B, _QLORA, 14),
    "gemma3_4b": Published("Gemma 3 4B, LoRA, 8,192 tokens", _GEMMA3_4B, ("seq_len=8192",), 13.5),
    # Each of the two answers has 2,048 tokens, and they share no prompt.
    "llama3_8b_dpo": Published("Llama 3 8B, DPO with QLoRA, a pair", _LLAMA3_8B, (*_QLORA, "method=dpo"), 10),
}
_COMMON = ("model=hf", "model.lora=16", "data=synthetic", "batch_size=1", "precision=bf16", "checkpointing=full")


def write_job(name: str, folder: Path) -> list[str]:
    """Writes the config of one of `MODELS` into `folder`, and returns the command line of its job."""
    published = MODELS[name]
    (folder / "config.json").write_text(json.dumps(published.config))
    return [*_COMMON, f"model.name={folder}", *published.overrides]
