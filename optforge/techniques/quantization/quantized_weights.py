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

from optforge.kernels.dequantize import dequantize
from optforge.kernels.formats import BLOCK, blocks_in
from optforge.runtime.quiet import no_logging
from optforge.runtime.world import tracing_alone

_ENCODED_AT_ONCE = {"cpu": 2**15, "cuda": 2**20}  # torchao takes 32 floats for each


@dataclass(frozen=True)
class QuantizedLayout:
    bits: int
    columns: int
    dtype: torch.dtype  # that the weight had

    def encode(self, weight: Tensor, device: torch.device) -> Tensor:
        blocks = blocks_in(self.columns)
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
        return dequantize(packed, self.bits, self.columns, self.dtype)

    def rounded(self, weight: Tensor) -> Tensor:
        return self.decode(self.encode(weight, weight.device))


@functools.cache
def torchao_quantization() -> Any:
    with no_logging():
        import torchao.quantization
    return torchao.quantization


def _as_nf4(blocks: Tensor) -> tuple[Tensor, Tensor]:
    return torchao_quantization().to_nf4(blocks, BLOCK, 1).quantized_data, blocks.abs().amax(1).bfloat16()


def _as_int8(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The largest value of a block, whatever its sign, becomes -128. So the scale is exact."""
    scales = blocks.gather(1, blocks.abs().argmax(1, keepdim=True)) / -128
    divisors = scales.masked_fill(scales == 0, 1)
    return torchao_quantization().quantize_affine(
        blocks, (1, BLOCK), divisors, torch.zeros_like(scales), torch.int8
    ), scales.bfloat16()
