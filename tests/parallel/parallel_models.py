"""Small models for the tests of tensor and context parallelism, and of experts."""

import torch
import transformers

from tests.helpers import Training, adamw, sgd, small_gpt, token_batches, token_loss

SIZES = {
    "vocab_size": 67,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_OWN = {
    "llama": {"tie_word_embeddings": True},
    "gemma2": {"sliding_window": 5, "attn_implementation": "eager", "query_pre_attn_scalar": 8},
    "mistral": {"sliding_window": 5},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 5, "attn_implementation": "eager"},
}
OPTIMIZERS = {"sgd": (sgd, None), "clipped_adamw": (adamw, 0.5)}


def decoder(family, **changes):
    if family == "gpt":
        return small_gpt(**{"width": 24, "heads": 4, "layers": 2, **changes})
    config = transformers.AutoConfig.for_model(family, **SIZES | _OWN.get(family, {}) | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def any_token_loss(output, target):
    return token_loss(getattr(output, "logits", output), target)


def odd_batches():
    """Of a length that no count of ranks divides."""
    return token_batches(steps=3, length=13)


def labelled_batches(padded=False):
    """For a model that computes its own loss."""
    batches = []
    for tokens, target in odd_batches():
        real = (target != -100) | (torch.arange(13) < 2) if padded else torch.ones_like(tokens, dtype=torch.bool)
        inputs = {"input_ids": tokens, "labels": tokens.masked_fill(~real, -100), "attention_mask": real.long()}
        batches.append((inputs, None))
    return batches


def training(family, optimizer=sgd, **changes):
    return Training(lambda: decoder(family, **changes), odd_batches, any_token_loss, optimizer)
