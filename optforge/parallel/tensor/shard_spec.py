"""`ShardSpec`, which says what part of a weight one tensor rank holds.

It plays the part of DTensor's `Shard(dim)` placement, but the weight does not become a DTensor. It stays the same
`nn.Parameter`, with smaller data and its spec as an attribute. So DDP, FSDP2, a pipeline and any optimizer's kernels
see an ordinary small weight. Only checkpoints and the reduction of gradients read the spec.

A fused weight is sharded part by part, so that each rank gets matching heads of the query, the key and the value. For
a weight of 12 rows in 3 parts, on 2 ranks:

    rows of the full weight    0 1 2 3 | 4 5 6 7 | 8 9 10 11      (query | key | value)
    rank 0 holds               0 1       4 5       8 9
    rank 1 holds                   2 3       6 7       10 11

A size that the ranks do not divide is split as by `torch.chunk`: of a vocabulary of 67, two ranks hold 34 and 33 rows.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from optforge.parallel.shards import Shard
from optforge.runtime.world import World

SHARD_SPEC_ATTRIBUTE = "tensor_cut"  # the attribute in which a sharded weight keeps its spec


class Span(NamedTuple):
    """A run of consecutive indices along the sharded dimension of the full weight."""

    start: int
    length: int


@dataclass(frozen=True)
class ShardSpec:
    """Describes the shard of one weight on one tensor rank.

    Attributes:
        dim: The dimension that is sharded.
        size: The size of the full weight along `dim`.
        rank: This rank's number among the tensor ranks.
        ranks: The number of tensor ranks.
        parts: The number of equal weights that are fused along `dim`. Each is sharded by itself.
    """

    dim: int
    size: int
    rank: int
    ranks: int
    parts: int = 1

    @property
    def spans(self) -> list[Span]:
        """What this rank holds of each fused part. The shard is these spans, concatenated."""
        part_size = self.size // self.parts
        largest_shard = math.ceil(part_size / self.ranks)
        start = min(part_size, self.rank * largest_shard)
        length = min(largest_shard, part_size - start)
        return [Span(part * part_size + start, length) for part in range(self.parts)]

    def local_shape(self, shape: torch.Size) -> torch.Size:
        """Returns the shape of this rank's shard, given that of the full weight."""
        local_size = sum(span.length for span in self.spans)
        return torch.Size(self._replace_dim(shape, local_size))

    def take(self, full: Tensor) -> Tensor:
        """Returns this rank's shard of a full tensor. It is a view, unless the weight is fused."""
        pieces = [full.narrow(self.dim, span.start, span.length) for span in self.spans]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, self.dim)

    def gather(self, local: Tensor, ranks: World) -> Tensor:
        """Returns the full tensor on every rank. All of the tensor `ranks` call it, each with its shard."""
        full = local.new_zeros(self._replace_dim(local.shape, self.size), device=ranks.device)
        for span, piece in zip(self.spans, local.chunk(self.parts, self.dim), strict=True):
            full.narrow(self.dim, span.start, span.length).copy_(piece)
        return ranks.merge_parts(full)

    def in_full_tensor(self, shard: Shard) -> Shard:
        """Translates a checkpoint's shard from the coordinates of this rank's weight to those of the full weight.

        FSDP2 shards this rank's weight once more, and knows nothing of the full one. One of its boxes becomes several
        if it crosses the border of two fused parts. In the example above, rank 1's rows 0 to 2 are the rows 2, 3 and 6.
        """
        boxes = []
        for offsets, sizes in shard.boxes:
            box_start = offsets[self.dim]
            box_end = box_start + sizes[self.dim]
            for part, span in enumerate(self.spans):
                part_start = part * span.length  # in this rank's weight
                overlap_start = max(box_start, part_start)
                overlap_end = min(box_end, part_start + span.length)
                if overlap_start < overlap_end:
                    full_offsets = self._replace_dim(offsets, span.start + overlap_start - part_start)
                    overlap_sizes = self._replace_dim(sizes, overlap_end - overlap_start)
                    boxes.append((full_offsets, overlap_sizes))
        full_shape = torch.Size(self._replace_dim(shard.shape, self.size))
        return Shard(shard.values, full_shape, tuple(boxes), self.dim)

    def _replace_dim(self, numbers: tuple[int, ...], value: int) -> tuple[int, ...]:
        """Returns a shape, or offsets, with `value` in the sharded dimension."""
        return (*numbers[: self.dim], value, *numbers[self.dim + 1 :])


def shard_spec_of(weight: Tensor) -> ShardSpec | None:
    """Returns the spec of a weight that is sharded over the tensor ranks, or None if it is replicated."""
    return vars(weight).get(SHARD_SPEC_ATTRIBUTE)
