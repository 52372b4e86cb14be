"""GPT-2, with an optional key/value cache for decoding."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optforge.kernels.varlen_attention import is_cu_seqlens, varlen_attention


@dataclass(frozen=True)
class GptConfig:
    vocab_size: int = 256
    context: int = 1024
    layers: int = 4
    width: int = 128
    heads: int = 4
    dropout: float = 0.0
    norm_eps: float = 1e-5


@dataclass(frozen=True)
class LayerCache:
    keys: Tensor  # (batch, heads, capacity, head size), as are the values
    values: Tensor
    slots: Tensor  # where the new tokens go
    # (batch, 1, new tokens, capacity): the slots that each new token attends to. None for all up to its own, when the
    # new tokens are a whole prompt or one token in the last slot.
    visible: Tensor | None

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.keys.index_copy_(2, self.slots, key)
        self.values.index_copy_(2, self.slots, value)
        if self.visible is None and query.shape[2] > 1:
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return F.scaled_dot_product_attention(query, self.keys, self.values, attn_mask=self.visible)


class Attention(nn.Module):
    def __init__(self, config: GptConfig) -> None:
        super().__init__()
        self.heads, self.dropout = config.heads, config.dropout
        self.c_attn = nn.Linear(config.width, 3 * config.width)
        self.c_proj = nn.Linear(config.width, config.width)

    def forward(self, x: Tensor, cache: LayerCache | None, mask: Tensor | None = None) -> Tensor:
        parts = self.c_attn(x).view(*x.shape[:2], 3, self.heads, -1)
        if cache is None:
            # Unbound first, so that the backward pass stacks the three gradients in the layout of `parts`.
            query, key, value = (part.transpose(1, 2) for part in parts.unbind(2))
            dropout = self.dropout if self.training else 0.0
            if mask is not None and is_cu_seqlens(mask):
                return self.c_proj(varlen_attention(query, key, value, mask, dropout).flatten(2))
            mixed = F.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal=mask is None)
        else:
            mixed = cache.attend(*parts.permute(2, 0, 3, 1, 4).unbind())
        return self.c_proj(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, config: GptConfig) -> None:
        super().__init__()
        self.c_fc = nn.Linear(config.width, 4 * config.width)
        self.c_proj = nn.Linear(4 * config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.c_proj(F.gelu(self.c_fc(x), approximate="tanh"))


class Block(nn.Module):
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
        return F.dropout(x, self.dropout) if self.training and self.dropout else x


class Gpt(nn.Module):
    """The parameters have the names of the published checkpoints."""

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
            if weight.ndim == 2:  # the layers that add to the residual stream start smaller
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * config.layers) if "c_proj" in name else 0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(weight)

    def get_output_embeddings(self) -> nn.Linear:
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
        """Logits for every position, or with a cache for the last only. The keywords are as in transformers."""
        if positions is None and cache is None:
            inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
            return self.lm_head(self.decode_records(**inputs))  # type: ignore[arg-type]
        x = self._embed(input_ids, positions)
        for index, block in enumerate(self.h):
            x = block(x) if cache is None else block(x, cache[index])
        return self.lm_head(self.ln_f(x if cache is None else x[:, -1:]))

    def decode_records(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, position_ids: Tensor | None = None
    ) -> Tensor:
        """All that comes before the head. fusion.unpad calls it on one row."""
        x = self._embed(input_ids, position_ids)
        mask = attention_mask if is_cu_seqlens(attention_mask) else _visible(attention_mask, position_ids)
        for block in self.h:
            x = block(x) if mask is None else block(x, mask=mask)
        return self.ln_f(x)

    def _embed(self, input_ids: Tensor, positions: Tensor | None) -> Tensor:
        if positions is None:
            positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        return self.drop(self.wte(input_ids) + self.wpe(positions))


def _visible(attention_mask: Tensor | None, position_ids: Tensor | None) -> Tensor | None:
    """With no attention mask, a record begins wherever the positions do not count up."""
    if attention_mask is not None:
        return attention_mask.bool()[:, None, None].expand(-1, 1, attention_mask.shape[1], -1).tril()
    if position_ids is None:
        return None
    records = (position_ids.diff(prepend=position_ids[:, :1]) != 1).cumsum(1)
    return (records[:, None, :, None] == records[:, None, None, :]).tril()
