"""FSDP2 gathers the weights of precision=fp8 in float8, at half the bytes of bf16.

torchao does that through a subclass of the weight. Here the same two methods of FSDP2's extension are set on the plain
shard, so optimizers and checkpoints meet no other kind of tensor.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from optforge.runtime import private
from optforge.runtime.trees import local
from optforge.techniques.precision.float8 import Float8Layers, torchao_float8


class Float8Gathers:
    """All shards of a weight need one scale. One reduction after each update finds it for all weights."""

    def __init__(self, layers: Float8Layers, group: Any) -> None:
        self.layers, self.group, self.float8 = layers, group, torchao_float8()
        self.dtype = layers.config.cast_config_weight.target_dtype
        self.weights: list[Tensor] = []
        self.scales: Tensor | None = None

    def add(self, name: str, weight: Tensor) -> None:
        if name.removesuffix(".weight") not in self.layers.layers or len(weight) % self.group.size():
            return
        self.weights.append(weight)
        self.layers.gathered += 1
        self._attach(len(self.weights) - 1)

    def forget_scales(self, *_: Any) -> None:
        self.scales = None

    def before_pass(self) -> AbstractContextManager[None]:
        """The scales are found now, since FSDP2 gathers on a stream of its own."""
        for index, weight in enumerate(self.weights):
            # `model.to(device)` makes a new tensor of each shard, even if that is on the device already.
            if not hasattr(private.shard_storage(weight), "fsdp_pre_all_gather"):
                self._attach(index)
        self._find_scales()
        return nullcontext()

    def _attach(self, index: int) -> None:
        shard = private.shard_storage(self.weights[index])
        vars(shard).update(fsdp_pre_all_gather=lambda mesh: self._cast(index), fsdp_post_all_gather=self._wrap)

    def _find_scales(self) -> None:
        if self.scales is None and self.weights:
            largest = private.largest_sizes([local(weight) for weight in self.weights])
            dist.all_reduce(largest, dist.ReduceOp.MAX, self.group)
            self.scales = self.float8.float8_utils.amax_to_scale(largest, self.dtype)

    def _cast(self, index: int) -> tuple[tuple[Tensor], Tensor]:
        self._find_scales()  # a direct call of the model has had no scope
        assert self.scales is not None
        scaled = local(self.weights[index]).float() * self.scales[index]
        # As bytes, which every back end can send.
        return (self.float8.float8_utils.to_fp8_saturated(scaled, self.dtype).view(torch.uint8),), self.scales[index]

    def _wrap(self, gathered: tuple[Tensor], scale: Tensor, dtype: torch.dtype, *, out: Any = None) -> Any:
        if out is not None:
            out._scale = scale
            return None
        tensors, data = self.float8.float8_training_tensor, gathered[0].view(self.dtype)
        role = tensors.GemmInputRole.WEIGHT
        return tensors.Float8TrainingTensor(data, scale, dtype, self.layers.matmul_config, role), (data,)
