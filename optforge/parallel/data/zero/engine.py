"""Imports DeepSpeed, and gives its engine the config, the modules and the optimizer that it is to see.

The engine sees neither the user's model nor the user's optimizer. It would rewrite the optimizer's groups, and it finds
tensors only in the containers that it knows. It gets the stand-ins in this file.
"""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from optforge.errors import RecipeError, first_line
from optforge.parallel.data.zero import private as zero_private
from optforge.parallel.policy import ShardingPolicy, zero3_prefetch_elements, zero_bucket_elements
from optforge.runtime import private
from optforge.runtime.trees import tensors_in, with_tensors
from optforge.techniques.technique import Transformed

_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")


def import_deepspeed(device: torch.device, option: str) -> ModuleType:
    """Imports DeepSpeed for this kind of device, or refuses `sharding=option`."""
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    try:
        import deepspeed
    except ImportError as error:
        raise RecipeError(
            f"sharding={option} needs DeepSpeed, which cannot be imported ({first_line(error)}). "
            "On Linux run pip install deepspeed; elsewhere use sharding=full."
        ) from None
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # DeepSpeed calls these by their old names, and torch would say so at every collective.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.(all_gather_into|reduce_scatter)_tensor`", FutureWarning)
    accelerator = deepspeed.get_accelerator().device_name()
    if accelerator != device.type:
        raise RecipeError(
            f"DeepSpeed is set up for {accelerator}, not {device.type}. Set DS_ACCELERATOR={device.type}."
        )
    zero_private.skip_shared_memory_operator(deepspeed)
    return deepspeed


@contextmanager
def as_local_rank(device: torch.device) -> Iterator[None]:
    """Makes DeepSpeed use `device`. It takes its device from the environment, whichever device the run has."""
    before = {name: os.environ.pop(name) for name in _LOCAL_RANK_VARIABLES if name in os.environ}
    os.environ["LOCAL_RANK"] = str(device.index or 0)
    try:
        yield
    finally:
        del os.environ["LOCAL_RANK"]
        os.environ.update(before)


def engine_config(
    target: Transformed, policy: ShardingPolicy, trainable: list[Tensor], unit_elements: list[int]
) -> dict[str, Any]:
    """Returns DeepSpeed's config for the policy. `unit_elements` has the size of each unit."""
    trained_elements = sum(weight.numel() for weight in trainable)
    on_host = {"device": "cpu", "pin_memory": target.device.type == "cuda"}
    zero: dict[str, Any] = {
        "stage": policy.zero_stage,
        "reduce_bucket_size": zero_bucket_elements(trained_elements),
        "overlap_comm": True,  # By default only stage 3 reduces during the backward pass.
    }
    if policy.offloads:
        zero["offload_optimizer"] = on_host

    if policy.gathers_weights:
        most_padding = len(trainable) * policy.shards
        zero["sub_group_size"] = trained_elements + most_padding + 1  # All weights are then in one flat partition.
        zero["stage3_prefetch_bucket_size"] = zero3_prefetch_elements(unit_elements)
        zero["stage3_param_persistence_threshold"] = 0  # By default small weights stay gathered,
        zero["stage3_max_reuse_distance"] = 0  # and so do those that will soon be used again.
        # torch 2.11 cannot trace DeepSpeed's own F.linear.
        zero["memory_efficient_linear"] = not target.recipe.compile_mode.is_on
        if policy.offloads:
            zero["offload_param"] = on_host
    elif not policy.offloads:  # With offload, the engine insists on a norm of its own.
        zero["compute_grad_norm"] = False

    config = {
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": 1,  # Only its throughput log would read this.
        # Stage 1 overlaps its reduction only in this mode. The back end still says where each update ends.
        "managed_gradient_accumulation": policy.reduces_once,
        "gradient_clipping": 0.0,  # It defaults to 1.0.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    if target.dtypes.storage == torch.bfloat16:
        config["bf16"] = {
            "enabled": True,
            "bf16_master_weights_and_grads": True,
            "bf16_optimizer_states": True,
            "check_grad_overflow": False,
        }
    return config


class UnitHolder(nn.Module):
    """A unit as the engine sees it: its parameters, and a forward pass from tensors to tensors."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        for index, weight in enumerate(weights):
            private.set_parameter(self, f"weight{index}", weight)  # type: ignore[arg-type]

    def forward(self, function: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
        return function(*tensors)


def call_through(holder: Callable[..., Any], function: Callable[[Any], Any], inputs: Any) -> Any:
    """Returns `function(inputs)`, computed inside the holder's forward pass.

    The engine's hooks on the holder see the inputs and the outputs as flat tuples of tensors, and may replace them.
    """
    outputs = []

    def on_flat_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
        output = function(with_tensors(inputs, tensors))
        outputs.append(output)
        return tuple(tensors_in(output))

    hooked_tensors = holder(on_flat_tensors, *tensors_in(inputs))
    return with_tensors(outputs.pop(), hooked_tensors)


class PartitionOptimizer(torch.optim.Optimizer):
    """The optimizer that the engine steps. The engine replaces its parameters with one flat partition."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__(weights, {"lr": 0.0})
        # It is called with the partition, which then has its gradient.
        self.on_step: Callable[[Tensor], None] | None = None

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (partition,) = self.param_groups[0]["params"]
        assert self.on_step is not None
        self.on_step(partition)
