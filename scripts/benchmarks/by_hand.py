"""A data-parallel step as torch's own documentation writes it, and a count of the collectives of any step.

The benchmarks and the tests run both steps under `Collectives`, to show that optforge sends no more than a hand-written
loop.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from optforge.runtime.private import TorchDispatchMode
from optforge.runtime.trees import tensors_in
from optforge.techniques.blocks import find_blocks

Step = Callable[[Tensor, Tensor], Any]
# The kind of a collective, by a part of its operator's name.
_KINDS = {
    "allgather": "gather",
    "all_gather": "gather",
    "reduce_scatter": "scatter",
    "alltoall": "scatter",
    "all_to_all": "scatter",
    "allreduce": "reduce",
    "all_reduce": "reduce",
    "broadcast": "broadcast",
    "barrier": "barrier",
}


class Collectives(TorchDispatchMode):
    """Counts the collectives in a `with` block by kind, with the bytes of the full tensor of each."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # It comes back as operators on plain tensors.
        kind = next((kind for part, kind in _KINDS.items() if part in str(operator)), None)
        result = operator(*args, **(kwargs or {}))
        if kind and "c10d" in operator.namespace:
            self.counts[kind] += 1
            # The full tensor is the input or the output, whichever is larger.
            sizes = [sum(tensor.nbytes for tensor in tensors_in(operand)) for operand in (*args[:2], result)]
            self.bytes[kind] += max(sizes)
        return result


def step_by_hand(
    model: nn.Module, loss_fn: Callable[..., Tensor], sharding: str, half: bool, micro_batches: int
) -> Step:
    """Returns a step of AdamW with clipping. It sends no loss and no count, and weighs the micro-batches alike."""
    if sharding == "ddp":
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        ranks = dist.get_world_size()
        shape = {"replicate": 2, "shard": ranks // 2} if sharding == "hybrid" else {"shard": ranks}
        mesh = init_device_mesh("cpu", tuple(shape.values()), mesh_dim_names=tuple(shape))
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if half else MixedPrecisionPolicy()
        for module in (*find_blocks(model, None), model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters())

    def step(inputs: Tensor, target: Tensor) -> None:
        parts = zip(inputs.chunk(micro_batches), target.chunk(micro_batches), strict=True)
        for index, (part, labels) in enumerate(parts):
            is_last = index == micro_batches - 1
            if sharding == "hybrid":
                model.set_requires_all_reduce(is_last)
            defers_reduction = sharding == "ddp" and not is_last
            with model.no_sync() if defers_reduction else nullcontext():
                loss = loss_fn(model(part).float(), labels) / micro_batches
                loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step
