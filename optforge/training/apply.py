"""apply_recipe: the one place where the order of the transforms is written."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import nn

from optforge.backends.base import AsGathered, Backend, Setup
from optforge.backends.lockstep import Lockstep
from optforge.backends.optimizers import parameters_of
from optforge.backends.weights import Source, Weights
from optforge.cost.layers import Skeleton
from optforge.errors import RecipeError, first_line
from optforge.recipe.recipe import Recipe, gathers_in_half, runs_alone
from optforge.recipe.rules import check_hardware, check_ranks
from optforge.runtime.devices import machine_of, pick_device
from optforge.runtime.world import World, launched_ranks, tracing_alone
from optforge.training import validation
from optforge.training.captured import CapturedStep, check_capturable
from optforge.training.passes import Passes
from optforge.training.pieces import CountFn, Sizer, SplitFn, Splitter
from optforge.training.run import Run
from optforge.training.trainer import Trainer
from optforge.training.update import Updater
from optforge.training.user_logger import open_log
from optforge.transforms.attention import set_attention
from optforge.transforms.blocks import Blocks, find_blocks
from optforge.transforms.checkpointing import checkpoint_blocks
from optforge.transforms.compile import compile_blocks
from optforge.transforms.fusion import fuse_model, fuse_optimizer
from optforge.transforms.huggingface import causal_part, drop_generation_cache
from optforge.transforms.masks import avoid_mask_reads
from optforge.transforms.patches import Patches
from optforge.transforms.precision import Dtypes, set_precision

OptimizerOrFactory = torch.optim.Optimizer | Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]


def apply_recipe(
    model: nn.Module,
    optimizer: OptimizerOrFactory,
    recipe: Recipe,
    *,
    loss_fn: Callable[[Any, Any], Any] | None = None,
    scheduler: Any = None,
    device: str | torch.device | None = None,
    blocks: Blocks | None = None,
    count_fn: CountFn | None = None,
    split_fn: SplitFn | None = None,
    weights: Source | None = None,
    sample: tuple[Any, Any] | None = None,
    logger: str | Mapping[str, Any] | Any | None = None,
) -> Run:
    """Put `model` and `optimizer` under `recipe`, in place. docs/python.md describes the arguments."""
    validation.check_model(model, recipe)
    if callable(optimizer) and not isinstance(optimizer, torch.optim.Optimizer):
        optimizer = optimizer(list(model.parameters()))
    if isinstance(scheduler, type) or (callable(scheduler) and not hasattr(scheduler, "step")):
        scheduler = scheduler(optimizer)
    validation.check_optimizer(optimizer, scheduler, model, recipe)
    device = pick_device(device)
    check_hardware(recipe, machine_of(device))
    check_ranks(recipe, launched_ranks())
    captures = recipe.cuda_graphs.name == "step"
    if captures:
        check_capturable(optimizer, bool(recipe.fusion.optimizer))
    pipelined = recipe.pipeline.name != "none"
    if pipelined and weights is not None and sample is None:
        raise RecipeError("A pipeline loads each stage's own weights, so it needs a batch first. Pass sample=(x, y).")
    everyone = World(device, alone=runs_alone(recipe) or tracing_alone.get())
    world, along = everyone.grid(recipe.pipeline.depth)
    validation.check_ranks_agree(model, recipe, everyone)
    found = find_blocks(model, blocks)
    placement = Weights(model, weights, everyone, _beside_model(model, optimizer, loss_fn))
    placement.keep_frozen_as_stored(recipe.precision.name)
    options = {"loss_fn": loss_fn, "blocks": blocks, "count_fn": count_fn, "split_fn": split_fn}
    sizes = _micro_batch(model, optimizer, recipe, device, everyone.size, options)

    patches = Patches()
    with patches.undone_on_error():
        dtypes = set_precision(model, recipe.precision.name, device, patches, gathers_in_half(recipe))
        placement.casts = dtypes.casts
        set_attention(model, recipe.attention, patches)
        avoid_mask_reads(model, recipe.attention.name, patches)
        if recipe.checkpointing.name != "none" or recipe.compile_mode.name != "none" or pipelined:
            drop_generation_cache(model, patches)
        skeleton = _skeleton(model, dtypes) if pipelined else None
        fusions = fuse_model(model, with_usable_fusions(recipe), dtypes, patches)
        checkpointed = checkpoint_blocks(model, found, recipe, patches)
        to_compile = found or [module for module in model.children() if pipelined and list(module.parameters())]
        compiled = compile_blocks(model, to_compile, recipe.compile_mode, device, checkpointed, patches)
        setup = Setup(model, optimizer, found, recipe, dtypes, world, everyone, Lockstep(world), placement, patches)
        backend = _backend_class(recipe)(setup, *((along, skeleton, checkpointed) if pipelined else ()))
        fused = bool(recipe.fusion.optimizer) and fuse_optimizer(optimizer, model, captures, backend.has_dtensors)
        if fused:
            fusions.note("optimizer")

        passes = Passes(backend, loss_fn, fusions.vocabulary_loss, marks_steps=compiled.inductor_cuda_graphs)
        split = Splitter(sizes, loss_fn, count_fn, split_fn, causal_part(model) is not None, along.size)
        updater = Updater(backend, scheduler, fused)
        trainer = Trainer(passes, split, updater)
        if pipelined:
            from optforge.training.pipelined import PipelineTrainer

            trainer = PipelineTrainer(passes, split, updater, holds_logits=fusions.vocabulary_loss is None)
            if sample is not None:
                trainer.prepare(everyone.broadcast(split(*sample)))
        captured = CapturedStep(trainer, fused) if captures else None
        applied = {
            "backend": backend.name,
            "ranks": everyone.size,
            "nodes": -(-everyone.size // everyone.local_size),
            "device": device.type,
            "dtypes": dtypes.describe(),
            "attention": recipe.attention.kernel or recipe.attention.name,
            "blocks": len(found),
            "blocks_checkpointed": len(checkpointed),
            "fusions": fusions.names,
        }
        log = open_log(logger, trainer.updater, patches)
        validation.models_in_use.add(model)
        patches.callback(validation.models_in_use.discard, model)
    return Run(trainer, captured, log, compiled, applied)


def _beside_model(model: nn.Module, optimizer: torch.optim.Optimizer, loss_fn: Any) -> list[torch.Tensor]:
    """A criterion's tensors, and whatever else the optimizer trains."""
    of_criterion = [*loss_fn.parameters(), *loss_fn.buffers()] if isinstance(loss_fn, nn.Module) else []
    inside = {*model.parameters(), *model.buffers()}
    return [tensor for tensor in dict.fromkeys([*parameters_of(optimizer), *of_criterion]) if tensor not in inside]


def _micro_batch(
    model: nn.Module, optimizer: Any, recipe: Recipe, device: torch.device, ranks: int, options: dict[str, Any]
) -> int | Sizer | None:
    if recipe.micro_batch != "auto":
        return recipe.micro_batch
    from optforge.analysis.estimate.sizing import AutoSize  # upwards, since the estimator traces apply_recipe itself

    return AutoSize(model, optimizer, recipe, device, ranks, options)


def _skeleton(model: nn.Module, dtypes: Dtypes) -> Skeleton:
    try:
        return Skeleton(model, dtypes.casts, dtypes.device)
    except (RuntimeError, TypeError) as error:
        raise RecipeError(
            f"A pipeline traces a copy of the model, and {type(model).__name__} cannot be copied "
            f"({first_line(error)[:160]}). Use pipeline=none."
        ) from None


def with_usable_fusions(recipe: Recipe) -> Recipe:
    """The chunked loss takes the head's gradient at once, which zero_bubble puts off."""
    fusion = replace(recipe.fusion, vocab_loss=False)
    return replace(recipe, fusion=fusion) if recipe.pipeline.name == "zero_bubble" else recipe


def _backend_class(recipe: Recipe) -> Callable[..., Backend]:
    """Imported on demand: FSDP2 and DeepSpeed each take seconds."""
    sharding = recipe.sharding.name
    if tracing_alone.get() and gathers_in_half(recipe):
        return AsGathered
    if recipe.pipeline.name != "none":
        return import_module("optforge.backends.pipeline.backend").PipelineBackend
    if sharding == "none":
        return Backend
    if sharding == "ddp":
        return import_module("optforge.backends.ddp").DdpBackend
    if sharding.startswith("zero"):
        return import_module("optforge.backends.zero").ZeroBackend
    return import_module("optforge.backends.fsdp").FsdpBackend
