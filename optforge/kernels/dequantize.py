"""Decodes an nf4 or int8 matrix, as one kernel.

A quantized matrix is one int8 tensor. Each row has its codes, and then a bf16 scale for every 64 of them. Two nf4 codes
share a byte, the first in its upper half. A value is its level times its scale, rounded to bf16, whatever dtype is
asked for. So a model sees the same weights in every precision.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from optforge.kernels.checked import Kernel, Variant
from optforge.kernels.formats import BLOCK, NF4_LEVELS, blocks_in


def dequantize(quantized: Tensor, bits: int, columns: int, dtype: torch.dtype) -> Tensor:
    """Returns the matrix of (rows, `columns`) in `dtype`. `bits` is 4 for nf4, and 8 for int8.

    A stack of quantized matrices gives a stack.
    """
    if quantized.ndim > 2:
        return dequantize(quantized.flatten(0, -2), bits, columns, dtype).view(*quantized.shape[:-1], columns)
    if not len(quantized):  # A rank may hold no row of a small weight.
        return quantized.new_empty(0, columns, dtype=dtype)
    return DEQUANTIZE(quantized, bits, columns, dtype)


def _reference(quantized: Tensor, bits: int, columns: int, dtype: torch.dtype) -> Tensor:
    blocks = blocks_in(columns)
    bytes_of_scales = 2 * blocks
    codes = quantized[:, :-bytes_of_scales]
    scales = quantized[:, -bytes_of_scales:].view(torch.bfloat16)
    if bits == 4:
        pairs = _pairs_of_levels(quantized.device).index_select(0, codes.view(torch.uint8).int().flatten())
        levels = pairs.view(torch.bfloat16)
    else:
        levels = codes.bfloat16()
    values = levels.view(len(quantized), blocks, BLOCK).mul_(scales[..., None])
    return values.flatten(1)[:, :columns].to(dtype).contiguous()


@functools.cache
def _pairs_of_levels(device: torch.device) -> Tensor:
    """Returns the two bf16 levels of each possible byte as one int32, so that one look-up decodes both."""
    pairs = [(high, low) for high in NF4_LEVELS for low in NF4_LEVELS]
    return torch.tensor(pairs, dtype=torch.bfloat16, device=device).view(torch.int32).flatten()


def _on_gpu(quantized: Tensor, bits: int, columns: int, dtype: torch.dtype) -> Tensor:
    from optforge.kernels.dequantize_triton import launch

    values = _like(quantized, bits, columns, dtype)
    launch(quantized.contiguous(), values, bits)
    return values


def _like(quantized: Tensor, bits: int, columns: int, dtype: torch.dtype) -> Tensor:
    return quantized.new_empty(quantized.shape[0], columns, dtype=dtype)


def _variant(quantized: Tensor, bits: int, columns: int, dtype: torch.dtype) -> Variant:
    return bits, columns, dtype


def _example(bits: int, columns: int, dtype: torch.dtype) -> Any:
    rows = 3
    codes = torch.randint(-128, 128, (rows, blocks_in(columns) * BLOCK * bits // 8), dtype=torch.int8)
    scales = torch.randn(rows, blocks_in(columns), dtype=torch.bfloat16)
    return torch.cat([codes, scales.view(torch.int8)], 1), bits, columns, dtype


DEQUANTIZE = Kernel("dequantize", fast=_on_gpu, reference=_reference, variant=_variant, example=_example, like=_like)
