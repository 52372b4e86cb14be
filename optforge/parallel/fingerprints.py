"""Two short numbers by which a checkpoint knows a frozen weight again, so that it need not store the weight.

The fingerprint is of a small sample of the weight as it was trained on, after any quantization. The checksum is of all
of the weight as it was published. Both round to bf16 first, so the precision that a weight was loaded in does not
matter. Checkpoints store these numbers, so their computation must never change.
"""

import math
import zlib
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from optforge.kernels.formats import BLOCK
from optforge.kernels.quantize import QuantizedLayout

_ROWS_SAMPLED = 64
_CHECKSUM_CHUNK = 2**20  # elements
_CHECKSUM_COLUMNS = 509  # It is a prime, so that the rows of a weight do not line up with those of the table.


def fingerprint_of(weight: Tensor, quantized_as: QuantizedLayout | None = None) -> int:
    """Returns the CRC of the first quantization block of up to 64 evenly spaced rows, rounded as `quantized_as`."""
    if weight.layout != torch.strided or not weight.numel():
        return 0
    rows = torch.atleast_2d(weight.detach())
    stride = math.ceil(len(rows) / _ROWS_SAMPLED)
    sample = rows[::stride]
    if quantized_as:
        # In a stack of experts, one "row" is a matrix. Its first values span several of its rows if those are short.
        first_blocks = sample[:, :BLOCK][..., :BLOCK].cpu()
        sample = replace(quantized_as, columns=first_blocks.shape[-1]).rounded(first_blocks)
    sample = sample.flatten(1)[:, :BLOCK].cpu()
    rounded = _without_negative_zeros(sample.real.bfloat16().float())
    return zlib.crc32(rounded.contiguous().numpy())  # type: ignore[arg-type]


def checksum_of(weight: Tensor) -> int:
    """Returns a checksum of every element of the weight.

    Its bits are laid out as a table of integers, whose rows and columns are summed where the weight lies. Sums of
    integers are the same on every device, and only they travel to the host.
    """
    if weight.layout != torch.strided or not weight.is_floating_point():
        return 0
    values_in_a_row = 2 * _CHECKSUM_COLUMNS  # Two bf16 values make one int32.
    sums = [torch.zeros(0, dtype=torch.int32, device=weight.device)]
    for chunk in weight.detach().flatten().split(_CHECKSUM_CHUNK):
        padding = -len(chunk) % values_in_a_row
        values = _without_negative_zeros(F.pad(chunk.bfloat16(), (0, padding)))
        table = values.view(torch.int32).view(-1, _CHECKSUM_COLUMNS)
        sums.append(table.sum(0, dtype=torch.int32))
        sums.append(table.sum(1, dtype=torch.int32))
    return zlib.crc32(torch.cat(sums).cpu().numpy())  # type: ignore[arg-type]


def _without_negative_zeros(values: Tensor) -> Tensor:
    """-0.0 equals 0.0 but has other bits. Adding zero turns it into 0.0."""
    return values + 0
