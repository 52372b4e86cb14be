"""The part of a weight that one tensor rank holds.

It stays a plain tensor, and the same parameter. So DDP, FSDP2, a pipeline and any optimizer's kernels take it as they
take a small weight, and only checkpoints need to know the rest.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from optforge.parallel.shards import Shard
from optforge.runtime.world import World

MARK = "tensor_cut"  # the attribute of a weight that has been cut


@dataclass(frozen=True)
class ShardSpec:
    dim: int
    size: int  # of the whole weight along it
    rank: int
    ranks: int
    parts: int = 1  # of a fused weight, which are cut one by one

    @property
    def spans(self) -> list[tuple[int, int]]:
        """The start and the length of what this rank holds of each part."""
        each = self.size // self.parts
        width = -(-each // self.ranks)
        start = min(each, self.rank * width)
        return [(part * each + start, min(width, each - start)) for part in range(self.parts)]

    def own_shape(self, shape: torch.Size) -> torch.Size:
        return torch.Size(self._with(shape, sum(length for _, length in self.spans)))

    def take(self, whole: Tensor) -> Tensor:
        """It may be a view."""
        pieces = [whole.narrow(self.dim, *span) for span in self.spans]
        return torch.cat(pieces, self.dim) if pieces[1:] else pieces[0]

    def whole(self, own: Tensor, ranks: World) -> Tensor:
        result = own.new_zeros(self._with(own.shape, self.size), device=ranks.device)
        for span, piece in zip(self.spans, own.chunk(self.parts, self.dim), strict=True):
            result.narrow(self.dim, *span).copy_(piece)
        return ranks.merge_parts(result)

    def in_full_tensor(self, shard: Shard) -> Shard:
        """From a box in this rank's part to the boxes in the whole weight."""
        boxes = []
        for offsets, sizes in shard.boxes:
            first, end = offsets[self.dim], offsets[self.dim] + sizes[self.dim]
            for part, (start, length) in enumerate(self.spans):
                low, high = max(first, part * length), min(end, (part + 1) * length)
                if low < high:
                    boxes.append((self._with(offsets, start + low - part * length), self._with(sizes, high - low)))
        return Shard(shard.values, torch.Size(self._with(shard.shape, self.size)), tuple(boxes), self.dim)

    def _with(self, numbers: tuple[int, ...], value: int) -> tuple[int, ...]:
        return *numbers[: self.dim], value, *numbers[self.dim + 1 :]


def shard_spec_of(weight: Tensor) -> ShardSpec | None:
    return vars(weight).get(MARK)
