"""A matrix as one int8 tensor: each row has its codes, and then a bf16 scale for every 64 of them.

torchao chooses the codes. Its own tensors cannot be used as they are: they take only sizes that divide by their blocks
and by the ranks. Here a row needs no other, so any rank can hold any rows. The decoded values are bf16, and encode to
themselves.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from optforge.errors import import_extra
from optforge.runtime.quiet import no_logging
from optforge.runtime.world import tracing_alone

BLOCK = 64
# From QLoRA (Dettmers et al., 2023): quantiles of a normal distribution.
NF4_LEVELS = (-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0)
NF4_LEVELS += (0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1)  # type: ignore[assignment]
_ENCODED_AT_ONCE = {"cpu": 2**15, "cuda": 2**20}  # torchao takes 32 floats for each


@dataclass(frozen=True)
class Packing:
    bits: int
    columns: int
    dtype: torch.dtype  # that the weight had

    def encode(self, weight: Tensor, device: torch.device) -> Tensor:
        blocks = -(-self.columns // BLOCK)
        packed = torch.empty(len(weight), blocks * (BLOCK * self.bits // 8 + 2), dtype=torch.int8, device=device)
        each = max(1, _ENCODED_AT_ONCE[device.type] // self.columns)
        for start in () if tracing_alone.get() else range(0, len(weight), each):
            # By way of bf16, so that the result does not hang on the precision that the weight was loaded in.
            rows = weight.detach()[start : start + each].to(device, torch.bfloat16).float()
            values = F.pad(rows, (0, -self.columns % BLOCK)).reshape(-1, BLOCK)
            parts = (_as_nf4 if self.bits == 4 else _as_int8)(values)
            packed[start : start + each] = torch.cat([part.view(torch.int8).view(len(rows), -1) for part in parts], 1)
        return packed

    def decode(self, packed: Tensor) -> Tensor:
        return decoded(packed, self.bits, self.columns).to(self.dtype).contiguous()

    def rounded(self, weight: Tensor) -> Tensor:
        return self.decode(self.encode(weight, weight.device))


def decoded(packed: Tensor, bits: int, columns: int) -> Tensor:
    rows, blocks = len(packed), -(-columns // BLOCK)
    codes, scales = packed[:, : -2 * blocks], packed[:, -2 * blocks :].view(torch.bfloat16)
    if bits == 4:
        values = _pairs_of_levels(packed.device).index_select(0, codes.view(torch.uint8).int().flatten())
        values = values.view(torch.bfloat16)
    else:
        values = codes.bfloat16()
    return values.view(rows, blocks, BLOCK).mul_(scales[..., None]).flatten(1)[:, :columns]


@functools.cache
def _pairs_of_levels(device: torch.device) -> Tensor:
    """The two values of each byte, as one integer."""
    pairs = [(high, low) for high in NF4_LEVELS for low in NF4_LEVELS]
    return torch.tensor(pairs, dtype=torch.bfloat16, device=device).view(torch.int32).flatten()


@functools.cache
def torchao_quantization() -> Any:
    with no_logging():
        return import_extra("torchao", "quantization", "Quantizing a weight").quantization


def _as_nf4(blocks: Tensor) -> tuple[Tensor, Tensor]:
    return torchao_quantization().to_nf4(blocks, BLOCK, 1).quantized_data, blocks.abs().amax(1).bfloat16()


def _as_int8(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The largest value of a block, whatever its sign, becomes -128. So the scale is exact."""
    scales = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -128
    divisors = scales.masked_fill(scales == 0, 1)
    return torchao_quantization().quantize_affine(
        blocks, (1, BLOCK), divisors, torch.zeros_like(scales), torch.int8
    ), scales.bfloat16()
