"""torch's Muon under FSDP2. On shards it would add up its bf16 products in another order, and round differently."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optforge.runtime import private


def steps_full_weights(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer) is torch.optim.Muon


class FullMuonStep:
    """A hook before `optimizer.step`, which gathers and steps one matrix at a time, and takes its gradient."""

    def __init__(self, whole: Callable[[Tensor], Tensor], cut: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.whole, self.cut = whole, cut

    @torch.no_grad()
    def __call__(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        inner = private.copy_without_hooks(optimizer)
        for group in optimizer.param_groups:
            for weight in (each for each in group["params"] if each.grad is not None):
                matrix = self.whole(weight)
                matrix.grad, weight.grad = self.whole(weight.grad), None
                state = {key: self.whole(value) for key, value in optimizer.state[weight].items()}
                inner.param_groups, inner.state = [group | {"params": [matrix]}], defaultdict(dict, {matrix: state})
                inner.step()
                weight.copy_(self.cut(weight, matrix))
                optimizer.state[weight] = {key: self.cut(weight, value) for key, value in state.items()}
