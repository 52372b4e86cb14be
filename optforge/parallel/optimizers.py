"""Points the user's own optimizer at sharded parameters, so that its groups, state and scheduler keep working."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optforge.errors import RecipeError, first_line
from optforge.optim.adamw_8bit import AdamW8bit
from optforge.optim.elementwise import COUNTERS, is_elementwise
from optforge.optim.joint import JointOptimizer
from optforge.optim.muon import Muon
from optforge.runtime import private


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def rebind(
    optimizer: Optimizer,
    replacements: Mapping[Tensor, Tensor],
    shard_like: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> None:
    """Swap parameters in place. `shard_like(old_parameter, value)` cuts state that has a value for each element."""
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            if (new := replacements.get(old)) is None:
                continue
            group["params"][index] = new
            if old not in optimizer.state:
                continue
            optimizer.state[new] = state = optimizer.state.pop(old)
            for key, value in state.items():
                if isinstance(value, Tensor) and value.ndim:
                    value = value.to(new.dtype) if value.is_floating_point() else value
                    state[key] = shard_like(old, value) if shard_like else value.to(new.device)
                elif isinstance(value, Tensor) and key not in COUNTERS and not new.ndim:
                    state[key] = value.to(new.device, new.dtype)


def check_survives_sharding(
    optimizer: Optimizer,
    names: Mapping[Tensor, str],
    sharding: str,
    device: torch.device,
    cut: Callable[[Tensor], list[Tensor]],
    join: Callable[[list[Tensor]], Tensor],
) -> None:
    """Try each group's update on a small tensor, whole and as `cut` shards it, and refuse if the two differ."""
    if isinstance(optimizer, JointOptimizer):
        for member in optimizer.members:
            check_survives_sharding(member, names, sharding, device, cut, join)
        return
    if is_elementwise(optimizer) or type(optimizer) is Muon:
        return
    for group in optimizer.param_groups:
        sharded = {weight.ndim: weight for weight in reversed(group["params"]) if weight in names}
        for ndim, weight in sharded.items():
            generator = torch.Generator().manual_seed(0)
            start, *gradients = (torch.randn((9, 4, 3, 2, 2)[:ndim], generator=generator).to(device) for _ in range(4))
            cause = "its update of one element depends on the rest of the tensor"
            try:
                whole = _try_updates(optimizer, group, [start.clone()], [[g.clone()] for g in gradients])[0]
                parts = _try_updates(optimizer, group, cut(start), [cut(g) for g in gradients])
                change, sharded_change = whole - start, join(parts).view_as(start) - start
                if change.any() and (change - sharded_change).norm() <= 1e-3 * change.norm():
                    continue
            except Exception as error:  # any optimizer, failing in its own way
                cause = f"it fails on shards ({first_line(error)})"
            raise RecipeError(
                f"sharding={sharding} cannot train {names[weight]} with {type(optimizer).__name__}: {cause}. "
                "Use sharding=ddp, or an element-wise optimizer such as AdamW."
            )


def check_survives_tensor_sharding(optimizer: Optimizer, names: Mapping[Tensor, str], device: torch.device) -> None:
    """To an optimizer, a tensor rank's part of a weight is a weight of its own."""
    if isinstance(optimizer, JointOptimizer):
        for member in optimizer.members:
            check_survives_tensor_sharding(member, names, device)
        return
    trained = {weight: names[weight] for weight in parameters_of(optimizer) if weight in names}
    try:
        if not trained or not (isinstance(optimizer, Muon | AdamW8bit) or needs_closure(optimizer)):
            check_survives_sharding(
                optimizer, trained, "", device, lambda t: [*map(torch.clone, t.chunk(2))], torch.cat
            )
            return
    except RecipeError:
        pass
    raise RecipeError(
        f"{type(optimizer).__name__} needs the whole of {next(iter(trained.values()))}, which tensor_parallel cuts. "
        "Use an element-wise optimizer such as AdamW, or tensor_parallel=1."
    )


def _try_updates(
    optimizer: Optimizer, group: dict[str, Any], weights: list[Tensor], gradients: list[list[Tensor]]
) -> list[Tensor]:
    trial = private.copy_without_hooks(optimizer)
    trial.state = defaultdict(dict)
    trial.param_groups = [{**group, "params": weights, "lr": 0.1}]
    for step in gradients:
        for weight, gradient in zip(weights, step, strict=True):
            weight.requires_grad_().grad = gradient
        trial.step()
    return [weight.detach() for weight in weights]
