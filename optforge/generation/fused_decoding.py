"""Decodes one fp32 sequence on a CPU with all of GPT-2's blocks in one call.

Reading the weights empties the caches, so the Python between two layers would take a fifth of a step.
"""

import ctypes

import torch
from torch import nn

from optforge.generation.gpt_decoder import Decoder, Sampling
from optforge.models.gpt import Block, Gpt
from optforge.runtime import private
from optforge.techniques.cpu.streamed_linear import is_streamed


def has_standard_blocks(model: Gpt) -> bool:
    """The kernel knows one block, and reads its weights by their addresses."""

    def own_forward(part: nn.Module) -> bool:
        return "forward" in vars(part) and not is_streamed(part)

    def outline(block: nn.Module) -> list[object]:
        weights = [(w.shape, w.stride(), w.dtype) for w in block.parameters()]
        parts = [(type(part), private.has_forward_hooks(part), own_forward(part)) for part in block.modules()]
        return [repr(block), weights, parts]

    with torch.device("meta"):
        standard = outline(Block(model.config))
    return type(model) is Gpt and [outline(block) for block in model.h] == [standard] * model.config.layers


class FusedDecoder(Decoder):
    """The prompt goes through the model's own forward pass."""

    def __init__(self, model: Gpt, capacity: int, sampling: Sampling, kernels: ctypes.CDLL) -> None:
        super().__init__(model, 1, capacity, sampling, fixed_shapes=False)
        self._kernels = kernels
        layers = zip(model.h, self.keys, self.values, strict=True)
        addresses = [[tensor.data_ptr() for tensor in (*block.parameters(), *cache)] for block, *cache in layers]
        self._addresses = torch.tensor(addresses)

    def step(self) -> None:
        model, config, slot, capacity = self.model, self.model.config, self._filled - 1, len(self._all_slots)
        x = model.wte(self._tokens) + model.wpe(self._all_slots[slot])  # raises past the end of the cache
        sizes = config.layers, config.width, config.heads, capacity, slot
        threads = torch.get_num_threads()
        self._kernels.gpt_blocks(self._addresses.data_ptr(), x.data_ptr(), *sizes, config.norm_eps, threads)
        self._tokens.copy_(self.sampling.choose(model.lm_head(model.ln_f(x))[:, -1]))
