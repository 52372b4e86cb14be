"""Decodes a batch of prompts with our GPT and a preallocated key/value cache.

The prompts are padded on the left, so that in each step all sequences write to the same slot of the cache. For the
prompts [5, 8, 2] and [7], with "." for padding:

    slot         0   1   2   3
    sequence 0   5   8   2   next      positions 0 1 2 3
    sequence 1   .   .   7   next      positions . . 0 1

A token's position is thus its slot less the padding of its sequence. All state of a step lives in tensors that change
in place, and no value is read on the host, so a CUDA graph can capture one step and replay it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from optforge.models.gpt import Gpt, LayerCache

# Attention kernels take head sizes and mask lengths in multiples of this.
_ALIGNMENT = 8
_MASK_FEATURES = _ALIGNMENT
# This value fits in fp16, and its square, summed in fp32, is far past any real score.
_LARGE = 2.0**10


@dataclass(frozen=True)
class Sampling:
    """How the next token is chosen.

    Attributes:
        temperature: What the logits are divided by before sampling. 0 takes the most likely token.
        top_k: If given, only this many of the most likely tokens can be drawn.
    """

    temperature: float = 0.0
    top_k: int | None = None

    def choose(self, logits: Tensor) -> Tensor:
        """Returns one token for each row of `logits` (batch, vocabulary), as (batch, 1)."""
        if self.temperature == 0:
            return logits.argmax(-1, keepdim=True)
        scores = logits.float() / self.temperature
        if self.top_k is not None and self.top_k < scores.shape[-1]:
            lowest_kept = scores.topk(self.top_k).values[:, -1:]
            scores = scores.masked_fill(scores < lowest_kept, float("-inf"))
        # This is the Gumbel-max trick. Unlike torch.multinomial, it never reads a value on the host.
        negative_gumbel_noise = torch.empty_like(scores).exponential_().log()
        return (scores - negative_gumbel_noise).argmax(-1, keepdim=True)


@dataclass(frozen=True)
class _MaskedByKeys(LayerCache):
    """A cache that hides padding and empty slots without a mask, which flash attention does not take on CUDA.

    Each head gets 8 more features. They are 1024 in every query, 0 in a real key, and -1024 in a key to hide. That
    adds nothing to the score of a real key, and -8 * 1024**2 to that of a hidden one, whose softmax weight is then 0.

    Attributes:
        mask_features: The added features of the new keys, (batch, 1, new tokens, 8).
    """

    mask_features: Tensor

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        head_size = query.shape[3]
        query = F.pad(query, (0, _MASK_FEATURES), value=_LARGE)
        value = F.pad(value, (0, _MASK_FEATURES))  # The kernel wants one head size for all three.
        key = torch.cat([key, self.mask_features.expand(*key.shape[:3], -1)], 3)
        self.keys.index_copy_(2, self.slots, key)
        self.values.index_copy_(2, self.slots, value)
        is_prompt = query.shape[2] > 1
        if not is_prompt:
            key = self.keys
            value = self.values
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=is_prompt, scale=head_size**-0.5)
        return attended[..., :head_size]


class Decoder:
    """Holds the cache of one batch, and generates from it.

    Attributes:
        keys: Each layer's cached keys, (batch, heads, capacity, head size).
        values: Each layer's cached values, of the same shape.
        run_step: What `generate` calls for each step. The owner may replace it with a CUDA graph of `step`.
    """

    def __init__(
        self, model: Gpt, batch: int, capacity: int, sampling: Sampling, fixed_shapes: bool, mask_by_keys: bool = False
    ) -> None:
        """Allocates the cache.

        Args:
            model: The model to decode with.
            batch: The number of prompts.
            capacity: The most tokens that a sequence will have, with its prompt.
            sampling: How each token is chosen.
            fixed_shapes: Whether attention reads all slots in every step. Otherwise it reads only the filled ones.
            mask_by_keys: Whether to hide slots as `_MaskedByKeys` does, for a kernel that takes no mask.
        """
        self.model = model
        self.sampling = sampling
        self.fixed_shapes = fixed_shapes
        self.mask_by_keys = mask_by_keys
        self.run_step: Callable[[], object] = self.step

        config = model.config
        weight = model.wte.weight
        # With any other capacity, attention kernels would pad the mask in every layer.
        capacity = math.ceil(capacity / _ALIGNMENT) * _ALIGNMENT
        head_size = config.width // config.heads
        if mask_by_keys:
            head_size += _MASK_FEATURES
        shape = (batch, config.heads, capacity, head_size)
        self.keys = [weight.new_zeros(shape) for _ in range(config.layers)]
        self.values = [weight.new_zeros(shape) for _ in range(config.layers)]

        self._all_slots = torch.arange(capacity, device=weight.device)
        self._next_slot = self._all_slots.new_zeros(1)
        self._padding = self._all_slots.new_zeros(batch, 1)  # How many slots of each sequence are padding.
        self._tokens = self._all_slots.new_zeros(batch, 1)  # The newest token of each sequence.
        self._filled = 0  # How many slots are in use, with that of the running step.
        self._is_padded = False

    def generate(self, prompts: Sequence[Sequence[int]], new_tokens: int) -> Iterator[Tensor]:
        """Yields each step's tokens, one for each prompt, without waiting for the device."""
        longest = max(map(len, prompts))
        padding = [longest - len(prompt) for prompt in prompts]
        padded_prompts = [[0] * count + list(prompt) for count, prompt in zip(padding, prompts, strict=True)]
        self._padding.copy_(torch.tensor(padding)[:, None])
        self._is_padded = any(padding)
        self._next_slot.fill_(longest)
        self._filled = longest
        if self.mask_by_keys:
            # Every slot is hidden until a real key is written to it.
            for keys in self.keys:
                keys[..., -_MASK_FEATURES:] = -_LARGE

        self._advance(torch.tensor(padded_prompts, device=self._tokens.device), self._all_slots[:longest].clone())
        yield self._tokens[:, 0].clone()
        for _ in range(new_tokens - 1):
            self._filled += 1
            self.run_step()
            yield self._tokens[:, 0].clone()

    def step(self) -> None:
        """Feeds the last tokens back in, and replaces them with the next ones."""
        self._advance(self._tokens, self._next_slot)
        self._next_slot += 1

    def _advance(self, tokens: Tensor, slots: Tensor) -> None:
        """Runs the model on `tokens` (batch, new tokens), which go into `slots`, and chooses the tokens after them."""
        positions = slots - self._padding  # They are negative at padding.
        logits = self.model(tokens, positions.clamp(min=0), self._layer_caches(slots, positions))
        self._tokens.copy_(self.sampling.choose(logits[:, -1]))

    def _layer_caches(self, slots: Tensor, positions: Tensor) -> list[LayerCache]:
        layers = list(zip(self.keys, self.values, strict=True))
        length = len(self._all_slots)
        if not self.fixed_shapes:
            length = self._filled
            layers = [(keys.narrow(2, 0, length), values.narrow(2, 0, length)) for keys, values in layers]

        if self.mask_by_keys:
            feature = torch.where(positions < 0, -_LARGE, 0.0).to(self.keys[0].dtype)
            mask_features = feature[:, None, :, None].expand(-1, -1, -1, _MASK_FEATURES)
            return [_MaskedByKeys(keys, values, slots, None, mask_features) for keys, values in layers]

        # A prompt without padding attends causally to itself, and so never reads the empty slots.
        reads_empty_slots = self.fixed_shapes and len(slots) == 1
        mask = self._mask(slots, length) if self._is_padded or reads_empty_slots else None
        return [LayerCache(keys, values, slots, mask) for keys, values in layers]

    def _mask(self, slots: Tensor, length: int) -> Tensor:
        """Returns the additive mask (batch, 1, new tokens, length) over the first `length` slots."""
        key_slots = self._all_slots[:length]
        query_slots = slots[:, None]
        is_real = (key_slots >= self._padding)[:, None, None, :]
        # Padding attends to itself, since a row with nothing to attend to would be NaN.
        visible = (is_real & (key_slots <= query_slots)) | (key_slots == query_slots)
        return torch.where(visible, 0.0, float("-inf")).to(self.keys[0].dtype)
