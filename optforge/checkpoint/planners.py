"""Teaches torch.distributed.checkpoint (DCP) to write and read our shards.

DCP's own planners take a state dict of tensors and DTensors. These take `Shard`s, and make each of their boxes one of
DCP's chunks. DCP then works out which parts of the stored chunks overlap the boxes that a rank wants to read.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from optforge.parallel.shards import Shard


class ShardSaver(DefaultSavePlanner):
    """Writes these shards, by key."""

    def __init__(self, shards: Mapping[str, Shard]) -> None:
        super().__init__(flatten_state_dict=False)
        self._shards = shards
        self._boxes = _boxes_by_index(shards)

    def create_local_plan(self) -> SavePlan:
        items = []
        for index, box in self._boxes.items():
            full_shape = self._shards[index.fqn].shape
            data = TensorWriteData(_chunk_of(index, box), TensorProperties(box.dtype), full_shape)
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> Any:
        return self._boxes[index]


class ShardLoader(DefaultLoadPlanner):
    """Reads into the values of these shards, by key."""

    def __init__(self, shards: Mapping[str, Shard]) -> None:
        super().__init__(flatten_state_dict=False)
        self._boxes = _boxes_by_index(shards)

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        items = []
        for index, box in self._boxes.items():
            stored: Any = self.metadata.state_dict_metadata[index.fqn]
            items += create_read_items_for_chunk_list(index.fqn, stored, [_chunk_of(index, box)])
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._boxes[index]


def _boxes_by_index(shards: Mapping[str, Shard]) -> dict[MetadataIndex, Tensor]:
    """Returns the values of each box, by DCP's index, which is the tensor's key and the box's offsets."""
    return {MetadataIndex(key, offsets): box for key, shard in shards.items() for offsets, box in shard.parts()}


def _chunk_of(index: MetadataIndex, box: Tensor) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(index.offset or ()), box.shape)
