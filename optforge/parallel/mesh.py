"""The ranks of a job, arranged by its layout."""

import functools
import math
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from optforge.recipe.layout import Layout
from optforge.recipe.recipe import Recipe
from optforge.runtime.world import World


class Mesh:
    """Owns the grid of ranks, its groups and the one `DeviceMesh`. All ranks ask for each together."""

    def __init__(self, all_ranks: World, recipe: Recipe) -> None:
        self.all_ranks, self.layout = all_ranks, Layout.of(recipe, all_ranks.size, all_ranks.local_size)
        self._grid = np.arange(all_ranks.size).reshape(self.layout)
        self.data_group = self.group("replicate", "shard")  # shares out a batch
        self.pipeline_group, self.tensor_group = self.group("pipeline"), self.group("tensor")
        self.sample_group = self.group("context", "tensor")  # computes each sample together
        self.weight_group = self.group("replicate", "shard", "context")  # averages its gradients
        self.stage_group = self.group("replicate", "shard", "context", "tensor")

    def group(self, *dimensions: str) -> World:
        """The ranks that differ from this one in those dimensions alone."""
        axes = [Layout._fields.index(name) for name in dimensions]
        size = math.prod(self.layout[axis] for axis in axes)
        rows = np.moveaxis(self._grid, axes, range(-len(axes), 0)).reshape(-1, size).tolist()
        if len(rows) == 1:
            return self.all_ranks
        if size == 1 and "shard" not in dimensions:  # FSDP needs a process group even of one rank
            return World(self.all_ranks.device, alone=True)
        return self.all_ranks.subset(rows) or self.all_ranks

    def across_stages(self, stages: tuple[int, ...]) -> World | None:
        """The ranks that have this one's place in those stages, if its own stage is among them."""
        return self.all_ranks.subset(self._grid[list(stages)].reshape(len(stages), -1).T.tolist())

    @functools.cached_property
    def device_mesh(self) -> DeviceMesh:
        """It has "shard", and the other dimensions that are larger than 1. The context ranks are among the shards."""
        layout = self.layout._replace(shard=self.layout.shard * self.layout.context, context=1)
        sizes = {name: size for name, size in layout._asdict().items() if size > 1 or name == "shard"}
        worlds = [self.group("shard", "context") if name == "shard" else self.group(name) for name in sizes]
        groups: Any = [world.group or dist.group.WORLD for world in worlds]
        grid = torch.from_numpy(self._grid.reshape(*sizes.values()))
        return DeviceMesh.from_group(groups, self.all_ranks.device.type, grid, mesh_dim_names=tuple(sizes))
