"""What apply_recipe refuses before it changes anything."""

import weakref
from typing import Any

import torch
from torch import nn

from optforge.backends.optimizers import needs_closure, parameters_of
from optforge.errors import RecipeError
from optforge.recipe.recipe import Recipe
from optforge.runtime.world import World

models_in_use: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def check_model(model: Any, recipe: Any) -> None:
    if not isinstance(recipe, Recipe):
        raise RecipeError(f"recipe is a {type(recipe).__name__}. Make one with load_recipe or Recipe.from_config.")
    if not isinstance(model, nn.Module):
        raise RecipeError(f"model is a {type(model).__name__}, not an nn.Module. Pass the model itself.")
    sharded = any(hasattr(w, mark) for w in model.parameters() for mark in ("ds_id", "device_mesh", "on_another_stage"))
    if sharded or model in models_in_use or isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise RecipeError("This model is already sharded, wrapped or in an open run. Pass a fresh, plain model.")
    for name, weight in model.named_parameters():
        if nn.parameter.is_lazy(weight):
            raise RecipeError(f"{name} is lazy and has no shape yet. Run one batch through the model first.")


def check_optimizer(optimizer: Any, scheduler: Any, model: nn.Module, recipe: Recipe) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise RecipeError("optimizer has to be a torch optimizer, or a function from parameters to one.")
    name = type(optimizer).__name__
    if not set(parameters_of(optimizer)) & set(model.parameters()):
        raise RecipeError(f"This {name} holds none of the model's parameters. Build it from model.parameters().")
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise RecipeError("The scheduler drives another optimizer. Pass it as a function from the optimizer.")
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise RecipeError(
            "ReduceLROnPlateau needs a validation loss, so the run cannot step it. Leave it out of apply_recipe and "
            "call scheduler.step(run.evaluate(batches).loss) yourself."
        )
    in_parts = recipe.sharding.name not in ("none", "ddp") or recipe.pipeline.name != "none"
    if needs_closure(optimizer) and (in_parts or recipe.precision.name == "fp16"):
        raise RecipeError(
            f"{name} needs whole, unscaled gradients of {next(iter(dict(model.named_parameters())))} and the rest. "
            "Use sharding=none or ddp, no pipeline, and a precision other than fp16."
        )
    epsilons = [group["eps"] for group in optimizer.param_groups if isinstance(group.get("eps"), float)]
    if recipe.precision.name == "fp16_true" and min(epsilons, default=1) < 2**-24:
        raise RecipeError(
            f"{name}'s eps={min(epsilons)} is zero in fp16, so precision=fp16_true would divide by zero. "
            "Use eps=1e-4, or precision=fp16."
        )


def check_ranks_agree(model: nn.Module, recipe: Recipe, world: World) -> None:
    facts = [f"the recipe {recipe}"]
    facts += [
        f"{name} {tuple(w.shape)} {'trainable' if w.requires_grad else 'frozen'}"
        for name, w in model.named_parameters()
    ]
    facts += [f"{name} {tuple(buffer.shape)}" for name, buffer in model.named_buffers()]
    first = world.broadcast(facts)
    difference = next(
        (f"{a} where rank 0 has {b}" for a, b in zip([*facts, "no more"], [*first, "no more"], strict=False) if a != b),
        None,
    )
    for rank, found in enumerate(world.gather(difference)):
        if found:
            raise RecipeError(f"Rank {rank} has {found}. Build the same model and recipe on every rank.")
