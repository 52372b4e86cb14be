"""apply_recipe. It stands above the estimator, which it asks for micro_batch=auto, and which traces `assemble`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from optforge.batches.micro_batches import CountFn, Sizer, SplitFn
from optforge.checkpoint.weight_files import Source
from optforge.estimate.auto_micro_batch import AutoSize
from optforge.optim.joint import as_one_optimizer, as_one_scheduler
from optforge.recipe.recipe import Recipe, for_frozen_model
from optforge.runtime.devices import pick_device
from optforge.techniques.blocks import Blocks
from optforge.training import validation
from optforge.training.assembly import assemble
from optforge.training.managed_run import ManagedRun
from optforge.training.model_options import LossFn, ModelOptions, TensorPlan
from optforge.training.run import Run, RunParts
from optforge.training.token_split import SplitByTokens

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]


def apply_recipe(
    model: nn.Module,
    optimizer: Optimizers | Callable[[Iterable[nn.Parameter]], Optimizers] | None,
    recipe: Recipe,
    *,
    loss_fn: LossFn | None = None,
    scheduler: Any = None,
    device: str | torch.device | None = None,
    blocks: Blocks | None = None,
    count_fn: CountFn | None = None,
    split_fn: SplitFn | None = None,
    weights: Source | None = None,
    sample: tuple[Any, Any] | None = None,
    logger: str | Mapping[str, Any] | Any | None = None,
    tensor_plan: TensorPlan | None = None,
) -> Run:
    """Put `model` and `optimizer` under `recipe`, in place. docs/python.md describes the arguments."""
    options = ModelOptions(loss_fn, blocks, count_fn, split_fn, tensor_plan)
    return Run(_check_and_assemble(model, optimizer, recipe, options, scheduler, device, weights, sample, logger))


def apply_managed(
    model: nn.Module,
    optimizer: Optimizers | Callable[[Iterable[nn.Parameter]], Optimizers] | None,
    recipe: Recipe,
    *,
    scheduler: Any = None,
    device: str | torch.device | None = None,
    weights: Source | None = None,
    sample: tuple[Any, Any] | None = None,
    logger: Any = None,
    **model_options: Any,
) -> ManagedRun:
    """`apply_recipe` for optforge's own tasks and integrations. It takes the same arguments, and is not public."""
    options = ModelOptions(**model_options)
    parts = _check_and_assemble(model, optimizer, recipe, options, scheduler, device, weights, sample, logger)
    return ManagedRun(parts)


def _check_and_assemble(
    model: nn.Module,
    optimizer: Any,
    recipe: Recipe,
    options: ModelOptions,
    scheduler: Any,
    device: str | torch.device | None,
    weights: Source | None,
    sample: tuple[Any, Any] | None,
    logger: Any,
) -> RunParts:
    validation.check_model(model, recipe)
    if callable(optimizer) and not isinstance(optimizer, torch.optim.Optimizer):
        optimizer = optimizer(list(model.parameters()))
    if optimizer is None:
        recipe = for_frozen_model(recipe)
    joint = as_one_optimizer(optimizer)
    scheduler = as_one_scheduler(scheduler, joint)
    validation.check_optimizer(joint, scheduler, model, recipe)
    device = pick_device(device)
    sizer: Sizer | None = None
    if isinstance(options.split_fn, SplitByTokens):
        sizer = options.split_fn.budget
    elif recipe.micro_batch == "auto":
        sizer = AutoSize(model, joint, recipe, device, options)
    return assemble(model, joint, recipe, device, options, scheduler, sizer, weights, sample, logger)
