"""Moves the records of a batch apart in one row, with a gap before each. With a gap of 2:

    a b c d e    ->    0 0 a b c 0 0 d e

The places are computed on the device, and the row's length follows from shapes alone. So the host never reads the
records' lengths.
"""

import torch
from torch import Tensor


class RecordGaps:
    """Where each token lies in the row with gaps.

    Args:
        seq_idx: The number of each token's record, as (batch, length). It counts from 0 through all the rows.
        records: A number that is larger than any in `seq_idx`.
        gap: The places before each record.
    """

    def __init__(self, seq_idx: Tensor, records: int, gap: int) -> None:
        self._shape = seq_idx.shape
        self._length = seq_idx.numel() + gap * records
        self._places = torch.arange(seq_idx.numel(), device=seq_idx.device) + gap * (seq_idx.flatten() + 1)

    def spread(self, tensor: Tensor, filling: Tensor | None = None) -> Tensor:
        """Takes (batch, length, ...) to (1, length with gaps, ...). The gaps hold `filling`, or zeros."""
        row = tensor.new_zeros(self._length, *tensor.shape[2:])
        if filling is not None:
            row = row + filling
        return row.index_put_((self._places,), tensor.flatten(0, 1))[None]

    def without_gaps(self, row: Tensor, cut: int = 0) -> Tensor:
        """The inverse of `spread`, for a row that has lost its first `cut` places."""
        return row.squeeze(0).index_select(0, self._places - cut).unflatten(0, self._shape)
