"""What the public functions refuse before they change anything."""

import weakref
from collections import Counter
from typing import Any

import torch
from torch import nn

from optforge.errors import RecipeError
from optforge.optim.adamw_8bit import AdamW8bit
from optforge.optim.joint import JointOptimizer, members_of
from optforge.optim.muon import Muon
from optforge.parallel.optimizers import needs_closure, parameters_of
from optforge.parallel.tensor.shard_spec import MARK
from optforge.recipe.recipe import Recipe, check_is_recipe
from optforge.runtime.world import World

models_in_use: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def check_are_functions(**given: Any) -> None:
    for name, value in given.items():
        if not callable(value) or isinstance(value, nn.Module):
            raise RecipeError(f"Everything is built several times, so pass {name} as a function, not an instance.")


def made_batch(make_batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch := make_batch(), tuple | list) or len(batch) != 2:
        raise RecipeError("make_batch has to return (inputs, target). With no target, return (inputs, None).")
    return batch[0], batch[1]


def check_model(model: Any, recipe: Any) -> None:
    check_is_recipe(recipe)
    if not isinstance(model, nn.Module):
        raise RecipeError(f"model is a {type(model).__name__}, not an nn.Module. Pass the model itself.")
    sharded = any(
        hasattr(w, mark) for w in model.parameters() for mark in ("ds_id", "device_mesh", "on_another_stage", MARK)
    )
    if sharded or model in models_in_use or isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise RecipeError("This model is already sharded, wrapped or in an open run. Pass a fresh, plain model.")
    for name, weight in model.named_parameters():
        if nn.parameter.is_lazy(weight):
            raise RecipeError(f"{name} is lazy and has no shape yet. Run one batch through the model first.")


def check_optimizer(optimizer: Any, scheduler: Any, model: nn.Module, recipe: Recipe) -> None:
    members = members_of(optimizer)
    for each in members_of(scheduler):
        if not any(getattr(each, "optimizer", member) is member for member in members):
            raise RecipeError("The scheduler drives another optimizer. Pass it as a function from the optimizer.")
        if isinstance(each, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise RecipeError(
                "ReduceLROnPlateau needs a validation loss, so the run cannot step it. Leave it out of apply_recipe "
                "and call scheduler.step(run.evaluate(batches).loss) yourself."
            )
    for member in members:
        _check_one_optimizer(member, model, recipe)
    if not isinstance(optimizer, JointOptimizer) or not members:
        return
    if recipe.cuda_graphs.is_on or any(map(needs_closure, members)):
        raise RecipeError(
            "Several optimizers can be neither captured nor given a closure. Use one, or cuda_graphs=none."
        )
    owners = Counter(weight for member in members for weight in set(parameters_of(member)))
    if twice := [name for name, weight in model.named_parameters() if owners[weight] > 1]:
        raise RecipeError(f"{twice[0]} is in two of the optimizers, and would be stepped twice. Give it to one.")


def _check_one_optimizer(optimizer: Any, model: nn.Module, recipe: Recipe) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise RecipeError("optimizer has to be a torch optimizer, a list of them, a function from parameters, or None.")
    name = type(optimizer).__name__
    if not set(parameters_of(optimizer)) & set(model.parameters()):
        raise RecipeError(f"This {name} holds none of the model's parameters. Build it from model.parameters().")
    in_parts = not recipe.sharding.keeps_full_weights or recipe.pipeline.is_on
    if needs_closure(optimizer) and (in_parts or recipe.precision.scales_loss):
        raise RecipeError(
            f"{name} needs whole, unscaled gradients of {next(iter(dict(model.named_parameters())))} and the rest. "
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
    if recipe.precision.stores_fp16 and min(epsilons, default=1) < 2**-24:
        raise RecipeError(
            f"{name}'s eps={min(epsilons)} is zero in fp16, so precision=fp16_true would divide by zero. "
            "Use eps=1e-4, or precision=fp16."
        )


def check_ranks_agree(model: nn.Module, recipe: Recipe, world: World) -> None:
    facts = [f"the recipe {recipe}"]
    named = model.named_parameters()
    facts += [f"{name} {tuple(w.shape)} {'trainable' if w.requires_grad else 'frozen'}" for name, w in named]
    facts += [f"{name} {tuple(buffer.shape)}" for name, buffer in model.named_buffers()]
    first = world.broadcast(facts)
    pairs = zip([*facts, "no more"], [*first, "no more"], strict=False)
    difference = next((f"{own} where rank 0 has {theirs}" for own, theirs in pairs if own != theirs), None)
    for rank, found in enumerate(world.gather(difference)):
        if found:
            raise RecipeError(f"Rank {rank} has {found}. Build the same model and recipe on every rank.")
