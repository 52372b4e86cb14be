"""Decodes the 4-bit and 8-bit weights of bitsandbytes, without needing that library.

A 4-bit weight is flattened and cut into blocks. Each value is an entry of a table, times its block's scale:

    weight                                  two indices in each byte, the first in the high bits
    weight.quant_map                        the table of 16 values, for nf4 or fp4
    weight.absmax                           the scale of each block
    weight.quant_state.bitsandbytes__nf4    JSON as bytes, with the weight's shape and the size of a block

With double quantization, the scales are themselves stored in that way, with 8 bits each and less their mean. The JSON
then has that mean, and `weight.nested_quant_map` and `weight.nested_absmax` have the rest.

An 8-bit weight has integers up to 127, and `SCB` beside it has the largest magnitude of each row.
"""

import functools
import json
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from optforge.checkpoint.published.encoded import Encoded, row_slices
from optforge.errors import RecipeError
from optforge.parallel.stored_weights import Stored

STATE = ".quant_state.bitsandbytes__"
_LARGEST_INT8 = 127


def find_weights(stored: Mapping[str, Stored]) -> dict[str, Encoded]:
    """Returns the quantized weights among the tensors of the files."""
    weights = {}
    for key in stored:
        if STATE in key:
            weight_key, _, _ = key.partition(STATE)
            weights[weight_key] = _in_4_bits(stored, weight_key, key)
        elif key.endswith(".SCB"):
            layer = key.removesuffix(".SCB")
            weights[f"{layer}.weight"] = _in_8_bits(stored, layer)
    return weights


def _in_4_bits(stored: Mapping[str, Stored], key: str, state_key: str) -> Encoded:
    state = json.loads(bytes(stored[state_key].read().tolist()))
    keys = [key, f"{key}.quant_map", f"{key}.absmax", state_key]
    if "nested_blocksize" in state:
        keys += [f"{key}.nested_quant_map", f"{key}.nested_absmax"]
    _check_has(stored, keys)
    return Encoded(tuple(state["shape"]), tuple(keys), functools.partial(_decode_4_bits, stored, key, state))


def _decode_4_bits(stored: Mapping[str, Stored], key: str, state: dict[str, Any], weight: Tensor) -> None:
    scales = stored[f"{key}.absmax"].read()
    if "nested_blocksize" in state:
        nested_table = stored[f"{key}.nested_quant_map"].read().float()
        nested_scales = stored[f"{key}.nested_absmax"].read().float().repeat_interleave(state["nested_blocksize"])
        scales = nested_table[scales.int()] * nested_scales[: len(scales)] + state["nested_offset"]

    table = stored[f"{key}.quant_map"].read().float()
    every_byte = torch.arange(256)
    pairs = torch.stack([table[every_byte >> 4], table[every_byte & 15]], dim=1)
    # For the sake of FSDP, the bytes may be stored as if they were floats.
    packed = stored[key].read().flatten().view(torch.uint8)
    flat = weight.view(-1)
    block_size = state["blocksize"]
    for blocks in row_slices(math.ceil(len(flat) / block_size), block_size):
        start = blocks.start * block_size
        stop = min(blocks.stop * block_size, len(flat))
        values = F.embedding(packed[start // 2 : math.ceil(stop / 2)].int(), pairs).flatten()
        flat[start:stop] = values[: stop - start] * scales[blocks].repeat_interleave(block_size)[: stop - start]


def _in_8_bits(stored: Mapping[str, Stored], layer: str) -> Encoded:
    keys = [f"{layer}.weight", f"{layer}.SCB"]
    _check_has(stored, keys)
    codes, scales = (stored[key] for key in keys)
    format_key = f"{layer}.weight_format"
    if format_key in stored:
        keys.append(format_key)
        if stored[format_key].read().item() != 0:
            raise RecipeError(
                f"An old bitsandbytes has stored {layer}.weight in the tiles of one kind of GPU, and not by rows. "
                "Use the model's unquantized version."
            )
    return Encoded(codes.shape, tuple(keys), functools.partial(_decode_8_bits, codes, scales))


def _decode_8_bits(stored_codes: Stored, stored_scales: Stored, weight: Tensor) -> None:
    codes = stored_codes.read()
    scales = stored_scales.read().float().unsqueeze(1) / _LARGEST_INT8
    for rows in row_slices(*weight.shape):
        weight[rows] = codes[rows] * scales[rows]


def _check_has(stored: Mapping[str, Stored], keys: list[str]) -> None:
    for key in keys:
        if key not in stored:
            raise RecipeError(f"The files lack {key}, which is part of a quantized weight. Download the model again.")
