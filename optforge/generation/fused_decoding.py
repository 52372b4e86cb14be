"""Decodes one fp32 sequence on a CPU, with all of our GPT's blocks in one call of a C++ kernel.

A step reads every weight once, which empties the processor's caches. The Python between two layers then runs from
cold memory, and would take a fifth of the step. The kernel gets a table of addresses instead, with one row for each
block: those of its weights in the order of `block.parameters()`, and then those of its cached keys and values.
"""

import ctypes

import torch
from torch import nn

from optforge.generation.gpt_decoder import Decoder, Sampling
from optforge.models.gpt import Block, Gpt
from optforge.runtime import private
from optforge.techniques.cpu.streamed_linear import is_streamed


def has_standard_blocks(model: Gpt) -> bool:
    """Returns whether every block is exactly as `Block` builds it.

    The kernel computes that one block and reads its weights by address, so it would miss a hook, a replaced layer or
    a weight with another layout.
    """
    if type(model) is not Gpt or len(model.h) != model.config.layers:
        return False
    with torch.device("meta"):
        standard = _outline(Block(model.config))
    return all(_outline(block) == standard for block in model.h)


def _outline(block: nn.Module) -> list[object]:
    """Returns all that decides what a block computes, apart from the values of its weights."""
    outline: list[object] = [repr(block)]
    for weight in block.parameters():
        outline.append((weight.shape, weight.stride(), weight.dtype))
    for module in block.modules():
        has_replaced_forward = "forward" in vars(module) and not is_streamed(module)
        outline.append((type(module), private.has_forward_hooks(module), has_replaced_forward))
    return outline


class FusedDecoder(Decoder):
    """A decoder whose steps run in the kernel. The prompt still goes through the model's own forward pass."""

    def __init__(self, model: Gpt, capacity: int, sampling: Sampling, kernels: ctypes.CDLL) -> None:
        super().__init__(model, 1, capacity, sampling, fixed_shapes=False)
        self._kernels = kernels
        addresses = []
        for block, keys, values in zip(model.h, self.keys, self.values, strict=True):
            addresses.append([tensor.data_ptr() for tensor in (*block.parameters(), keys, values)])
        self._addresses = torch.tensor(addresses)

    def step(self) -> None:
        """Feeds the last token back in, and replaces it with the next one."""
        model = self.model
        config = model.config
        slot = self._filled - 1
        capacity = len(self._all_slots)
        # Indexing `_all_slots` raises past the end of the cache, where the kernel would write out of range.
        hidden = model.wte(self._tokens) + model.wpe(self._all_slots[slot])
        # The kernel changes `hidden` and the cache in place.
        self._kernels.gpt_blocks(
            self._addresses.data_ptr(),
            hidden.data_ptr(),
            config.layers,
            config.width,
            config.heads,
            capacity,
            slot,
            config.norm_eps,
            torch.get_num_threads(),
        )
        logits = model.lm_head(model.ln_f(hidden))
        self._tokens.copy_(self.sampling.choose(logits[:, -1]))
