"""torch's DistributedDataParallel, and its hooks that compress."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from optforge.parallel.backend import Backend
from optforge.parallel.data.backend import DataParallelBackend
from optforge.recipe.options.sharding import Sharding
from optforge.runtime import private
from optforge.runtime.trees import map_tensors
from optforge.runtime.world import World


class _Holder(nn.Module):
    """DDP wraps this and is called on the loss, so it puts no limits on what the model's forward pass does."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self, loss: Tensor) -> Tensor:
        return loss


class Replicas:
    """Averages the gradients of weights that all of `ranks` hold whole. It wraps a plain run, or a pipeline's stage."""

    def __init__(self, weights: list[Tensor], ranks: World, sharding: Sharding) -> None:
        # PowerSGD chains collectives from callbacks, which several buckets could start in different orders.
        self.ddp = DistributedDataParallel(
            _Holder(weights),
            process_group=ranks.group,
            init_sync=False,
            gradient_as_bucket_view=True,
            bucket_cap_mb=2**30 if sharding.is_low_rank else None,
        )
        private.fix_ddp_buckets(self.ddp)
        self.low_rank = compress(self.ddp, sharding)

    def announce(self, loss: Tensor) -> Tensor:
        """The gradients that arrive from now on are reduced. Each weight has to get one, or be given to `complete`."""
        with torch.enable_grad():
            return self.ddp(loss)

    def complete(self, backend: Backend, missing: list[Tensor]) -> None:
        frozen = [weight.requires_grad_() for weight in missing if not weight.requires_grad]
        counted, backend.counts_as_use = backend.counts_as_use, False
        torch.autograd.backward(missing, [weight.new_zeros(()).expand_as(weight) for weight in missing])
        backend.counts_as_use = counted
        for weight in frozen:
            weight.requires_grad_(False)


class DdpBackend(DataParallelBackend):
    name = "ddp"
    reduces_once = True

    def distribute(self) -> None:
        super().distribute()
        sharding = self.recipe.sharding
        dense = [weight for weight in self.names if weight.requires_grad and weight not in self.sparse]
        self.manage(w for w in reversed(dense) if w.ndim or not sharding.is_low_rank)  # its hook fails on scalars
        self.details["compression"] = sharding.compression
        self._arrived: set[int] = set()
        for weight, slot in self.slots.items():
            self.watch(weight, slot)
        self.replicas = Replicas(list(self.slots), self.weight_group, sharding) if self.slots else None
        self._low_rank = self.replicas and self.replicas.low_rank
        self.patches.callback(setattr, self, "replicas", None)

    def on_gradient(self, slot: int, gradient: Tensor) -> None:
        super().on_gradient(slot, gradient)
        self._arrived.add(slot)

    def run_backward(self, loss: Tensor, reduces: bool) -> None:
        if not reduces or self.replicas is None:
            loss.backward()
            return
        self._arrived.clear()
        self.replicas.announce(loss).backward()
        if missing := [weight for weight, slot in self.slots.items() if slot not in self._arrived]:
            self.replicas.complete(self, missing)

    def own_state(self) -> dict[str, Any]:
        carried = {name: getattr(self._low_rank, name) for name in _CARRIED if self._low_rank}
        return super().own_state() | ({self._low_rank_key(): carried} if carried else {})

    def set_own_state(self, state: dict[str, Any]) -> None:
        super().set_own_state(state)
        if self._low_rank:
            carried = state.get(self._low_rank_key(), {})
            for name, value in map_tensors(lambda tensor: tensor.to(self.device), carried).items():
                setattr(self._low_rank, name, value)

    def _low_rank_key(self) -> str:
        return f"powersgd{self.recipe.sharding.powersgd_rank}"


_EXACT_STEPS = 10  # PowerSGD harms a training most at its start
_CARRIED = ("iter", "error_dict", "p_memory_dict", "q_memory_dict")  # by PowerSGD, from one step to the next


def compress(ddp: DistributedDataParallel, sharding: Sharding) -> Any:
    """Returns PowerSGD's state, if that is what compresses."""
    if sharding.reduces_in_bf16:
        ddp.register_comm_hook(ddp.process_group, default_hooks.bf16_compress_hook)
    if not sharding.is_low_rank:
        return None
    # Without an epsilon, a parameter with a zero gradient gives 0 / 0.
    state = powerSGD_hook.PowerSGDState(
        ddp.process_group, sharding.powersgd_rank, start_powerSGD_iter=_EXACT_STEPS, orthogonalization_epsilon=1e-12
    )
    ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return state
