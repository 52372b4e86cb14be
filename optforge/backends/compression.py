"""torch's communication hooks for DDP."""

from typing import Any

from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from optforge.recipe.recipe import Sharding

_EXACT_STEPS = 10  # PowerSGD harms a training most at its start
_CARRIED = ("iter", "error_dict", "p_memory_dict", "q_memory_dict")


def compress(ddp: DistributedDataParallel, sharding: Sharding) -> Any:
    """Returns PowerSGD's state, if that is what compresses."""
    if sharding.compression == "bf16":
        ddp.register_comm_hook(None, default_hooks.bf16_compress_hook)
    if sharding.compression != "powersgd":
        return None
    # Without an epsilon, a parameter with a zero gradient gives 0 / 0.
    state = powerSGD_hook.PowerSGDState(
        None, sharding.powersgd_rank, start_powerSGD_iter=_EXACT_STEPS, orthogonalization_epsilon=1e-12
    )
    ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return state


def carried_by(state: Any) -> dict[str, Any]:
    """What PowerSGD takes from one step to the next."""
    return {name: getattr(state, name) for name in _CARRIED}
