"""Decodes a batch of prompts with our GPT-2 and a preallocated cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from optforge.models.gpt import Gpt, LayerCache

_SPARE = 8  # features; attention kernels take head sizes in multiples of this
_FAR = 2.0**10  # fits in fp16, and its square, summed in fp32, is far past any real score


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None

    def choose(self, logits: Tensor) -> Tensor:
        if self.temperature == 0:
            return logits.argmax(-1, keepdim=True)
        scores = logits.float() / self.temperature
        if self.top_k is not None and self.top_k < scores.shape[-1]:
            scores = scores.masked_fill(scores < scores.topk(self.top_k).values[:, -1:], float("-inf"))
        # The Gumbel-max trick: unlike torch.multinomial, it never reads a value on the host.
        return (scores - torch.empty_like(scores).exponential_().log()).argmax(-1, keepdim=True)


@dataclass(frozen=True)
class _MaskedByKeys(LayerCache):
    """For flash attention, which takes no mask on CUDA.

    Each head gets spare features. They are large in a query, zero in a key that counts, and large and negative in
    padding and empty slots, whose scores thus come to nothing in the softmax.
    """

    spare: Tensor  # (batch, 1, new tokens, _SPARE): those of the new keys

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        size = query.shape[3]
        query, value = F.pad(query, (0, _SPARE), value=_FAR), F.pad(value, (0, _SPARE))
        key = torch.cat([key, self.spare.expand(*key.shape[:3], -1)], 3)
        self.keys.index_copy_(2, self.slots, key)
        self.values.index_copy_(2, self.slots, value)
        is_prompt = query.shape[2] > 1
        key, value = (key, value) if is_prompt else (self.keys, self.values)
        return F.scaled_dot_product_attention(query, key, value, is_causal=is_prompt, scale=size**-0.5)[..., :size]


class Decoder:
    """Prompts are padded on the left, so that all write to one slot. All state changes in place, as a graph needs."""

    def __init__(
        self, model: Gpt, batch: int, capacity: int, sampling: Sampling, fixed_shapes: bool, mask_by_keys: bool = False
    ) -> None:
        """Without `fixed_shapes`, attention reads only the part of the cache that is filled."""
        config, weight = model.config, model.wte.weight
        self.model, self.sampling, self.fixed_shapes, self.mask_by_keys = model, sampling, fixed_shapes, mask_by_keys
        capacity += -capacity % 8  # attention kernels would otherwise pad the mask in every layer
        shape = (batch, config.heads, capacity, config.width // config.heads + _SPARE * mask_by_keys)
        self.keys, self.values = ([weight.new_zeros(shape) for _ in range(config.layers)] for _ in range(2))
        self._all_slots = torch.arange(capacity, device=weight.device)
        self._cursor = self._all_slots.new_zeros(1)
        self._padding = self._all_slots.new_zeros(batch, 1)
        self._tokens = self._all_slots.new_zeros(batch, 1)
        self._filled, self._is_padded = 0, False
        self.run_step: Callable[[], object] = self.step  # may be replaced by a captured version

    def generate(self, prompts: Sequence[Sequence[int]], new_tokens: int) -> Iterator[Tensor]:
        """Yields each step's tokens, one for each prompt, without waiting for the device."""
        longest = max(map(len, prompts))
        padding = [[longest - len(prompt)] for prompt in prompts]
        padded = [[0] * count + list(prompt) for (count,), prompt in zip(padding, prompts, strict=True)]
        self._padding.copy_(torch.tensor(padding))
        self._cursor.fill_(longest)
        self._filled, self._is_padded = longest, min(map(len, prompts)) < longest
        for keys in self.keys if self.mask_by_keys else ():
            keys[..., -_SPARE:] = -_FAR
        self._advance(torch.tensor(padded, device=self._tokens.device), self._all_slots[:longest].clone())
        yield self._tokens[:, 0].clone()
        for _ in range(new_tokens - 1):
            self._filled += 1
            self.run_step()
            yield self._tokens[:, 0].clone()

    def step(self) -> None:
        self._advance(self._tokens, self._cursor)
        self._cursor += 1

    def _advance(self, tokens: Tensor, slots: Tensor) -> None:
        positions = slots - self._padding
        logits = self.model(tokens, positions.clamp(min=0), self._caches(slots, positions))
        self._tokens.copy_(self.sampling.choose(logits[:, -1]))

    def _caches(self, slots: Tensor, positions: Tensor) -> list[LayerCache]:
        layers = list(zip(self.keys, self.values, strict=True))
        if not self.fixed_shapes:
            layers = [(keys.narrow(2, 0, self._filled), values.narrow(2, 0, self._filled)) for keys, values in layers]
        if self.mask_by_keys:
            spare = torch.where(positions < 0, -_FAR, 0.0).to(self.keys[0].dtype)[:, None, :, None]
            return [_MaskedByKeys(*layer, slots, None, spare.expand(-1, -1, -1, _SPARE)) for layer in layers]
        sees_gaps = self._is_padded or (self.fixed_shapes and len(slots) == 1)
        visible = self._mask(slots, layers[0][0].shape[2]) if sees_gaps else None
        return [LayerCache(*layer, slots, visible) for layer in layers]

    def _mask(self, slots: Tensor, length: int) -> Tensor:
        known = self._all_slots[:length]
        real = (known >= self._padding)[:, None, None, :]
        # Padding attends to itself, since a row with nothing to attend to would be NaN.
        visible = (real & (known <= slots[:, None])) | (known == slots[:, None])
        return torch.where(visible, 0.0, float("-inf")).to(self.keys[0].dtype)
