"""Builds any causal or image-text architecture of the installed transformers from its default config, shrunk.

Only sizes change, each by the name of its key. A list with one entry for each layer keeps one layer of every kind:

    layer_types = [linear, linear, linear, full] * 8   ->   [linear, full]

Every window is WINDOW tokens, so that it is shorter than a record. Dropout is off, since two runs could not be compared
otherwise. A few default configs have no value, or no consistent one, for a size; own_settings.py supplies those.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from benchmarks.architectures.own_settings import OWN_SETTINGS

WINDOW = 8
VOCABULARY = 320
MOST_WEIGHTS = 20_000_000
_FIRST_SPECIAL_ID = 256  # The tokenizer of bytes takes the ids below it.

CAUSAL = tuple(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
IMAGE_TEXT = tuple(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES)
ARCHITECTURES = tuple(sorted({*CAUSAL, *IMAGE_TEXT}))

_LAYER_COUNTS = """num_hidden_layers n_layer n_layers num_layers depth layers encoder_layers decoder_layers
    num_encoder_layers num_decoder_layers conf_num_hidden_layers num_blocks resampler_depth"""
_KEYS_BY_SIZE = {
    VOCABULARY: """vocab_size decoder_vocab_size vocab_size_per_layer_input unpadded_vocab_size ngram_vocab_size_base
        encoder_hash_byte_group_vocab pronunciation_vocab_size shape_vocab_size""",
    128: """intermediate_size encoder_ffn_dim decoder_ffn_dim ffn_dim d_ff dff dim_ff d_inner mlp_dim ffn_hidden_size
        intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size
        feed_forward_size mamba_d_ssm projection_intermediate_size alignment_intermediate_size""",
    64: """hidden_size d_model n_embd emb_dim embed_dim embedding_dim embedding_size out_hidden_size text_hidden_size
        word_embed_proj_dim projection_dim projector_hidden_size encoder_hidden_size decoder_hidden_size output_dim
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        shared_experts_intermediate_size moe_shared_expert_intermediate_size share_expert_dim moe_hidden_size
        kv_lora_rank q_lora_rank o_lora_rank lru_width attention_hidden_size hidden_size_global vision_output_dim
        projector_input_dim projector_output_dim input_embedding_size output_embedding_size backbone_hidden_size
        image_text_hidden_size projection_hidden_dim projection_hidden_size vision_hidden_size adapter_out_dim
        ple_embed_dim merged_hidden_size block_multiple_of codebook_size num_embeddings downsample_hidden_size
        codebook_dim adapter_in_dim base_channels latent_channels image_token_embed_dim""",
    16: """head_dim d_kv d_head dim_head swa_head_dim kv_channels attention_head_size v_head_dim qk_nope_head_dim
        linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim indexer_head_dim mamba_d_state
        state_size ssm_state_size hidden_size_per_layer_input query_pre_attn_scalar chunk_size mamba_chunk_size
        laurel_rank hc_lowrank router_hidden_size adapter_rank""",
    8: "qk_rope_head_dim rotary_dim time_step_rank mamba_dt_rank",
    4: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads
        num_encoder_attention_heads num_decoder_attention_heads swa_num_attention_heads num_sliding_attention_heads
        n_routed_experts num_local_experts num_experts moe_num_experts linear_num_value_heads linear_num_heads
        index_n_heads indexer_n_heads index_num_heads""",
    2: """num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k n_group num_expert_group zero_expert_num
        linear_num_key_heads swa_num_key_value_heads o_groups""",
    1: "topk_group first_k_dense_replace num_dense_layers n_groups mamba_n_groups",
}
_SIZES = {key: size for size, keys in _KEYS_BY_SIZE.items() for key in keys.split()}
_WINDOW_KEYS = """sliding_window sliding_window_size attention_chunk_size attention_window_size window_size
    keep_window_size local_attention local_attention_window_len floor_scale index_topk"""
_SIZES.update(dict.fromkeys(_WINDOW_KEYS.split(), WINDOW))
# transformers derives these from the sizes.
_DERIVED = ("qk_head_dim", "per_layer_config", "transformers_version")
# Some default configs leave these empty, though their models need them.
_MISSING = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_MOST_POSITIONS = 1024


def auto_class(model_type: str) -> Any:
    """Returns the class that loads a checkpoint of this type with all of its parts."""
    if model_type in IMAGE_TEXT:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def shrunk_config(model_type: str) -> Any:
    """Returns the architecture's default config with small sizes."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    settings = _shrunk(config_class().to_dict(), {}, itertools.count(_FIRST_SPECIAL_ID))
    _update(settings, copy.deepcopy(OWN_SETTINGS.get(model_type, {})))
    if model_type not in IMAGE_TEXT and "is_decoder" in settings:
        settings["is_decoder"] = True  # An encoder such as BERT is causal only with this.
    del settings["model_type"]
    return config_class(**settings)


def shrunk_model(model_type: str) -> Any:
    """Returns the shrunk architecture, with the same random weights each time."""
    config = shrunk_config(model_type)
    with torch.device("meta"):
        weights = auto_class(model_type).from_config(copy.deepcopy(config)).num_parameters()
    if weights > MOST_WEIGHTS:
        raise ValueError(f"The shrunk {model_type} still has {weights:,} weights.")

    torch.manual_seed(0)
    model = auto_class(model_type).from_config(config, dtype=torch.float32)
    # transformers starts biases, norms and some projections at a constant, which would hide one that is left out.
    with torch.no_grad():
        for weight in model.parameters():
            if weight.numel() and weight.is_floating_point() and weight.min() == weight.max():
                weight.add_(0.05 * torch.randn_like(weight))
    return model


def _shrunk(settings: dict[str, Any], special_ids: dict[int, int], free_ids: Iterator[int]) -> dict[str, Any]:
    """Shrinks one config and those within it. `special_ids` has the new id of each token that was moved."""
    small = {}
    for key, value in _with_fewer_layers(settings).items():
        if key in _DERIVED:
            continue
        if isinstance(value, dict) and key.endswith(("config", "encoder", "decoder")):
            value = _shrunk(value, special_ids, free_ids)
        elif key.endswith(("_token_id", "_token_index")):
            value = _within_vocabulary(value, special_ids, free_ids)
        elif isinstance(value, float) and any(word in key for word in ("drop", "jitter")):
            value = 0.0
        elif value is None and key in _MISSING:
            value = _MISSING[key]
        elif type(value) is int and key in _SIZES:
            value = min(value, _SIZES[key])
        elif key in _SIZES and isinstance(value, list | tuple) and all(type(each) is int for each in value):
            value = [min(each, _SIZES[key]) for each in value]
        elif type(value) is int and key in ("max_position_embeddings", "n_positions"):
            value = min(value, _MOST_POSITIONS)
        small[key] = value

    if "head_dim" in settings and settings["head_dim"] == settings.get("qk_rope_head_dim", 0):
        small["head_dim"] = small["qk_rope_head_dim"]  # Latent attention gives this name to the part that rotates.
    _keep_grouped_heads(settings, small)
    _fit_state_space_heads(small)
    _fit_rotary_sections(small)
    return small


def _with_fewer_layers(settings: dict[str, Any]) -> dict[str, Any]:
    fewer = dict(settings)
    for count_key in _LAYER_COUNTS.split():
        count = settings.get(count_key)
        if type(count) is not int or count <= 2:
            continue
        lists = {
            key: value for key, value in settings.items() if isinstance(value, list | tuple) and len(value) == count
        }
        first_of_kind: dict[str, int] = {}
        for layer in range(count):
            # A list that names each layer's own number says nothing about its kind.
            kind = repr([value[layer] for value in lists.values() if len(set(map(repr, value))) <= 4])
            first_of_kind.setdefault(kind, layer)
        kept = sorted(first_of_kind.values())
        if len(kept) == 1:
            kept = [0, 1]
        fewer[count_key] = len(kept)
        for key, value in lists.items():
            fewer[key] = [value[layer] for layer in kept]
    return fewer


def _within_vocabulary(token: Any, special_ids: dict[int, int], free_ids: Iterator[int]) -> Any:
    if isinstance(token, list | tuple):
        return [_within_vocabulary(each, special_ids, free_ids) for each in token]
    if type(token) is not int or token < 10:  # Text has no bytes below 10.
        return token
    if token not in special_ids:
        special_ids[token] = next(free_ids)
    return special_ids[token]


def _keep_grouped_heads(settings: dict[str, Any], small: dict[str, Any]) -> None:
    """Keeps the key heads as many as the query heads, or fewer, as they were."""
    for key in ("num_key_value_heads", "num_kv_heads"):
        if type(settings.get(key)) is int and "num_attention_heads" in settings:
            is_grouped = settings[key] < settings["num_attention_heads"]
            small[key] = min(settings[key], 2) if is_grouped else small["num_attention_heads"]


def _fit_state_space_heads(small: dict[str, Any]) -> None:
    """A state-space layer's heads have to fill its width, which is twice the model's."""
    for heads, width in (("mamba_n_heads", "mamba_d_head"), ("mamba_num_heads", "mamba_head_dim")):
        if heads in small:
            small[heads] = 8
            small[width] = 16


def _fit_rotary_sections(small: dict[str, Any]) -> None:
    """Multimodal rotary positions divide a head's frequencies among time, height and width."""
    rope = small.get("rope_parameters")
    if not isinstance(rope, dict) or "mrope_section" not in rope:
        return
    frequencies = int(small.get("head_dim", 16) * rope.get("partial_rotary_factor", 1)) // 2
    sections = [frequencies // len(rope["mrope_section"])] * len(rope["mrope_section"])
    sections[0] += frequencies - sum(sections)
    small["rope_parameters"] = {**rope, "mrope_section": sections}


def _update(settings: dict[str, Any], changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(settings.get(key), dict):
            _update(settings[key], value)
        else:
            settings[key] = value
