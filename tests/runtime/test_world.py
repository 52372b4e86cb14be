"""How ranks talk: tensors of any dtype, pickled CUDA tensors, and gloo groups beside another's process group."""

import os
import pickle
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

from optforge.parallel.tensor.shard_spec import ShardSpec
from optforge.runtime import rendezvous, world
from optforge.runtime.launcher import launch
from optforge.runtime.pickles import unpickle
from optforge.runtime.world import World
from tests.helpers import OnRanks

CPU = torch.device("cpu")
three = OnRanks(3)


def pickling_as_on(location):
    """Tensors that are pickled inside it say that they were on that device."""
    return mock.patch.object(torch.serialization, "location_tag", lambda _: location)


def test_a_pickled_model_keeps_its_ties_on_the_receivers_device():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    with pickling_as_on("cuda:7"):
        data = pickle.dumps(model)
    with pytest.raises(RuntimeError, match="CUDA"):
        pickle.loads(data)
    loaded = unpickle(data, CPU)
    assert loaded[1].weight is loaded[0].weight
    assert isinstance(loaded[0].weight, nn.Parameter)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def test_a_pickled_host_tensor_stays_on_the_host():
    assert unpickle(pickle.dumps(torch.ones(2)), torch.device("cuda", 7)).is_cpu


@pytest.mark.cuda
def test_cuda_tensors_reach_the_ranks_and_the_caller_on_their_own_gpus():
    def rank_main(tensor):
        torch.serialization.location_tag = lambda _: "cuda:77"  # the result claims to be on a GPU that no one has
        return tensor.device, tensor + 1

    with pickling_as_on("cuda:77"):
        ((device, result),) = launch(1, rank_main, torch.ones(2))
    assert device == torch.device("cuda", 0)
    assert result.device == torch.device("cuda", torch.cuda.current_device())
    assert result.tolist() == [2, 2]


@three.case()
def messages_arrive_on_each_ranks_own_device():
    ranks = World(CPU)
    own = {"values": torch.full((2,), ranks.rank)}
    with pickling_as_on(f"cuda:{70 + ranks.rank}"):
        gathered = ranks.gather(own)
        from_last = ranks.broadcast(own, source=2)
    assert [each["values"].tolist() for each in gathered] == [[0, 0], [1, 1], [2, 2]]
    assert from_last["values"].tolist() == [2, 2]


@three.case()
def parts_of_any_dtype_come_together_bit_for_bit():
    ranks = World(CPU)
    cut = ShardSpec(dim=1, size=8, rank=ranks.rank, ranks=3)
    for dtype in (torch.int16, torch.uint16, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.complex64):
        generator = torch.Generator().manual_seed(0)
        raw = torch.randint(256, (5, 8 * dtype.itemsize), dtype=torch.uint8, generator=generator)
        whole = cut.gather(cut.take(raw.view(dtype)), ranks)
        assert whole.dtype == dtype
        assert whole.view(torch.uint8).equal(raw)


@three.case()
def a_rank_outside_a_group_splits_nccl_only_as_often_as_its_members():
    """As for the first and the last of three stages, which share a tied weight.

    gloo stands in for NCCL. The members split once, for their group of tensors.
    """
    ranks = World(CPU)
    nccl = mock.Mock()
    dist.group.WORLD.bound_device_id = torch.device("cuda", 0)  # as init_process_group(device_id=...) leaves it
    try:
        with mock.patch.object(dist.distributed_c10d, "_get_split_source", lambda _: nccl if ranks.rank == 1 else None):
            ends = ranks.subset([[0, 2]])
        assert dist.group.WORLD.bound_device_id == torch.device("cuda", 0)
    finally:
        dist.group.WORLD.bound_device_id = None
    if ranks.rank == 1:
        assert nccl.perform_nocolor_split.call_count == 1
    else:
        assert ends.gather(ranks.rank) == [0, 2]


@three.case()
def gloos_interface_is_chosen_beside_a_trainers_process_group():
    """The machines are made up: every look-up is replaced, and the only interface on offer is the loopback one."""
    loopback = os.environ["GLOO_SOCKET_IFNAME"]
    addresses = {os.environ["MASTER_ADDR"]: "192.0.2.1"}  # this machine's own name has no usable address
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(world, "_groups", {}),  # as if no run had used the process group yet
        mock.patch.object(rendezvous, "_address_of", addresses.get),
        mock.patch.object(rendezvous, "_source_address", {"192.0.2.1": "192.0.2.2"}.get),
        mock.patch.object(psutil, "net_if_addrs", lambda: {loopback: [mock.Mock(address="192.0.2.2")]}),
        mock.patch.object(world, "_new_gloo_group", lambda _: os.environ.get("GLOO_SOCKET_IFNAME")),
    ):
        del os.environ["GLOO_SOCKET_IFNAME"]
        del os.environ["MASTER_ADDR"]  # as in a script that passes init_method="tcp://..."
        interface_of_first_group = World(CPU).control
    assert interface_of_first_group == loopback


test_on_three_ranks = three.as_test()
