"""What the public functions refuse before they change anything."""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from optforge.errors import RecipeError
from optforge.optim.adamw_8bit import AdamW8bit
from optforge.optim.joint import JointOptimizer, members_of
from optforge.optim.muon import Muon
from optforge.parallel.optimizers import needs_closure, parameters_of
from optforge.parallel.tensor.shard_spec import SHARD_SPEC_ATTRIBUTE
from optforge.recipe.recipe import Recipe, check_is_recipe
from optforge.runtime.world import World

models_in_use: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()  # The models of all open runs.

# The attributes that DeepSpeed, FSDP2, a pipeline and tensor parallelism leave on a weight.
_MARKS_OF_SHARDING = ("ds_id", "device_mesh", "on_another_stage", SHARD_SPEC_ATTRIBUTE)
_SMALLEST_FP16 = 2**-24


def check_are_functions(**given: object) -> None:
    """Refuses any of these arguments that is an instance, where a function that builds one is needed."""
    for name, value in given.items():
        if not callable(value) or isinstance(value, nn.Module):
            raise RecipeError(f"Everything is built several times, so pass {name} as a function, not an instance.")


def made_batch(make_batch: Callable[[], Any]) -> tuple[Any, Any]:
    """Calls the user's `make_batch`, and returns its inputs and target."""
    batch = make_batch()
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise RecipeError("make_batch has to return (inputs, target). With no target, return (inputs, None).")
    inputs, target = batch
    return inputs, target


def check_model(model: object, recipe: object) -> None:
    """Refuses anything but a recipe and a plain module whose weights all have their shapes."""
    check_is_recipe(recipe)
    if not isinstance(model, nn.Module):
        raise RecipeError(f"model is a {type(model).__name__}, not an nn.Module. Pass the model itself.")
    is_sharded = any(hasattr(weight, mark) for weight in model.parameters() for mark in _MARKS_OF_SHARDING)
    is_wrapped = isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel)
    if is_sharded or is_wrapped or model in models_in_use:
        raise RecipeError("This model is already sharded, wrapped or in an open run. Pass a fresh, plain model.")
    for name, weight in model.named_parameters():
        if nn.parameter.is_lazy(weight):
            raise RecipeError(f"{name} is lazy and has no shape yet. Run one batch through the model first.")


def check_optimizer(optimizer: Any, scheduler: Any, model: nn.Module, recipe: Recipe) -> None:
    """Refuses optimizers and schedulers that do not fit the model, each other or the recipe."""
    members = members_of(optimizer)
    for member in members_of(scheduler):
        _check_scheduler(member, members)
    for member in members:
        _check_one_optimizer(member, model, recipe)
    if isinstance(optimizer, JointOptimizer) and members:
        _check_several_optimizers(members, model, recipe)


def check_ranks_agree(model: nn.Module, recipe: Recipe, world: World) -> None:
    """Refuses, on every rank, if any rank has another recipe, other weights or other buffers than the first."""
    facts = [f"the recipe {recipe}"]
    for name, weight in model.named_parameters():
        facts.append(f"{name} {tuple(weight.shape)} {'trainable' if weight.requires_grad else 'frozen'}")
    for name, buffer in model.named_buffers():
        facts.append(f"{name} {tuple(buffer.shape)}")

    own_difference = None
    for own, of_first_rank in itertools.zip_longest(facts, world.broadcast(facts), fillvalue="no more"):
        if own != of_first_rank:
            own_difference = f"{own} where rank 0 has {of_first_rank}"
            break
    for rank, difference in enumerate(world.gather(own_difference)):
        if difference:
            raise RecipeError(f"Rank {rank} has {difference}. Build the same model and recipe on every rank.")


def _check_scheduler(scheduler: Any, optimizers: list[Any]) -> None:
    # A scheduler of the user's own making may not say which optimizer it drives.
    if not any(getattr(scheduler, "optimizer", optimizer) is optimizer for optimizer in optimizers):
        raise RecipeError("The scheduler drives another optimizer. Pass it as a function from the optimizer.")
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise RecipeError(
            "ReduceLROnPlateau needs a validation loss, so the run cannot step it. Leave it out of apply_recipe "
            "and call scheduler.step(run.evaluate(batches).loss) yourself."
        )


def _check_one_optimizer(optimizer: object, model: nn.Module, recipe: Recipe) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise RecipeError("optimizer has to be a torch optimizer, a list of them, a function from parameters, or None.")
    name = type(optimizer).__name__
    if not set(parameters_of(optimizer)) & set(model.parameters()):
        raise RecipeError(f"This {name} holds none of the model's parameters. Build it from model.parameters().")

    has_sharded_weights = not recipe.sharding.keeps_full_weights or recipe.pipeline.is_on
    if needs_closure(optimizer) and (has_sharded_weights or recipe.precision.scales_loss):
        first_weight, _ = next(model.named_parameters())
        raise RecipeError(
            f"{name} needs whole, unscaled gradients of {first_weight} and the rest. "
            "Use sharding=none or ddp, no pipeline, and a precision other than fp16."
        )
    if isinstance(optimizer, AdamW8bit | Muon) and recipe.cuda_graphs.is_on:
        raise RecipeError(f"{name} counts its steps on the host, which a graph cannot capture. Use cuda_graphs=none.")
    if isinstance(optimizer, Muon) and recipe.sharding.zero_stage:
        raise RecipeError(f"Muon needs matrices, which sharding={recipe.sharding.name} flattens. Use sharding=full.")
    if needs_closure(optimizer) and recipe.precision.rounds_stochastically:
        raise RecipeError(
            f"{name} updates all weights together, and cannot round each. Use precision.rounding=nearest."
        )

    epsilons = [group["eps"] for group in optimizer.param_groups if isinstance(group.get("eps"), float)]
    if recipe.precision.stores_fp16 and min(epsilons, default=1) < _SMALLEST_FP16:
        raise RecipeError(
            f"{name}'s eps={min(epsilons)} is zero in fp16, so precision=fp16_true would divide by zero. "
            "Use eps=1e-4, or precision=fp16."
        )


def _check_several_optimizers(optimizers: list[Any], model: nn.Module, recipe: Recipe) -> None:
    if recipe.cuda_graphs.is_on or any(needs_closure(optimizer) for optimizer in optimizers):
        raise RecipeError(
            "Several optimizers can be neither captured nor given a closure. Use one, or cuda_graphs=none."
        )
    owners = Counter(weight for optimizer in optimizers for weight in set(parameters_of(optimizer)))
    for name, weight in model.named_parameters():
        if owners[weight] > 1:
            raise RecipeError(f"{name} is in two of the optimizers, and would be stepped twice. Give it to one.")
