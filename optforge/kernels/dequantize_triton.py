# mypy: ignore-errors
"""The GPU kernel of dequantize.py. Each program decodes BLOCKS blocks of 64 values, which may span several rows.

The 16 levels of nf4 are constants of the kernel, two bf16 values to a 32-bit word. A table in the GPU's memory would
have to outlive the call, which the memory pool of a CUDA graph does not allow.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from optforge.kernels import formats

_BLOCKS_A_PROGRAM = 64
_BLOCK = tl.constexpr(formats.BLOCK)
_LEVEL_WORDS = torch.tensor(formats.NF4_LEVELS, dtype=torch.bfloat16, device="cpu").view(torch.int32).tolist()
_WORD_0, _WORD_1, _WORD_2, _WORD_3, _WORD_4, _WORD_5, _WORD_6, _WORD_7 = map(tl.constexpr, _LEVEL_WORDS)


def launch(quantized: Tensor, values: Tensor, bits: int) -> None:
    """Decodes `quantized` into `values`. Both have to be contiguous."""
    rows, columns = values.shape
    blocks_a_row = formats.blocks_in(columns)
    programs = triton.cdiv(rows * blocks_a_row, _BLOCKS_A_PROGRAM)
    _dequantize_kernel[(programs,)](
        quantized, values, rows, BITS=bits, COLUMNS=columns, BLOCKS_A_ROW=blocks_a_row, BLOCKS=_BLOCKS_A_PROGRAM
    )


@triton.jit(do_not_specialize=["rows"])
def _dequantize_kernel(
    quantized, values, rows, BITS: tl.constexpr, COLUMNS: tl.constexpr, BLOCKS_A_ROW: tl.constexpr, BLOCKS: tl.constexpr
):
    BYTES_A_BLOCK: tl.constexpr = _BLOCK * BITS // 8
    number = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    row = (number // BLOCKS_A_ROW).to(tl.int64)
    block = number % BLOCKS_A_ROW
    start = quantized + row * (BLOCKS_A_ROW * (BYTES_A_BLOCK + 2))
    scales = (start + BLOCKS_A_ROW * BYTES_A_BLOCK).to(tl.pointer_type(tl.bfloat16))
    scale = tl.load(scales + block, row < rows).to(tl.float32)

    inside = (row < rows)[:, None]
    first_code = (start + block * BYTES_A_BLOCK)[:, None]
    codes = tl.load(first_code + tl.arange(0, BYTES_A_BLOCK)[None, :], inside, 0).to(tl.int32)
    levels = tl.interleave(_nf4_level(codes >> 4), _nf4_level(codes)) if BITS == 4 else codes.to(tl.float32)

    column = block[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    rounded = (levels * scale[:, None]).to(tl.bfloat16).to(tl.float32)
    places = values + row[:, None] * COLUMNS + column
    tl.store(places, rounded.to(values.dtype.element_ty), inside & (column < COLUMNS))


@triton.jit
def _nf4_level(code):
    """Returns the level of the lowest four bits of `code`. Three of them choose the word, and the last its half."""
    has_2 = (code & 2) != 0
    has_4 = (code & 4) != 0
    negative = tl.where(has_4, tl.where(has_2, _WORD_3, _WORD_2), tl.where(has_2, _WORD_1, _WORD_0))
    positive = tl.where(has_4, tl.where(has_2, _WORD_7, _WORD_6), tl.where(has_2, _WORD_5, _WORD_4))
    word = tl.where((code & 8) != 0, positive, negative).to(tl.int32)
    # A bf16 value is the upper half of the same value in fp32.
    return tl.where((code & 1) != 0, word & -65536, word << 16).to(tl.float32, bitcast=True)
