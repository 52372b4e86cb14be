"""Builds a run: the mesh, the techniques in their order, the parallelism, and the trainer."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from optforge.batches.micro_batches import Sizer, Splitter
from optforge.checkpoint.full_weights import FullWeights, plain_twin
from optforge.checkpoint.saving import Saver
from optforge.checkpoint.weight_files import Source, list_weights
from optforge.errors import RecipeError
from optforge.optim.adamw_8bit import AdamW8bit
from optforge.optim.joint import members_of
from optforge.optim.muon import Muon
from optforge.optim.stochastic_rounding import WidenedStep
from optforge.parallel.backend import AsGathered, Backend, Setup
from optforge.parallel.backends import make_backend
from optforge.parallel.mesh import Mesh
from optforge.parallel.optimizers import parameters_of
from optforge.parallel.placement import Placement
from optforge.parallel.sync.lockstep import Lockstep
from optforge.recipe.layout import Layout
from optforge.recipe.recipe import Recipe, check_hardware, runs_alone
from optforge.runtime.devices import machine_of
from optforge.runtime.world import World, launched_ranks, tracing_alone
from optforge.techniques.blocks import find_blocks
from optforge.techniques.fusions.switches import fuse_optimizer
from optforge.techniques.huggingface import causal_part
from optforge.techniques.order import TECHNIQUES
from optforge.techniques.technique import Transformed
from optforge.techniques.unpad.unpadding import Unpadding
from optforge.training import validation
from optforge.training.captured import CapturedStep
from optforge.training.model_options import ModelOptions
from optforge.training.other_runs import OtherRuns
from optforge.training.passes import Passes
from optforge.training.run import RunParts
from optforge.training.trainer import Trainer
from optforge.training.update import Updater
from optforge.training.user_logger import open_log


def assemble(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    recipe: Recipe,
    device: torch.device,
    options: ModelOptions,
    scheduler: Any = None,
    sizer: Sizer | None = None,
    weights: Source | None = None,
    sample: tuple[Any, Any] | None = None,
    logger: Any = None,
) -> RunParts:
    loss_fn = options.loss_fn
    check_hardware(recipe, machine_of(device))
    # A trace is of the first of the ranks that share a sample, with stand-ins for the others.
    spread = replace(recipe, tensor_parallel=1, context_parallel=1) if tracing_alone.get() else recipe
    Layout.of(spread, launched_ranks())  # refuses before the ranks wait for each other
    if recipe.pipeline.is_on and weights is not None and sample is None:
        raise RecipeError("A pipeline loads each stage's own weights, so it needs a batch first. Pass sample=(x, y).")
    mesh = Mesh(World(device, alone=runs_alone(recipe) or tracing_alone.get()), spread)
    validation.check_ranks_agree(model, recipe, mesh.all_ranks)
    if not members_of(optimizer):
        _freeze(model, recipe)
    twin = None if tracing_alone.get() else plain_twin(model, recipe)
    target = Transformed(model, optimizer, recipe, device, find_blocks(model, options.blocks))
    stored = None if weights is None else list_weights(weights)
    placement = Placement(model, stored, mesh.all_ranks, _outside_model(model, optimizer, loss_fn))
    if recipe.precision.in_half:
        placement.keep_frozen_as_stored()

    with target.patches.undone_on_error():
        sharing = _share_samples(target, mesh, options.tensor_plan) if recipe.is_model_parallel else None
        for technique in TECHNIQUES:
            technique.apply(target)
        if sharing:
            sharing.after_techniques()
        placement.cuts = {id(model.get_parameter(name)): cut for name, cut in target.cuts.items()}
        placement.optimizer = optimizer
        placement.casts = target.dtypes.casts
        placement.quantized_layouts = {id(model.get_parameter(name)): each for name, each in target.quantized.items()}
        setup = Setup(target, mesh, Lockstep(mesh.stage_group), placement, sharing)
        stands_in = tracing_alone.get() and recipe.gathers_in_half
        backend = AsGathered(setup) if stands_in else make_backend(spread, setup)
        captures = recipe.cuda_graphs.is_on
        if fused := any([_prepare(member, backend) for member in members_of(optimizer)]):  # noqa: C419
            target.note_fusion("optimizer")

        sizes = sizer if recipe.micro_batch in ("auto", None) else recipe.micro_batch
        split = Splitter(
            sizes, loss_fn, options.count_fn, options.split_fn, causal_part(model) is not None, mesh.layout.pipeline
        )
        updater = Updater(backend, scheduler, fused)
        passes = Passes(backend, loss_fn, OtherRuns(updater))
        if sharing:
            sharing.after_backend(lambda: updater.steps)
        for member in members_of(optimizer) if recipe.precision.rounds_stochastically else ():
            target.patches.enter_context(member.register_step_pre_hook(WidenedStep(lambda: updater.steps)))
        trainer = Trainer(passes, split, updater)
        if recipe.pipeline.is_on:
            from optforge.training.pipelined import PipelineTrainer

            trainer = PipelineTrainer(passes, split, updater)
            if sample is not None:
                trainer.prepare(mesh.all_ranks.broadcast(split(*sample)))
        captured = CapturedStep(trainer, fused) if captures else None
        log = open_log(logger, updater, target.patches)
        whole = FullWeights(backend, twin)
        validation.models_in_use.add(model)
        target.patches.callback(validation.models_in_use.discard, model)
    return RunParts(trainer, Saver(backend, updater, trainer.announce), whole, captured, log)


def _prepare(optimizer: torch.optim.Optimizer, backend: Backend) -> bool:
    """Returns whether it is fused."""
    recipe, ranks = backend.recipe, backend.weight_group
    if isinstance(optimizer, Muon) and ranks.size > 1:
        backend.patches.set_attribute(optimizer, "replicas", ranks.group or torch.distributed.group.WORLD)
    if isinstance(optimizer, AdamW8bit):
        backend.patches.set_attribute(optimizer, "compiles", recipe.compile_mode.is_on)
    facts = backend.model, recipe.cuda_graphs.is_on, backend.has_dtensors
    return bool(recipe.fusion.optimizer) and fuse_optimizer(optimizer, *facts)


def _freeze(model: nn.Module, recipe: Recipe) -> None:
    """Nothing is updated, so nothing needs to be wider than the arithmetic."""
    trained = {weight for other in validation.models_in_use for weight in other.parameters()}
    if shared := [name for name, weight in model.named_parameters() if weight.requires_grad and weight in trained]:
        raise RecipeError(f"Another run trains {shared[0]}, which this one would freeze. Freeze a copy.deepcopy.")
    for weight in model.requires_grad_(False).parameters():
        if recipe.precision.in_half and weight.dtype == torch.float32:
            weight.data = weight.data.to(getattr(torch, recipe.precision.compute_dtype))


def _share_samples(target: Transformed, mesh: Mesh, plan: Mapping[str, Any] | None) -> Any:
    from optforge.parallel.model_parallel.apply import ModelParallel  # torch's tensor package takes a second

    target.unpadding = Unpadding(target)  # while the model is as the user made it
    return ModelParallel(target, mesh, plan)


def _outside_model(model: nn.Module, optimizer: torch.optim.Optimizer, loss_fn: Any) -> list[torch.Tensor]:
    """A criterion's tensors, and whatever else the optimizer trains."""
    of_criterion = [*loss_fn.parameters(), *loss_fn.buffers()] if isinstance(loss_fn, nn.Module) else []
    inside = {*model.parameters(), *model.buffers()}
    return [tensor for tensor in dict.fromkeys([*parameters_of(optimizer), *of_criterion]) if tensor not in inside]
