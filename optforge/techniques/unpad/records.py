"""Where the records begin in the rows that the decoder is running on, for the layers that get no attention mask.

Attention learns this from its mask. A convolution or a state space layer has no such argument, and asks here instead:

    records = running_records()
    if records is not None and records.describes(hidden_states):
        parts = hidden_states.flatten(0, 1).split(records.lengths)

The answer stays the same until the micro-batch ends, so a block that is recomputed in the backward pass gets it too.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Records(NamedTuple):
    """The records of one call of the decoder. They fill its rows from end to end, and none crosses into the next row.

    Attributes:
        positions: The position of each token, as (rows, length). The hidden states begin with the same two sizes.
        cu_seqlens: The offset of each record on the device, and then the total. Some records may be empty.
        max_seqlen: No record is longer than this.
        lengths: The lengths on the host, without the empty records. It is None inside a CUDA graph.
    """

    positions: Tensor
    cu_seqlens: Tensor
    max_seqlen: int
    lengths: tuple[int, ...] | None

    def describes(self, hidden_states: Tensor) -> bool:
        """Returns whether a tensor of (rows, length, ...) has the shape of these rows."""
        return hidden_states.shape[:2] == self.positions.shape


# This is process-wide and no context variable, since autograd recomputes a block on a thread of its own.
_running: Records | None = None


def running_records() -> Records | None:
    """Returns the records of the running micro-batch, or None if each of its rows is one record."""
    return _running


def set_running_records(records: Records | None) -> None:
    """Makes `running_records` return `records`, until the enclosing `records_scope` ends."""
    global _running
    _running = records


@contextmanager
def records_scope() -> Iterator[None]:
    """Surrounds all the passes of one micro-batch, which starts with no records."""
    outer = _running
    set_running_records(None)
    try:
        yield
    finally:
        set_running_records(outer)


def mask_of_record(mask: Any, length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns the dense mask, (1, 1, length, length), that a varlen mask stands for within one record.

    With `torch.bool` it is true where a query sees a key. With a floating-point dtype it is added to the scores.
    """
    allowed = torch.ones(1, 1, length, length, dtype=torch.bool, device=device).tril()
    window = getattr(mask, "window", None)
    if window is not None:
        allowed = allowed.triu(1 - window)
    if dtype == torch.bool:
        return allowed
    return torch.zeros_like(allowed, dtype=dtype).masked_fill(~allowed, torch.finfo(dtype).min)
