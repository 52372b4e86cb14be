"""FSDP2's cutting of weights, for a plain run and for a pipeline's stage."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor import Shard as ShardedBy
from torch.optim import Optimizer

from optforge.optim.joint import members_of
from optforge.parallel.backend import Backend
from optforge.parallel.data.float8_gathers import Float8Gathers
from optforge.parallel.data.full_muon_step import FullMuonStep, steps_full_weights
from optforge.parallel.optimizers import check_survives_sharding, parameters_of, rebind
from optforge.parallel.shards import Shard
from optforge.parallel.tensor.shard_spec import MARK, shard_spec_of
from optforge.runtime import private


class Sharder:
    """Cuts by rows over the mesh's "shard" dimension. Making one refuses an optimizer that cannot train `names` so."""

    def __init__(self, backend: Backend, names: dict[Tensor, str]) -> None:
        self.backend, self.sharding = backend, backend.recipe.sharding
        self.mesh = backend.mesh.device_mesh[("replicate", "shard") if backend.mesh.layout.replicate > 1 else "shard"]
        self._trained = set(parameters_of(backend.optimizer))
        for member in members_of(backend.optimizer):
            self.prepare(member, names)
        self.float8: Float8Gathers | None = None
        layers, precision = backend.target.float8, backend.recipe.precision
        if layers and backend.dtypes.gathered and not (precision.scales_by_row or self.sharding.offloads):
            self.float8 = Float8Gathers(layers, self.mesh.get_group("shard"))
            backend.patches.scopes.append(self.float8.before_pass)
            backend.patches.enter_context(backend.optimizer.register_step_post_hook(self.float8.forget_scales))

    def prepare(self, optimizer: Optimizer, names: dict[Tensor, str]) -> None:
        backend = self.backend
        if steps_full_weights(optimizer):
            backend.patches.enter_context(optimizer.register_step_pre_hook(FullMuonStep(whole, self.state_like)))
            return
        cut, joined = (lambda tensor: [self._cut(tensor)]), (lambda parts: whole(parts[0]))
        check_survives_sharding(optimizer, names, self.sharding.name, backend.device, cut, joined)

    def weights_changed(self) -> None:
        if self.float8:
            self.float8.forget_scales()

    def shard(self, module: nn.Module, weights: dict[Any, str], ignored: set[Any], frees: bool) -> None:
        """Places `weights`, makes them one unit that `module` gathers, and points the optimizer at their shards."""
        backend, dtypes = self.backend, self.backend.dtypes
        backend.placement.place(weights)
        for weight in weights:
            weight.data = weight.data.contiguous()
        reduced = torch.bfloat16 if self.sharding.reduces_in_bf16 else dtypes.storage if dtypes.gathered else None
        shard = fully_shard if all(w.is_floating_point() for w in weights) else private.fully_shard_with_integers
        shard(
            module,
            mesh=self.mesh,
            reshard_after_forward=frees,
            offload_policy=CPUOffloadPolicy(backend.device.type == "cuda")
            if self.sharding.offloads
            else OffloadPolicy(),
            mp_policy=MixedPrecisionPolicy(dtypes.gathered, reduced, cast_forward_inputs=False),  # autocast does that
            ignored_params=ignored,
        )
        for old, name in weights.items():
            new = backend.model.get_parameter(name)
            vars(new)[MARK], backend.replaced[old] = shard_spec_of(old), new
            if self.float8:
                self.float8.add(name, new)
            if old in self._trained:
                rebind(backend.optimizer, {old: new}, self._cut_state)
            old.data = old.new_empty(0)  # whoever still holds it would keep the whole weight alive

    def state_like(self, weight: Tensor, value: Tensor) -> Tensor:
        return self._cut_state(weight, value) if isinstance(weight, DTensor) else value.to(weight.device, copy=True)

    def _cut(self, tensor: Tensor) -> Tensor:
        placements = [Replicate(), ShardedBy(0)][-self.mesh.ndim :]
        return distribute_tensor(tensor.to(self.mesh.device_type, copy=True), self.mesh, placements, src_data_rank=None)

    def _cut_state(self, weight: Tensor, value: Tensor) -> Tensor:
        """An optimizer's state for `weight`: cut as it is, or else whole on every rank."""
        is_alike, device = value.shape == weight.shape, self.mesh.device_type
        cut = self._cut(value) if is_alike else distribute_tensor(value.to(device), self.mesh, src_data_rank=None)
        return cut.cpu() if self.sharding.offloads else cut


def whole(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to(tensor.device_mesh.device_type).full_tensor() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]


def shard_of(tensor: Tensor) -> Shard:
    if not isinstance(tensor, DTensor):
        return Shard.whole(tensor)
    return Shard(tensor.detach().to_local(), tensor.shape, (private.local_box(tensor),))  # type: ignore[attr-defined]


def can_be_sharded(weight: Tensor) -> bool:
    return bool(weight.ndim and weight.numel() and weight.is_floating_point())


def unfuse_mixed_groups(optimizer: Optimizer) -> None:
    """One kernel cannot take both sharded and whole tensors."""
    for group in optimizer.param_groups:
        if len({isinstance(weight, DTensor) for weight in group["params"]}) > 1:
            group.update({option: False for option in ("fused", "foreach") if option in group})
