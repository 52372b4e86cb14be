"""fusion.optimizer: switches a user's Adam, AdamW or SGD to torch's fused kernel, which steps all weights at once."""

import torch
from torch import Tensor, nn


def fuse_optimizer(optimizer: torch.optim.Optimizer, model: nn.Module, captured: bool, dtensors: bool) -> bool:
    """Switches the optimizer to its fused kernel, if that gives the same update. Returns whether it is fused.

    Args:
        optimizer: Any optimizer. Only torch's own Adam, AdamW and SGD are changed.
        model: The model that it trains.
        captured: Whether the step will be a CUDA graph, in which the same weights get gradients every time.
        dtensors: Whether the weights are DTensors.
    """
    if not _can_be_fused(optimizer, model, captured, dtensors):
        return False
    for settings in (optimizer.defaults, *optimizer.param_groups):
        settings.update(fused=True, foreach=None)
    move_step_counts(optimizer)
    return True


def move_step_counts(optimizer: torch.optim.Optimizer) -> None:
    """Moves each step count to its weight's device, where a fused or capturable optimizer expects it."""
    for weight, state in optimizer.state.items():
        if isinstance(state.get("step"), Tensor):
            state["step"] = state["step"].to(weight.device, torch.float32)


def _can_be_fused(optimizer: torch.optim.Optimizer, model: nn.Module, captured: bool, dtensors: bool) -> bool:
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        return False
    groups = optimizer.param_groups
    if any(group.get("differentiable") for group in groups):
        return False
    has_sparse_gradients = any(getattr(module, "sparse", False) is True for module in model.modules())
    weights = [weight for group in groups for weight in group["params"] if weight.requires_grad]
    if has_sparse_gradients or not all(weight.is_floating_point() for weight in weights):
        return False
    if type(optimizer) is not torch.optim.SGD:
        return True

    # Fused SGD fails if one weight gets its first gradient after the others have momentum. Nor does it serve DTensors,
    # or half precision on a CPU.
    if not captured and any(group["momentum"] for group in groups):
        return False
    has_half_on_cpu = any(weight.is_cpu and weight.dtype.itemsize < 4 for weight in weights)
    return not dtensors and not has_half_on_cpu
