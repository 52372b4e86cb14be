"""Points the user's own optimizer at sharded parameters, so that its groups, state and scheduler keep working.

That is right only if the optimizer updates the shards of a weight as it would update the full weight. The known
element-wise optimizers do. Any other is tried on a small tensor, once in full and once in shards, and is refused if
the results differ. LAMB would be, since it scales each update by the norm of the tensor that it is given.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from optforge.errors import RecipeError, first_line
from optforge.optim.adamw_8bit import AdamW8bit
from optforge.optim.elementwise import COUNTERS, is_elementwise
from optforge.optim.joint import JointOptimizer
from optforge.optim.muon import Muon
from optforge.runtime import private

_TRIAL_SHAPE = (9, 4, 3, 2, 2)  # A trial takes as many of these as the weight has dimensions. 9 rows shard unevenly.
_TRIAL_STEPS = 3
_TRIAL_LEARNING_RATE = 0.1
_TRIAL_TOLERANCE = 1e-3


class TrialSharding(NamedTuple):
    """How a back end splits a tensor on `device` into the parameters that its optimizers see, and the inverse."""

    device: torch.device
    split: Callable[[Tensor], list[Tensor]]
    join: Callable[[list[Tensor]], Tensor]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    """Returns the parameters of all the optimizer's groups, in order."""
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether the optimizer's `step` requires a function that computes the loss, as that of LBFGS does."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def rebind(
    optimizer: Optimizer,
    replacements: Mapping[Tensor, Tensor],
    shard_like: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> None:
    """Swaps parameters in the optimizer's groups, and moves their state to the new parameters' device and dtype.

    Args:
        optimizer: The optimizer, which is changed in place.
        replacements: The new parameter for each old one. The others are left alone.
        shard_like: Is given the old parameter and a tensor of its state, and returns this rank's shard of that tensor.
    """
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            new = replacements.get(old)
            if new is None:
                continue
            group["params"][index] = new
            if old not in optimizer.state:
                continue

            state = optimizer.state.pop(old)
            optimizer.state[new] = state
            for key, value in state.items():
                if not isinstance(value, Tensor):
                    continue
                if value.ndim:
                    if value.is_floating_point():
                        value = value.to(new.dtype)
                    state[key] = shard_like(old, value) if shard_like else value.to(new.device)
                elif not new.ndim and key not in COUNTERS:  # The moments of a scalar weight are scalars too.
                    state[key] = value.to(new.device, new.dtype)


def move_state_to_weights(optimizer: Optimizer, weights: Iterable[Tensor]) -> None:
    """Moves the optimizer's state for these weights to the device and dtype that they have been given."""
    rebind(optimizer, {weight: weight for weight in weights})


def check_survives_sharding(
    optimizer: Optimizer, names: Mapping[Tensor, str], option: str, sharding: TrialSharding
) -> None:
    """Refuses an optimizer that would update shards differently from the full weights.

    Args:
        optimizer: The optimizer, which is not changed.
        names: The name of each weight that will be sharded.
        option: The value of `sharding` in the recipe, for the message.
        sharding: How the back end shards a tensor.
    """
    if isinstance(optimizer, JointOptimizer):
        for member in optimizer.members:
            check_survives_sharding(member, names, option, sharding)
        return
    if is_elementwise(optimizer) or type(optimizer) is Muon:  # Our Muon gathers the matrices that it needs.
        return

    for group in optimizer.param_groups:
        # An optimizer may treat matrices and vectors differently, so the first weight of each kind is tried.
        first_by_ndim = {weight.ndim: weight for weight in reversed(group["params"]) if weight in names}
        for ndim, weight in first_by_ndim.items():
            cause = _why_shards_differ(optimizer, group, ndim, sharding)
            if cause:
                raise RecipeError(
                    f"sharding={option} cannot train {names[weight]} with {type(optimizer).__name__}: {cause}. "
                    "Use sharding=ddp, or an element-wise optimizer such as AdamW."
                )


def check_survives_tensor_sharding(optimizer: Optimizer, names: Mapping[Tensor, str], device: torch.device) -> None:
    """Refuses an optimizer that needs the full weights in `names`, which tensor parallelism splits.

    To an optimizer, a tensor-parallel rank's part of a weight is a weight of its own.
    """
    if isinstance(optimizer, JointOptimizer):
        for member in optimizer.members:
            check_survives_tensor_sharding(member, names, device)
        return
    trained = {weight: names[weight] for weight in parameters_of(optimizer) if weight in names}
    if trained and not _updates_halves_alike(optimizer, trained, device):
        first_name = next(iter(trained.values()))
        raise RecipeError(
            f"{type(optimizer).__name__} needs the whole of {first_name}, which tensor_parallel cuts. "
            "Use an element-wise optimizer such as AdamW, or tensor_parallel=1."
        )


def _updates_halves_alike(optimizer: Optimizer, names: Mapping[Tensor, str], device: torch.device) -> bool:
    if isinstance(optimizer, Muon | AdamW8bit) or needs_closure(optimizer):
        return False

    def halves(tensor: Tensor) -> list[Tensor]:
        return [half.clone() for half in tensor.chunk(2)]

    try:
        check_survives_sharding(optimizer, names, "", TrialSharding(device, halves, torch.cat))
    except RecipeError:
        return False
    return True


def _why_shards_differ(optimizer: Optimizer, group: dict[str, Any], ndim: int, sharding: TrialSharding) -> str | None:
    """Steps a random tensor in full and in shards with this group's options. Returns None if the results agree."""
    generator = torch.Generator().manual_seed(0)

    def random_tensor() -> Tensor:
        return torch.randn(_TRIAL_SHAPE[:ndim], generator=generator).to(sharding.device)

    start = random_tensor()
    gradients = [random_tensor() for _ in range(_TRIAL_STEPS)]
    try:
        (full,) = _run_trial(optimizer, group, [start.clone()], [[gradient.clone()] for gradient in gradients])
        shards = _run_trial(optimizer, group, sharding.split(start), [sharding.split(each) for each in gradients])
        full_change = full - start
        sharded_change = sharding.join(shards).view_as(start) - start
        agrees = (full_change - sharded_change).norm() <= _TRIAL_TOLERANCE * full_change.norm()
    except Exception as error:  # It may be any optimizer, which fails in its own way.
        return f"it fails on shards ({first_line(error)})"
    if full_change.any() and agrees:
        return None
    return "its update of one element depends on the rest of the tensor"


def _run_trial(
    optimizer: Optimizer, group: dict[str, Any], weights: list[Tensor], gradients_by_step: list[list[Tensor]]
) -> list[Tensor]:
    """Steps `weights` with a fresh copy of the optimizer, and returns them."""
    trial = private.copy_without_hooks(optimizer)
    trial.state = defaultdict(dict)
    trial.param_groups = [{**group, "params": weights, "lr": _TRIAL_LEARNING_RATE}]
    for gradients in gradients_by_step:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.requires_grad_()
            weight.grad = gradient
        trial.step()
    return [weight.detach() for weight in weights]
