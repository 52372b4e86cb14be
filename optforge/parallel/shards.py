"""The part of a tensor that one rank holds, described in the same way for every back end.

A part is a list of boxes in the full tensor. FSDP2 gives a rank some rows, which are one box. ZeRO gives it a run of
elements in row-major order, which may begin and end inside a row. Elements 2 to 12 of a (4, 5) tensor are three boxes:

    . . a a a    a: offsets (0, 2), sizes (1, 3)
    b b b b b    b: offsets (1, 0), sizes (1, 5)
    c c c . .    c: offsets (2, 0), sizes (1, 3)
    . . . . .

A checkpoint stores boxes, so any back end on any number of ranks can read it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Box = tuple[tuple[int, ...], tuple[int, ...]]  # The offsets in the full tensor and the sizes, along each dimension.


@dataclass(frozen=True)
class Shard:
    """A rank's values of one tensor, and where they belong.

    Attributes:
        values: The values, which share their memory with what the rank trains.
        shape: The shape of the full tensor.
        boxes: Where the values lie in the full tensor. It is empty if the rank holds nothing.
        along: The dimension of `values` along which several boxes follow each other. With None they follow each other
            in row-major order.
    """

    values: Tensor
    shape: torch.Size
    boxes: tuple[Box, ...] = ()
    along: int | None = None

    @classmethod
    def full(cls, tensor: Tensor) -> "Shard":
        """Describes a tensor that the rank holds in full."""
        origin = (0,) * tensor.ndim
        box = (origin, tuple(tensor.shape))
        return cls(tensor.detach(), tensor.shape, (box,))

    @classmethod
    def flat(cls, values: Tensor, shape: torch.Size, start: int) -> "Shard":
        """Describes a run of elements in row-major order that begins at `start`, as ZeRO shards a tensor."""
        return cls(values, shape, tuple(_boxes_of_run(shape, start, start + values.numel())))

    def parts(self) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        """Yields the offsets of each box that is not empty, with a view of its values."""
        has_several = len(self.boxes) > 1
        if has_several and self.along is not None:
            pieces = self.values.split([sizes[self.along] for _, sizes in self.boxes], self.along)
            for (offsets, _), piece in zip(self.boxes, pieces, strict=True):
                yield offsets, piece
            return

        runs: Sequence[Tensor] = [self.values]
        if has_several:
            runs = self.values.view(-1).split([math.prod(sizes) for _, sizes in self.boxes])
        for (offsets, sizes), run in zip(self.boxes, runs, strict=False):
            if run.numel():
                yield offsets, run.view(sizes)

    def fill_from(self, full: Tensor) -> None:
        """Copies this rank's part of the full tensor into `values`."""
        for offsets, part in self.parts():
            part.copy_(_view_of_box(full, offsets, part.shape))

    def write_into(self, full: Tensor) -> None:
        """Copies `values` into their places in the full tensor."""
        for offsets, part in self.parts():
            _view_of_box(full, offsets, part.shape).copy_(part)


def _view_of_box(full: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    slices = tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))
    return full[slices]


def _boxes_of_run(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """Covers the elements from `start` up to `stop`: the rest of a row, the complete rows, and the start of one more.

    A row is everything at one index of the first dimension. A part of a row is covered by recursion.
    """
    if not shape:  # A scalar has one element.
        if start < stop:
            yield (), ()
        return

    row_shape = shape[1:]
    row_size = math.prod(row_shape)
    while start < stop:
        row, start_in_row = divmod(start, row_size)
        complete_rows = (stop - start) // row_size if start_in_row == 0 else 0
        if complete_rows:
            row_origin = (0,) * len(row_shape)
            yield (row, *row_origin), (complete_rows, *row_shape)
            start += complete_rows * row_size
        else:
            stop_in_row = min(row_size, start_in_row + stop - start)
            for offsets, sizes in _boxes_of_run(row_shape, start_in_row, stop_in_row):
                yield (row, *offsets), (1, *sizes)
            start += stop_in_row - start_in_row
