"""What the readers of the quantized formats have in common."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

# A weight is decoded in fp32, this many values at a time, so that the work takes little room beside the result.
_VALUES_AT_ONCE = 2**20


class Encoded(NamedTuple):
    """One quantized weight of the files.

    Attributes:
        shape: Its shape once it is decoded.
        keys: The tensors that hold it: its codes, its scales and whatever else the format has.
        decode_into: Reads those, and fills a contiguous float tensor of `shape`.
    """

    shape: tuple[int, ...]
    keys: tuple[str, ...]
    decode_into: Callable[[Tensor], None]


def row_slices(rows: int, columns: int) -> Iterator[slice]:
    """Cuts a matrix into the runs of rows that are decoded at once."""
    step = max(1, _VALUES_AT_ONCE // columns)
    for start in range(0, rows, step):
        yield slice(start, start + step)
