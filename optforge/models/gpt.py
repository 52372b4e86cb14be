"""GPT-2 in plain PyTorch (`model=tiny_gpt` and `model=gpt2`), with an optional key/value cache for decoding.

gpt2.py converts it from and to the published format, and generation/gpt_decoder.py owns the cache.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optforge.kernels.varlen_attention import is_varlen_mask, varlen_attention


@dataclass(frozen=True)
class GptConfig:
    """The sizes of a GPT. `context` is the number of positions that it has embeddings for."""

    vocab_size: int = 256
    context: int = 1024
    layers: int = 4
    width: int = 128
    heads: int = 4
    dropout: float = 0.0
    norm_eps: float = 1e-5


@dataclass(frozen=True)
class LayerCache:
    """One layer's key/value cache, as one call of the model sees it.

    Attributes:
        keys: The cached keys, (batch, heads, capacity, head size).
        values: The cached values, of the same shape.
        slots: The index along `capacity` at which each new token is written.
        visible: An additive mask (batch, 1, new tokens, capacity) of the slots that each new token attends to. It is
            None if each attends to all slots up to its own, and the new tokens are either an entire prompt or one
            token in the last slot.
    """

    keys: Tensor
    values: Tensor
    slots: Tensor
    visible: Tensor | None

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Stores the keys and values of the new tokens, and returns their attention over all tokens so far."""
        self.keys.index_copy_(2, self.slots, key)
        self.values.index_copy_(2, self.slots, value)
        is_prompt = query.shape[2] > 1
        if self.visible is None and is_prompt:
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return F.scaled_dot_product_attention(query, self.keys, self.values, attn_mask=self.visible)


class Attention(nn.Module):
    """Causal self-attention, with one projection for the queries, keys and values."""

    def __init__(self, config: GptConfig) -> None:
        super().__init__()
        self.heads = config.heads
        self.dropout = config.dropout
        self.c_attn = nn.Linear(config.width, 3 * config.width)
        self.c_proj = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor, cache: LayerCache | None, mask: Tensor | None = None) -> Tensor:
        """Attends over `x` (batch, length, width).

        `mask` is None for plain causal attention, a boolean mask, or the cu_seqlens of an unpadded row.
        """
        batch, length = x.shape[:2]
        qkv = self.c_attn(x).view(batch, length, 3, self.heads, -1)
        if cache is None:
            # Unbinding before the transpose lets the backward pass stack the three gradients in the layout of `qkv`.
            query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))
            dropout = self.dropout if self.training else 0.0
            if mask is not None and is_varlen_mask(mask):
                return self.c_proj(varlen_attention(query, key, value, mask, dropout).flatten(2))
            attended = F.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal=mask is None)
        else:
            query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()
            attended = cache.attend(query, key, value)
        return self.c_proj(attended.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    """The feed-forward part of a block."""

    def __init__(self, config: GptConfig) -> None:
        super().__init__()
        self.c_fc = nn.Linear(config.width, 4 * config.width)
        self.c_proj = nn.Linear(4 * config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
    """A pre-norm transformer block."""

    def __init__(self, config: GptConfig) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.width, eps=config.norm_eps)
        self.attn = Attention(config)
        self.ln_2 = nn.LayerNorm(config.width, eps=config.norm_eps)
        self.mlp = Mlp(config)
        self.dropout = config.dropout

    def forward(self, x: Tensor, cache: LayerCache | None = None, mask: Tensor | None = None) -> Tensor:
        x = x + self.drop(self.attn(self.ln_1(x), cache, mask))
        return x + self.drop(self.mlp(self.ln_2(x)))

    def drop(self, x: Tensor) -> Tensor:
        """Applies dropout, and calls no operator at all where that would change nothing."""
        return F.dropout(x, self.dropout) if self.training and self.dropout else x


class Gpt(nn.Module):
    """GPT-2 with a tied head. Its parameters have the names of the published checkpoints."""

    # How tensor parallelism shards each layer.
    tensor_plan: ClassVar = {
        "wte": "rowwise",
        "attn.c_attn": "qkv_colwise",
        "mlp.c_fc": "colwise",
        "c_proj": "rowwise",
        "lm_head": "colwise_gather_output",
    }

    def __init__(self, config: GptConfig) -> None:
        super().__init__()
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.width)
        self.wpe = nn.Embedding(config.context, config.width)
        self.drop = nn.Dropout(config.dropout)
        self.h = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.ln_f = nn.LayerNorm(config.width, eps=config.norm_eps)
        self.lm_head = nn.Linear(config.width, config.vocab_size, bias=False)
        self.lm_head.weight = self.wte.weight
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                # As in GPT-2, the layers that add to the residual stream start smaller in a deeper model.
                std = 0.02 / math.sqrt(2 * config.layers) if "c_proj" in name else 0.02
                nn.init.normal_(weight, std=std)
            elif name.endswith("bias"):
                nn.init.zeros_(weight)

    def get_output_embeddings(self) -> nn.Linear:
        """Returns the head, under the method name by which optforge finds it in a transformers model."""
        return self.lm_head

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor | None = None,
        cache: list[LayerCache] | None = None,
        *,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        """Returns the logits of every position, or with a cache only those of the last.

        Args:
            input_ids: The tokens, (batch, length).
            positions: For decoding, the position of each token. Unlike `position_ids`, they never mark records.
            cache: For decoding, the cache of each layer.
            attention_mask: For training, 1 at real tokens and 0 at padding, as in transformers.
            position_ids: For training on packed rows, positions that start again with each record.
        """
        if positions is None and cache is None:
            return self.lm_head(
                self.decode_records(input_ids=input_ids, attention_mask=attention_mask, position_ids=position_ids)
            )
        x = self._embed(input_ids, positions)
        if cache is None:
            for block in self.h:
                x = block(x)
            return self.lm_head(self.ln_f(x))
        for index, block in enumerate(self.h):
            x = block(x, cache[index])
        return self.lm_head(self.ln_f(x[:, -1:]))

    def decode_records(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None
    ) -> Tensor:
        """Returns the hidden states that the head takes.

        `fusion.unpad` finds this method by its name. It calls it on one row of all real tokens, with their cu_seqlens
        as `attention_mask`.
        """
        x = self._embed(input_ids, position_ids)
        mask = attention_mask if is_varlen_mask(attention_mask) else _causal_mask(attention_mask, position_ids)
        for block in self.h:
            x = block(x) if mask is None else block(x, mask=mask)
        return self.ln_f(x)

    def _embed(self, input_ids: Tensor, positions: Tensor | None) -> Tensor:
        if positions is None:
            positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        return self.drop(self.wte(input_ids) + self.wpe(positions))


def _causal_mask(attention_mask: Tensor | None, position_ids: Tensor | None) -> Tensor | None:
    """Returns which keys each query sees, (batch, 1, length, length), or None for plain causal attention."""
    if attention_mask is not None:
        length = attention_mask.shape[1]
        real_keys = attention_mask.bool()[:, None, None]
        return real_keys.expand(-1, 1, length, -1).tril()
    if position_ids is None:
        return None
    # A record begins wherever the positions do not count up: positions [0, 1, 2, 0, 1] are records [1, 1, 1, 2, 2].
    record_ids = (position_ids.diff(prepend=position_ids[:, :1]) != 1).cumsum(1)
    is_same_record = record_ids[:, None, :, None] == record_ids[:, None, None, :]
    return is_same_record.tril()
