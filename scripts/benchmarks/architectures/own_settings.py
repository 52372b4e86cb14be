"""What shrinking.py cannot find out by itself, for single architectures.

A setting is here for one of four reasons. The default config has no value for it, or it has to agree with a size that
was shrunk, or the few layers that are left would not include every kind of layer without it, or the model is causal
only with it.
"""

from typing import Any

_HEAD = {"head_dim": 16}
_SECTIONS = {"rope_parameters": {"mrope_section": [2, 3, 3]}}
_TEXT_SECTIONS = {"text_config": _SECTIONS}
_FOUR_LAYERS = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA3N = {
    **_FOUR_LAYERS,
    "num_kv_shared_layers": 2,
    "intermediate_size": [128] * 4,
    "activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0],
}
_COMPASS_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_COMPASS = {"rope_parameters": {"full_attention": _COMPASS_ROPE}}
_THIRD = {"partial_rotary_factor": 1 / 3}
_DOTS3_ROPE = {"sliding_attention": _THIRD, "indexed_attention": _THIRD}
_DOTS3 = {"per_layer_config": {}, "head_dim": 24, "rope_parameters": _DOTS3_ROPE}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 8,
    "indexer_compress_ratio": 2,
}
_IMAGE_WORDS = {"vocabulary_map": {"<image>": 300, "<|extra_200|>": 301}}
_MOLMO = {"adapter_config": {"vision_feature_layer": [1, 0]}, "image_patch_id": 300}
_ZAMBA = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
_ZAMBA |= {"attention_hidden_size": 128, "attention_head_dim": 32}

OWN_SETTINGS: dict[str, dict[str, Any]] = {
    "apertus1p5": {"image_token_offset": 320, "audio_token_offset": 384, "text_config": {"vocab_size": 448}},
    "bamba": {"attn_layer_indices": [1]},
    "blenderbot": {"max_position_embeddings": 256},  # The packed row is longer than its 128.
    "chameleon": _IMAGE_WORDS,
    "cohere_compass": {"text_config": _COMPASS},
    "cohere_compass_text": _COMPASS,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense", "sparse"]}},
    "diffusion_gemma": {"text_config": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}},
    "dory": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp"],
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 0,
    },
    "dots3_note": {"text_config": _DOTS3, "audio_config": {"adapter_input_size": 64}},
    "dots3_note_text": _DOTS3,
    "emu3": _IMAGE_WORDS,
    "ernie4_5_vl_moe": {"text_config": {"rope_parameters": {"mrope_section": [3, 3, 2]}}},
    "fast_vlm": {"vision_config": {"model_args": {"layers": [1] * 5, "embed_dims": [32] * 5}}},
    "gemma3n": {
        "text_config": _GEMMA3N,
        "vision_config": {"architecture": "mobilenetv5_300m_enc", "model_args": {"channel_multiplier": 0.0625}},
    },
    "gemma3n_text": _GEMMA3N,
    "glm46v": _TEXT_SECTIONS,
    "glm4v": _TEXT_SECTIONS,
    "glm4v_moe": {"text_config": {"rope_parameters": {"mrope_section": [2, 1, 1]}}},
    "glm5_next": {"text_config": {"index_kpool": 4}},
    "glm_ocr": _TEXT_SECTIONS,
    "glmga": _TEXT_SECTIONS,
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/1", "spatial_target_layers": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_layers_per_stack": None, "num_hidden_layers": 1, "L_cycles": 2},
    "hunyuan_v1_dense": _HEAD,
    "hunyuan_v1_moe": _HEAD,
    "hunyuan_vl": {"text_config": {**_HEAD, "rope_parameters": {"mrope_section": [2, 2, 2, 2]}}},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2, "index_layers": [1], "kv_source_layers": [0, 1], "mlp_only_layers": [0]},
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "ministral": _HEAD,
    "mistral_large4": {"text_config": {"kv_source_layers": None}},
    "molmo2": _MOLMO,
    "molmo3": _MOLMO,
    "muse_spark": {"audio_config": {"hidden_sizes": [16] * 4}},
    "nemotron": {"num_key_value_heads": 2},
    "paddleocr_vl": _TEXT_SECTIONS,
    "perception_lm": {
        "vision_config": {"architecture": "vit_pe_core_large_patch14_336", "model_args": {"embed_dim": 64, "depth": 2}}
    },
    "qwen2_5_omni_thinker": {**_TEXT_SECTIONS, "vision_start_token_id": 300},
    "qwen2_5_vl": _TEXT_SECTIONS,
    "qwen2_vl": _TEXT_SECTIONS,
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 300},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "step3p7": {"text_config": {"sliding_window": 8}},
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": {**_ZAMBA, "mamba_headdim": 16, "hybrid_layer_ids": [1, 2]},
}
