"""The part of a tensor that one rank holds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Box = tuple[tuple[int, ...], tuple[int, ...]]  # offsets and sizes in the whole tensor, along each dimension


@dataclass(frozen=True)
class Shard:
    values: Tensor  # shares memory with what the rank trains; several boxes follow each other in it
    shape: torch.Size  # of the whole tensor
    boxes: tuple[Box, ...] = ()
    along: int | None = None  # the dimension in which they do so, or else in row-major order

    @classmethod
    def whole(cls, tensor: Tensor) -> "Shard":
        return cls(tensor.detach(), tensor.shape, (((0,) * tensor.ndim, tuple(tensor.shape)),))

    @classmethod
    def flat(cls, values: Tensor, shape: torch.Size, start: int) -> "Shard":
        """A run of the elements in row-major order, as ZeRO cuts them."""
        return cls(values, shape, tuple(_boxes(shape, start, start + values.numel())))

    def parts(self) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        """The offsets and the values of each box that is not empty."""
        if self.along is not None and self.boxes[1:]:
            runs = self.values.split([sizes[self.along] for _, sizes in self.boxes], self.along)
            return zip((offsets for offsets, _ in self.boxes), runs, strict=True)
        counts = [math.prod(sizes) for _, sizes in self.boxes]
        runs = self.values.view(-1).split(counts) if len(counts) > 1 else [self.values]
        return ((box[0], run.view(box[1])) for box, run in zip(self.boxes, runs, strict=False) if run.numel())

    def fill_from(self, whole: Tensor) -> None:
        for offsets, box in self.parts():
            box.copy_(_box_in(whole, offsets, box.shape))

    def write_into(self, whole: Tensor) -> None:
        for offsets, box in self.parts():
            _box_in(whole, offsets, box.shape).copy_(box)


def _box_in(whole: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    return whole[tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))]


def _boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """The rest of a begun row, the whole rows, and the beginning of one more."""
    if not shape and start < stop:
        yield (), ()
    row = math.prod(shape[1:])
    while shape and start < stop:
        index, within = divmod(start, row)
        rows = 0 if within else (stop - start) // row
        if rows:
            yield (index, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row
        else:
            end = min(row, within + stop - start)
            yield from (((index, *corner), (1, *sizes)) for corner, sizes in _boxes(shape[1:], within, end))
            start += end - within
