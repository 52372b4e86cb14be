"""Decodes MXFP4, the format of gpt-oss's experts (the Open Compute Project's "Microscaling Formats").

A value is a 4-bit float, and 32 of them share a scale that is a power of two. gpt-oss stores a weight as two tensors,
with the inputs last, while its model has the outputs last:

    down_proj_blocks   (experts, outputs, inputs / 32, 16)   two values in each byte, the first in the low bits
    down_proj_scales   (experts, outputs, inputs / 32)       the exponent, plus 127
    down_proj          (experts, inputs, outputs)            the weight
"""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional as F

from optforge.checkpoint.published.encoded import Encoded, row_slices
from optforge.errors import RecipeError
from optforge.parallel.stored_weights import Stored

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # The lower three bits choose one, and the fourth is the sign.
_EXPONENT_BIAS = 127


def find_weights(stored: Mapping[str, Stored]) -> dict[str, Encoded]:
    """Returns the MXFP4 weights among the tensors of the files, by the keys that they would have unquantized."""
    weights = {}
    for key, blocks in stored.items():
        if not (key.endswith("_blocks") and blocks.is_quantized):
            continue
        weight_key = key.removesuffix("_blocks")
        scales_key = f"{weight_key}_scales"
        scales = stored.get(scales_key)
        if scales is None or len(blocks.shape) != 4 or scales.shape != blocks.shape[:-1]:
            raise RecipeError(f"The files have no {scales_key} that fits {key}. Download the model again.")
        experts, outputs, blocks_in_a_row, bytes_in_a_block = blocks.shape
        shape = (experts, 2 * blocks_in_a_row * bytes_in_a_block, outputs)
        weights[weight_key] = Encoded(shape, (key, scales_key), functools.partial(_decode, blocks, scales))
    return weights


def unpack_fp4(packed: Tensor) -> Tensor:
    """Returns the two 4-bit floats of each byte in fp32, so that the last dimension doubles."""
    magnitudes = torch.tensor(_MAGNITUDES)
    values = torch.cat([magnitudes, -magnitudes])
    every_byte = torch.arange(256)
    pairs = torch.stack([values[every_byte & 15], values[every_byte >> 4]], dim=1)
    return F.embedding(packed.view(torch.uint8).int(), pairs).flatten(-2)


def powers_of_two(exponents: Tensor) -> Tensor:
    """Returns the scales that bytes of the E8M0 format stand for, in fp32."""
    return torch.exp2(exponents.view(torch.uint8).float() - _EXPONENT_BIAS)


def _decode(stored_blocks: Stored, stored_scales: Stored, weight: Tensor) -> None:
    blocks = stored_blocks.read()
    scales = stored_scales.read()
    experts, inputs, outputs = weight.shape
    for expert in range(experts):
        for rows in row_slices(outputs, inputs):
            values = unpack_fp4(blocks[expert, rows])
            values *= powers_of_two(scales[expert, rows]).unsqueeze(-1)
            weight[expert, :, rows] = values.flatten(1).T
