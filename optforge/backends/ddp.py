"""torch's DistributedDataParallel."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from optforge.backends.compression import carried_by, compress
from optforge.backends.parallel import ParallelBackend
from optforge.runtime import private
from optforge.runtime.trees import map_tensors


class _Holder(nn.Module):
    """DDP wraps this and is called on the loss, so it puts no limits on what the model's forward pass does."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class DdpBackend(ParallelBackend):
    name = "ddp"
    reduces_once = True

    def distribute(self) -> None:
        super().distribute()
        sharding = self.setup.recipe.sharding
        low_rank = sharding.compression == "powersgd"  # its hook fails on scalars
        dense = [weight for weight in self.names if weight.requires_grad and weight not in self.sparse]
        self.manage(weight for weight in reversed(dense) if weight.ndim or not low_rank)
        self.details["compression"] = sharding.compression
        self._low_rank: Any = None
        self._arrived: set[int] = set()
        for weight, slot in self.slots.items():
            self.watch(weight, slot)
        self.ddp: DistributedDataParallel | None = None
        if self.slots:
            # PowerSGD chains collectives from callbacks, which several buckets could start in different orders.
            self.ddp = DistributedDataParallel(
                _Holder(list(self.slots)),
                init_sync=False,
                gradient_as_bucket_view=True,
                bucket_cap_mb=2**30 if low_rank else None,
            )
            private.fix_ddp_buckets(self.ddp)
            self._low_rank = compress(self.ddp, sharding)
            self.setup.patches.callback(setattr, self, "ddp", None)

    def on_gradient(self, slot: int, gradient: Tensor) -> None:
        super().on_gradient(slot, gradient)
        self._arrived.add(slot)

    def run_backward(self, loss: Tensor, reduces: bool) -> None:
        if not reduces or self.ddp is None:
            loss.backward()  # DDP reduces only a backward pass that its own forward has announced
            return
        self._arrived.clear()
        self.ddp(loss).backward()
        missing = [weight for weight, slot in self.slots.items() if slot not in self._arrived]
        if missing:
            frozen = [weight.requires_grad_() for weight in missing if not weight.requires_grad]
            counted, self.counts_as_use = self.counts_as_use, False
            torch.autograd.backward(missing, [weight.new_zeros(()).expand_as(weight) for weight in missing])
            self.counts_as_use = counted
            for weight in frozen:
                weight.requires_grad_(False)

    def own_state(self) -> dict[str, Any]:
        return super().own_state() | ({self._low_rank_key(): carried_by(self._low_rank)} if self._low_rank else {})

    def set_own_state(self, state: dict[str, Any]) -> None:
        super().set_own_state(state)
        if self._low_rank:
            carried = state.get(self._low_rank_key(), {})
            for name, value in map_tensors(lambda tensor: tensor.to(self.world.device), carried).items():
                setattr(self._low_rank, name, value)

    def _low_rank_key(self) -> str:
        return f"powersgd{self.setup.recipe.sharding.powersgd_rank}"
