"""Tensors that FSDP2 has cut by rows over a mesh's "shard" dimension."""

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor import Shard as ShardedBy
from torch.optim import Optimizer

from optforge.recipe.recipe import Sharding
from optforge.storage.shards import Shard
from optforge.transforms.precision import Dtypes


def dtype_policy(dtypes: Dtypes, sharding: Sharding) -> MixedPrecisionPolicy:
    """Inputs are left to autocast, as on every other back end."""
    uncompressed = dtypes.storage if dtypes.gathered else None
    reduce = torch.bfloat16 if sharding.compression == "bf16" else uncompressed
    return MixedPrecisionPolicy(dtypes.gathered, reduce, cast_forward_inputs=False)


def cut(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    placements = [Replicate(), ShardedBy(0)][-mesh.ndim :]
    return distribute_tensor(tensor.to(mesh.device_type, copy=True), mesh, placements, src_data_rank=None)


def cut_state(weight: Tensor, value: Tensor, mesh: DeviceMesh) -> Tensor:
    """An optimizer's state for `weight`: cut as it is, or else whole on every rank."""
    if value.shape == weight.shape:
        return cut(value, mesh)
    return distribute_tensor(value.to(mesh.device_type), mesh, src_data_rank=None)


def whole(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def shard_of(tensor: Tensor) -> Shard:
    if not isinstance(tensor, DTensor):
        return Shard.whole(tensor)
    mesh = tensor.device_mesh
    rows = -(-len(tensor) // mesh.size(mesh.ndim - 1)) * mesh.get_local_rank("shard")
    return Shard(tensor.detach().to_local(), rows * tensor.shape[1:].numel(), tensor.shape)  # type: ignore[attr-defined]


def can_be_cut(weight: Tensor) -> bool:
    return bool(weight.ndim and weight.numel() and weight.is_floating_point())


def unfuse_mixed_groups(optimizer: Optimizer) -> None:
    """One kernel cannot take both sharded and whole tensors."""
    for group in optimizer.param_groups:
        if len({isinstance(weight, DTensor) for weight in group["params"]}) > 1:
            group.update({option: False for option in ("fused", "foreach") if option in group})
