"""Decodes a batch of prompts with our GPT-2 and a preallocated cache."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from optforge.models.gpt import Gpt, LayerCache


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


class Decoder:
    """Prompts are padded on the left, so that all write to one slot. All state changes in place, as a graph needs."""

    def __init__(self, model: Gpt, batch: int, capacity: int, sampling: Sampling, fixed_shapes: bool) -> None:
        """Without `fixed_shapes`, attention reads only the part of the cache that is filled."""
        config, weight = model.config, model.wte.weight
        self.model, self.sampling, self.fixed_shapes = model, sampling, fixed_shapes
        capacity += -capacity % 8  # attention kernels would otherwise pad the mask in every layer
        shape = (batch, config.heads, capacity, config.width // config.heads)
        self._cache = [(weight.new_zeros(shape), weight.new_zeros(shape)) for _ in range(config.layers)]
        self._all_slots = torch.arange(capacity, device=weight.device)
        self._cursor = self._all_slots.new_zeros(1)
        self._padding = self._all_slots.new_zeros(batch, 1)
        self._tokens = self._all_slots.new_zeros(batch, 1)
        self._filled = 0
        self.run_step: Callable[[], object] = self.step  # may be replaced by a captured version

    def generate(self, prompts: Sequence[Sequence[int]], new_tokens: int) -> Iterator[Tensor]:
        """Yields each step's tokens, one for each prompt, without waiting for the device."""
        longest = max(map(len, prompts))
        padding = [[longest - len(prompt)] for prompt in prompts]
        padded = [[0] * count + list(prompt) for (count,), prompt in zip(padding, prompts, strict=True)]
        self._padding.copy_(torch.tensor(padding))
        self._cursor.fill_(longest)
        self._filled = longest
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
        known = self._all_slots if self.fixed_shapes else self._all_slots[: self._filled]
        real = (known >= self._padding)[:, None, None, :]
        # Padding attends to itself, since a row with nothing to attend to would be NaN.
        visible = (real & (known <= slots[:, None])) | (known == slots[:, None])
        bias = torch.where(visible, 0.0, float("-inf")).to(self._cache[0][0].dtype)
        parts = (
            self._cache
            if self.fixed_shapes
            else [(k[:, :, : len(known)], v[:, :, : len(known)]) for k, v in self._cache]
        )
        cache = [LayerCache(keys, values, slots, bias) for keys, values in parts]
        logits = self.model(tokens, (slots - self._padding).clamp(min=0), cache)
        self._tokens.copy_(self.sampling.choose(logits[:, -1]))
