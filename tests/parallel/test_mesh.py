"""The layout, its mesh, and shards along any dimension."""

import pytest
import torch
from torch.distributed.tensor import Shard as ShardedBy
from torch.distributed.tensor import distribute_tensor

from optforge.checkpoint.reader import open_checkpoint
from optforge.checkpoint.writer import Contents, Writer
from optforge.parallel.data import dtensors
from optforge.parallel.mesh import Mesh
from optforge.parallel.shards import Shard
from optforge.recipe.layout import Layout
from optforge.runtime.world import World
from tests.helpers import OnRanks, Training, recipe_of, shared_folder

four = OnRanks(4)


@pytest.mark.parametrize(
    ("overrides", "ranks", "per_node", "layout"),
    [
        ("sharding=none", 1, None, (1, 1, 1)),
        ("sharding=ddp", 4, None, (1, 4, 1)),
        ("sharding=zero2", 4, None, (1, 1, 4)),
        ("sharding=hybrid", 8, 8, (1, 2, 4)),
        ("sharding=hybrid", 32, 8, (1, 4, 8)),
        ("sharding=hybrid sharding.shard_size=2", 32, 8, (1, 16, 2)),
        ("sharding=full pipeline=1f1b", 6, None, (2, 1, 3)),
    ],
)
def test_layouts(overrides, ranks, per_node, layout):
    assert Layout.of(recipe_of(*overrides.split()), ranks, per_node) == (*layout, 1, 1)


@four.case()
def groups_follow_the_layout_and_runs_report_it():
    world = World(torch.device("cpu"))
    mesh = Mesh(world, recipe_of("pipeline=1f1b", "sharding=full"))
    assert list(mesh.data_group.members) == [world.rank // 2 * 2, world.rank // 2 * 2 + 1]
    assert list(mesh.pipeline_group.members) == [world.rank % 2, world.rank % 2 + 2]
    assert mesh.device_mesh.mesh_dim_names == ("pipeline", "shard")
    with Training().start("sharding=hybrid") as run:
        assert run.applied["layout"] == {"pipeline": 1, "replicate": 2, "shard": 2, "context": 1, "tensor": 1}


@four.case([(1, 1), (0, 1), (2, 0)])
def shards_along_any_dimensions_come_back_whole_or_cut_otherwise(dimensions):
    world, whole = World(torch.device("cpu")), torch.arange(5 * 7 * 3.0).view(5, 7, 3)
    mesh = Mesh(world, recipe_of("sharding=hybrid")).device_mesh
    cut = distribute_tensor(whole, mesh, [ShardedBy(n) for n in dimensions], src_data_rank=None)
    with shared_folder() as folder:
        contents = Contents({"w": dtensors.shard_of(cut)}, {}, {"step": 0, "aliases": {}, "notes": {}})
        Writer(world).write(folder / "saved", contents, background=False)
        checkpoint, run = open_checkpoint(folder / "saved", world), torch.empty(40)
        assert torch.equal(checkpoint.read_full("w"), whole)
        checkpoint.read_into({"w": Shard.flat(run, whole.shape, 11)})
        assert torch.equal(run, whole.flatten()[11:51])


test_on_four_ranks = four.as_test()
