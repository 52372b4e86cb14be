"""Steps torch's Muon on full matrices under FSDP2.

On shards it would add up its bf16 products in another order, and so round differently from a plain run.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optforge.runtime import private


def steps_full_weights(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer needs `FullMuonStep` under FSDP2."""
    return type(optimizer) is torch.optim.Muon


class FullMuonStep:
    """A hook before `optimizer.step`, which gathers and steps one matrix at a time.

    It takes each gradient away, so that the optimizer's own step finds nothing left to do.

    Args:
        gather: Returns the full tensor of a shard.
        shard_like: Is given a sharded weight and a full tensor, and shards the tensor like the weight.
    """

    def __init__(self, gather: Callable[[Tensor], Tensor], shard_like: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._gather = gather
        self._shard_like = shard_like

    @torch.no_grad()
    def __call__(self, optimizer: torch.optim.Optimizer, *_step_arguments: Any) -> None:
        on_one_matrix = private.copy_without_hooks(optimizer)
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                matrix = self._gather(weight)
                matrix.grad = self._gather(weight.grad)
                weight.grad = None
                state = {key: self._gather(value) for key, value in optimizer.state[weight].items()}

                on_one_matrix.param_groups = [group | {"params": [matrix]}]
                on_one_matrix.state = defaultdict(dict, {matrix: state})
                on_one_matrix.step()

                weight.copy_(self._shard_like(weight, matrix))
                optimizer.state[weight] = {key: self._shard_like(weight, value) for key, value in state.items()}
