"""The part of a tensor that one rank holds, and how torch.distributed.checkpoint (DCP) writes and reads such parts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list


@dataclass(frozen=True)
class Shard:
    """A run of a tensor's elements, in row-major order. FSDP's rows and ZeRO's flat slices are both that."""

    values: Tensor  # shares memory with what the rank trains
    start: int
    shape: torch.Size  # of the whole tensor

    @classmethod
    def whole(cls, tensor: Tensor) -> "Shard":
        return cls(tensor.detach(), 0, tensor.shape)

    def boxes(self) -> Iterator[tuple[torch.Size, Tensor]]:
        """DCP stores rectangular boxes: the corner of each, and its values."""
        if not self.values.numel():
            return
        if self.values.numel() == self.shape.numel():
            yield torch.Size([0] * len(self.shape)), self.values.view(self.shape)
            return
        flat, position = self.values.view(-1), 0
        for corner, sizes in _boxes(self.shape, self.start, self.start + len(flat)):
            yield torch.Size(corner), flat[position : position + math.prod(sizes)].view(sizes)
            position += math.prod(sizes)


def _boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[list[int], list[int]]]:
    """The rest of a begun row, the whole rows, and the beginning of one more."""
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        rows = 0 if within else (stop - start) // row
        if rows:
            yield [index, *[0] * len(shape[1:])], [rows, *shape[1:]]
            start += rows * row
        else:
            end = min(row, within + stop - start)
            yield from (([index, *corner], [1, *sizes]) for corner, sizes in _boxes(shape[1:], within, end))
            start += end - within


def _by_index(shards: Mapping[str, Shard]) -> dict[MetadataIndex, Tensor]:
    return {MetadataIndex(key, corner): box for key, shard in shards.items() for corner, box in shard.boxes()}


class ShardSaver(DefaultSavePlanner):
    def __init__(self, shards: Mapping[str, Shard]) -> None:
        super().__init__(flatten_state_dict=False)
        self._shards, self._boxes = shards, _by_index(shards)

    def create_local_plan(self) -> SavePlan:
        items = []
        for index, box in self._boxes.items():
            chunk = ChunkStorageMetadata(torch.Size(index.offset or ()), box.shape)
            data = TensorWriteData(chunk, TensorProperties(box.dtype), self._shards[index.fqn].shape)
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> Any:
        return self._boxes[index]


class ShardLoader(DefaultLoadPlanner):
    def __init__(self, shards: Mapping[str, Shard]) -> None:
        super().__init__(flatten_state_dict=False)
        self._boxes = _by_index(shards)

    def create_local_plan(self) -> LoadPlan:
        stored: Any = self.metadata and self.metadata.state_dict_metadata
        items = []
        for index, box in self._boxes.items():
            chunk = ChunkStorageMetadata(torch.Size(index.offset or ()), box.shape)
            items += create_read_items_for_chunk_list(index.fqn, stored[index.fqn], [chunk])
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._boxes[index]
