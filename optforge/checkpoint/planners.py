"""How torch.distributed.checkpoint (DCP) writes and reads shards."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from optforge.parallel.shards import Shard


def _by_index(shards: Mapping[str, Shard]) -> dict[MetadataIndex, Tensor]:
    return {MetadataIndex(key, corner): box for key, shard in shards.items() for corner, box in shard.parts()}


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
