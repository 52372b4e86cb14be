"""Quantizes a matrix to nf4 or int8. dequantize.py decodes it.

A quantized matrix is one int8 tensor. Each row has its codes, and then a bf16 scale for every 64 of them. In nf4, a
weight of (rows, 128) becomes (rows, 68): 64 bytes that hold two codes each, and two scales of two bytes.

The codes are those that torchao chooses. Its tensor subclasses cannot be used as they are, since they take only sizes
that divide by their blocks and by the ranks. Here no row needs another, so any rank can hold any rows. The decoded
values are bf16, and quantizing them again gives the same codes.
"""

import functools
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from optforge.kernels.dequantize import dequantize
from optforge.kernels.formats import BLOCK, NF4_LEVELS, blocks_in
from optforge.runtime.quiet import no_logging
from optforge.runtime.world import tracing_alone

_ELEMENTS_AT_ONCE = {"cpu": 2**19, "cuda": 2**20}  # Each element takes a few floats of scratch memory.
# nf4's levels have four decimals, so every point halfway between two of them is a multiple of one over this.
_NF4_GRID = 20_000
_BYTES_OF_A_SCALE = 2


@dataclass(frozen=True)
class QuantizedLayout:
    """How one matrix is quantized.

    Attributes:
        bits: 4 for nf4, and 8 for int8.
        columns: The matrix's own number of columns, which the quantized tensor does not show.
        dtype: The dtype that the matrix had, and to which it is decoded.
    """

    bits: int
    columns: int
    dtype: torch.dtype

    def encode(self, weight: Tensor, device: torch.device) -> Tensor:
        """Returns the quantized form, on `device`, of a matrix, of some of its rows, or of a stack of matrices."""
        if weight.ndim > 2:
            return self.encode(weight.flatten(0, -2), device).unflatten(0, weight.shape[:-1])
        bytes_of_a_block = BLOCK * self.bits // 8 + _BYTES_OF_A_SCALE
        bytes_of_a_row = blocks_in(self.columns) * bytes_of_a_block
        quantized = torch.empty(len(weight), bytes_of_a_row, dtype=torch.int8, device=device)
        if tracing_alone.get():  # An estimate needs only the size.
            return quantized

        rows_at_once = max(1, _ELEMENTS_AT_ONCE[device.type] // self.columns)
        quantize_blocks = _as_nf4 if self.bits == 4 else _as_int8
        for start in range(0, len(weight), rows_at_once):
            part = slice(start, start + rows_at_once)
            # The values pass through bf16, so that the result does not depend on the dtype they were loaded in.
            rows = weight.detach()[part].to(device, torch.bfloat16).float()
            blocks = F.pad(rows, (0, -self.columns % BLOCK)).reshape(-1, BLOCK)
            codes, scales = quantize_blocks(blocks)
            bytes_by_row = [each.view(torch.int8).view(len(rows), -1) for each in (codes, scales)]
            quantized[part] = torch.cat(bytes_by_row, dim=1)
        return quantized

    def decode(self, quantized: Tensor) -> Tensor:
        """Returns the matrix, or the stack of them, that `quantized` stands for."""
        return dequantize(quantized, self.bits, self.columns, self.dtype)

    def rounded(self, weight: Tensor) -> Tensor:
        """Returns the values that `weight` has once it is quantized."""
        return self.decode(self.encode(weight, weight.device))


@functools.cache
def torchao_quantization() -> ModuleType:
    """Imports `torchao.quantization`, without the messages that it logs."""
    with no_logging():
        import torchao.quantization
    return torchao.quantization


def _as_nf4(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the codes of (blocks, 64) values, and each block's scale, which is its largest magnitude.

    torchao compares each value with all 16 levels. Looking its cell of a grid up in a table is many times as fast, and
    gives the same code for every pair of a bf16 value and a bf16 scale.
    """
    scales = blocks.abs().amax(1, keepdim=True)
    shares = (blocks / scales).nan_to_num_(nan=-1.0)  # A block of zeros gets the first code.
    cells = shares.mul_(_NF4_GRID).ceil_().add_(_NF4_GRID).int()
    codes = _nf4_code_of_each_cell(blocks.device).index_select(0, cells.flatten())
    return torch.add(codes[1::2], codes[::2], alpha=16), scales.bfloat16()


@functools.cache
def _nf4_code_of_each_cell(device: torch.device) -> Tensor:
    """Returns the nearest level's code for each cell of the grid from -1 to 1. A cell includes its upper end."""
    levels = np.round(np.array(NF4_LEVELS) * _NF4_GRID)
    halfway = (levels[:-1] + levels[1:]) / 2
    codes = np.searchsorted(halfway, np.arange(-_NF4_GRID, _NF4_GRID + 1))
    return torch.from_numpy(codes.astype(np.uint8)).to(device)


def _as_int8(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the codes of (blocks, 64) values, and each block's scale.

    The value with the largest magnitude gets the code -128, whatever its sign. So its scale is exact in bf16.
    """
    largest = blocks.gather(1, blocks.abs().argmax(1, keepdim=True))
    scales = largest / -128
    divisors = scales.masked_fill(scales == 0, 1)
    zero_points = torch.zeros_like(scales)
    codes = torchao_quantization().quantize_affine(blocks, (1, BLOCK), divisors, zero_points, torch.int8)
    return codes, scales.bfloat16()
