"""Decodes FP8 weights, as DeepSeek, Qwen, Mistral, Meta and llm-compressor publish them.

In all of these a weight is its 8-bit floats times a scale, even where the scale's key ends in `_inv`. They differ in
that key, and in how many values share a scale, which the shapes show. For a weight of (576, 256):

    ()          one scale for the tensor
    (576, 1)    one for each row
    (5, 2)      one for each block of 128 by 128, of which the last have only 64 rows

The size of a block has to come from the config, since the last blocks may be cut short.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from optforge.checkpoint.published.encoded import Encoded, row_slices
from optforge.checkpoint.published.mxfp4 import powers_of_two, unpack_fp4
from optforge.errors import RecipeError
from optforge.parallel.stored_weights import Stored

_CODE_FORMATS = ("F8_E4M3", "F8_E5M2")
_PACKED_FP4 = "I8"  # DeepSeek-V4 keeps its experts so, beside FP8 in its other layers.


def find_weights(stored: Mapping[str, Stored], block_sizes: Sequence[Sequence[int]]) -> dict[str, Encoded]:
    """Returns the FP8 weights among the tensors of the files. `block_sizes` are those that the config names."""
    weights = {}
    for key, codes in stored.items():
        if codes.file_dtype not in (*_CODE_FORMATS, _PACKED_FP4) or len(codes.shape) < 2:
            continue
        scale_key = next((each for each in _scale_keys(key) if each in stored), None)
        if scale_key is None:
            continue  # It stays quantized, and is refused if the model needs it.

        shape = codes.shape
        if codes.file_dtype == _PACKED_FP4:
            shape = (*shape[:-1], 2 * shape[-1])
        grid = _grid_of(scale_key, stored[scale_key].shape, shape)
        block = _block_of(scale_key, grid, shape, block_sizes)
        decode = functools.partial(_decode, codes, stored[scale_key], grid, block)
        weights[key] = Encoded(shape, (key, scale_key), decode)
    return weights


def _scale_keys(key: str) -> list[str]:
    layer = key.removesuffix(".weight")
    return [f"{key}_scale_inv", f"{key}_scale", f"{layer}.scale", f"{layer}.qscale_weight"]


def _grid_of(scale_key: str, scales: tuple[int, ...], weight: tuple[int, ...]) -> tuple[int, int, int]:
    """Returns the shape of the scales as (matrices, rows, columns). Stacked experts are several matrices."""
    matrices = math.prod(weight[:-2])
    if math.prod(scales) == 1:
        return (1, 1, 1)
    if len(scales) == len(weight) and scales[:-2] == weight[:-2]:
        return (matrices, scales[-2], scales[-1])
    if scales == weight[:-2]:
        return (matrices, 1, 1)
    if scales == weight[:-1]:
        return (matrices, weight[-2], 1)
    raise _misfit(scale_key, weight)


def _block_of(
    scale_key: str, grid: tuple[int, int, int], weight: tuple[int, ...], block_sizes: Sequence[Sequence[int]]
) -> tuple[int, int]:
    """Returns how many rows and columns share one scale."""
    _, grid_rows, grid_columns = grid
    rows, columns = weight[-2:]
    for block_rows, block_columns in block_sizes:
        if math.ceil(rows / block_rows) == grid_rows and math.ceil(columns / block_columns) == grid_columns:
            return (block_rows, block_columns)
    if rows % grid_rows or columns % grid_columns:
        raise _misfit(scale_key, weight)
    return (rows // grid_rows, columns // grid_columns)


def _misfit(scale_key: str, weight: tuple[int, ...]) -> RecipeError:
    return RecipeError(
        f"The scales {scale_key} do not divide their weight of the shape {weight} into blocks. "
        "Use the model's unquantized version."
    )


def _decode(
    stored_codes: Stored, stored_scales: Stored, grid: tuple[int, int, int], block: tuple[int, int], weight: Tensor
) -> None:
    rows, columns = weight.shape[-2:]
    matrices = weight.view(-1, rows, columns)
    codes = stored_codes.read().view(len(matrices), rows, -1)
    scales = stored_scales.read()
    scales = powers_of_two(scales) if scales.element_size() == 1 else scales.float()
    scales = scales.view(grid).expand(len(matrices), -1, -1)

    block_rows, block_columns = block
    grid_row = torch.arange(rows) // block_rows
    for index, matrix in enumerate(matrices):
        for part in row_slices(rows, columns):
            values = codes[index, part].float() if codes.is_floating_point() else unpack_fp4(codes[index, part])
            values *= scales[index, grid_row[part]].repeat_interleave(block_columns, dim=1)[:, :columns]
            matrix[part] = values
