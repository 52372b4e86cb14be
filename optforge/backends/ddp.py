"""torch's DistributedDataParallel."""

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from optforge.backends.parallel import ParallelBackend


class _Holder(nn.Module):
    """DDP wraps this and is called on the loss, so it puts no limits on what the model's forward pass does."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class DdpBackend(ParallelBackend):
    name = "ddp"

    def distribute(self) -> None:
        super().distribute()
        self.manage(weight for weight in self.names if weight.requires_grad and weight not in self.sparse)
        self._arrived: set[int] = set()
        for weight, slot in self.slots.items():
            self.watch(weight, slot)
        self.ddp: DistributedDataParallel | None = None
        if self.slots:
            self.ddp = DistributedDataParallel(_Holder(list(self.slots)), init_sync=False, gradient_as_bucket_view=True)
            self.setup.patches.callback(setattr, self, "ddp", None)

    def on_gradient(self, slot: int, gradient: Tensor) -> None:
        super().on_gradient(slot, gradient)
        self._arrived.add(slot)

    def backward(self, loss: Tensor, last: bool) -> None:
        if not last or self.ddp is None:
            loss.backward()  # DDP reduces only a backward pass that its own forward has announced
            return
        self._arrived.clear()
        self.ddp(loss).backward()
        missing = [weight for weight, slot in self.slots.items() if slot not in self._arrived]
        if missing:
            frozen = [weight.requires_grad_() for weight in missing if not weight.requires_grad]
            torch.autograd.backward(missing, [self.zero_gradient(weight.shape, weight.dtype) for weight in missing])
            for weight in frozen:
                weight.requires_grad_(False)

    def hidden_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.slots)  # the buckets
