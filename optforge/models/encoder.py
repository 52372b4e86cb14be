"""A text classifier of nn.MultiheadAttention blocks (`model=encoder`)."""

import torch
from torch import Tensor, nn


class EncoderBlock(nn.Module):
    """A pre-norm transformer block in which every token attends to all real tokens."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, heads, dropout=dropout, batch_first=True)
        inner = 4 * width
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width))
        self.drop = nn.Dropout(dropout)

    def forward(self, x: Tensor, padding: Tensor) -> Tensor:
        """Transforms `x` (batch, length, width). `padding` (batch, length) is true at the tokens to ignore."""
        normed = self.attention_norm(x)
        x = x + self.drop(self._attend(normed, padding))
        return x + self.drop(self.mlp(x))

    def _attend(self, x: Tensor, padding: Tensor) -> Tensor:
        attended, _ = self.attention(x, x, x, key_padding_mask=padding, need_weights=False)
        return attended


class Encoder(nn.Module):
    """Classifies a text by the mean of the final hidden states of its real tokens."""

    def __init__(
        self, vocab_size: int, context: int, classes: int, layers: int, width: int, heads: int, dropout: float
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(context, width)
        nn.init.normal_(self.positions.weight, std=0.02)
        self.blocks = nn.ModuleList(EncoderBlock(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        """Returns the logits (batch, classes). `attention_mask` is 1 at real tokens and 0 at padding."""
        x = self.tokens(input_ids) + self.positions(torch.arange(input_ids.shape[1], device=input_ids.device))
        padding = attention_mask == 0
        for block in self.blocks:
            x = block(x, padding)
        real = self.norm(x).masked_fill(padding[..., None], 0)
        return self.head(real.sum(1) / attention_mask.sum(1, keepdim=True))
