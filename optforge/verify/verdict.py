"""Checks that a recipe trains a model as a plain fp32 loop does."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from optforge.batches.micro_batches import CountFn, SplitFn
from optforge.errors import RecipeError
from optforge.parallel.sync.batch_norm import batch_norms, uses_batch_statistics
from optforge.recipe.layout import Layout
from optforge.recipe.options.fusion import Fusion
from optforge.recipe.options.sharding import Sharding
from optforge.recipe.recipe import GROUPS, Recipe, check_hardware, runs_alone, tolerance_of
from optforge.runtime.devices import machine_of, pick_device, threads_of
from optforge.runtime.launcher import default_ranks, launch
from optforge.runtime.world import World, launched_ranks
from optforge.techniques.blocks import Blocks
from optforge.training.gradient_cache import BY_GRADIENT_CACHE
from optforge.training.model_options import LossFn, ModelOptions, TensorPlan
from optforge.training.validation import check_are_functions, made_batch
from optforge.verify.differences import Check, Errors, errors, judge
from optforge.verify.sampled_gradients import couples_samples, is_random
from optforge.verify.trials import Outcome, Split, Trials

_LABELS = {"loss": "loss", "grad_norm": "gradient norm", "update": "update"}
_LABELS |= {"optimizer_state": "optimizer state", "buffer": "buffer"}
_WORST_SHOWN = 3


@dataclass(frozen=True)
class Verdict:
    """True if the recipe passed. Printing it gives the report."""

    ok: bool
    checks: tuple[Check, ...]  # worst first, by error over tolerance
    causes: tuple[str, ...]  # on failure, the recipe groups without which it passes
    coupled: bool  # whether the result depends on how the batch is split
    notes: tuple[str, ...]
    reference: str  # the plain loop that the errors are against: "fp32", or an autocast
    applied: dict[str, Any]

    def __bool__(self) -> bool:
        return self.ok

    def worst(self, quantity: str = "update", count: int = _WORST_SHOWN) -> list[Check]:
        return [check for check in self.checks if check.quantity == quantity][:count]

    def __str__(self) -> str:
        lines = [f"{'':16}{'error':>9}{'allowed':>9}  worst"]
        for quantity, label in _LABELS.items():
            for index, check in enumerate(self.worst(quantity, _WORST_SHOWN if quantity == "update" else 1)):
                mark = "" if check.ok else "  <- too far"
                lines.append(f"{'' if index else label:16}{check.error:9.1e}{check.tolerance:9.1e}  {check.name}{mark}")
        return "\n".join([*lines, "", *self.notes, self.summary()])

    def summary(self) -> str:
        if self.ok:
            return f"PASS: the recipe trains this model as the plain {self.reference} loop does."
        worst = next((check for check in self.worst() if not check.ok), self.checks[0])
        what, causes = f"{_LABELS[worst.quantity]} of {worst.name}", ", ".join(self.causes)
        return f"FAIL: the {what} differs from the plain loop. Cause: {causes}."


def verify(
    make_model: Callable[[], nn.Module],
    make_batch: Callable[[], tuple[Any, Any]],
    recipe: Recipe,
    *,
    optimizer: Callable[..., torch.optim.Optimizer],
    loss_fn: LossFn | None = None,
    ranks: int | None = None,
    steps: int = 3,
    tolerance: float | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    scheduler: Callable[[torch.optim.Optimizer], Any] | None = None,
    blocks: Blocks | None = None,
    count_fn: CountFn | None = None,
    split_fn: SplitFn | None = None,
    tensor_plan: TensorPlan | None = None,
) -> Verdict:
    """Train a few steps under `recipe` and as a plain loop, and compare. It starts the ranks unless they exist."""
    check_are_functions(make_model=make_model, make_batch=make_batch, optimizer=optimizer)
    if steps < 1:
        raise RecipeError(f"steps={steps} compares nothing. Use 1 or more.")
    chosen = pick_device(device)
    check_hardware(recipe, machine_of(chosen))
    exist = torch.distributed.is_initialized() or launched_ranks() > 1
    if exist and ranks not in (None, launched_ranks()):
        raise RecipeError(f"ranks={ranks}, but {launched_ranks()} are running. Leave ranks out.")
    ranks = launched_ranks() if exist else ranks or default_ranks(recipe, chosen)
    Layout.of(recipe, ranks)
    options = ModelOptions(loss_fn, blocks, count_fn, split_fn, tensor_plan)

    def on_each_rank() -> Verdict:
        world = World(pick_device(chosen.type if ranks > 1 else chosen), alone=runs_alone(recipe))
        with torch.random.fork_rng([world.device] if world.device.type == "cuda" else []):
            torch.manual_seed(seed)
            batches = world.broadcast([made_batch(make_batch) for _ in range(steps)] if world.rank == 0 else None)
            return verify_trials(
                Trials(make_model, batches, optimizer, world, seed, options, scheduler), recipe, tolerance
            )

    return on_each_rank() if exist or ranks == 1 else launch(ranks, on_each_rank)[0]


def verify_trials(trials: Trials, recipe: Recipe, tolerance: float | None) -> Verdict:
    """Every rank calls it and gets the verdict. The first runs the plain loops and judges."""
    world = trials.world
    with threads_of(world.local_size):
        first = _Judge(trials, tolerance) if world.rank == 0 else None
    trials.seeds_each_micro_batch = world.broadcast(trials.seeds_each_micro_batch)
    if world.broadcast(first and first.needs_own_statistics):
        recipe = replace(recipe, allow_resplit=True)

    def attempt(candidate: Recipe) -> tuple[list[Check], dict[str, Any]]:
        gc.collect()
        outcome = trials.under(candidate)
        with threads_of(world.local_size):
            return world.broadcast(first.checks(outcome, candidate) if first else None), outcome.applied

    checks, applied = attempt(recipe)
    ok, causes = checks[0].ok, []
    findings = world.broadcast((first.coupled, tuple(first.notes), first.reference) if first else None)
    if not ok:
        plainer = _plainer_recipes(recipe, world.size)
        causes = [group for group, candidate in plainer.items() if attempt(candidate)[0][0].ok]
        if not causes and world.size > 1:
            causes = ["sharding (splitting the batch over ranks; if the loss is no plain mean, pass count_fn)"]
        causes = causes or [f"no single group; tried {', '.join(plainer) or 'a plain recipe'}"]
    return Verdict(ok, tuple(checks), tuple(causes), *findings, applied)  # type: ignore[call-arg]


class _Judge:
    def __init__(self, trials: Trials, tolerance: float | None) -> None:
        self.trials, self.tolerance = trials, tolerance
        self.notes: list[str] = []
        self._references: dict[tuple[Split, Any], Outcome] = {}
        self._controls: dict[tuple[Any, ...], tuple[Outcome, Errors]] = {}
        self.reference = "fp32"
        probe = trials.model().to(trials.world.device)
        if any(weight.dtype.itemsize < 4 and weight.is_floating_point() for weight in probe.parameters()):
            probe.float()
        if trials.dropout_layers:
            self.notes.append(f"Dropout is off on both sides ({trials.dropout_layers} rates).")
        trials.seeds_each_micro_batch = is_random(trials, probe)
        self.coupled = not trials.seeds_each_micro_batch and couples_samples(trials, probe)
        if trials.seeds_each_micro_batch:
            self.notes.append("The model draws random numbers, so both sides run the same pieces with the same seeds.")
        self._has_batch_norm = any(map(uses_batch_statistics, batch_norms(probe).values()))
        self.needs_own_statistics = self._has_batch_norm and trials.seeds_each_micro_batch
        if self.needs_own_statistics:
            self.notes.append("So each piece also keeps its own BatchNorm statistics, as under allow_resplit=true.")

    def checks(self, outcome: Outcome, recipe: Recipe) -> list[Check]:
        checks = self._of_training(outcome, recipe)
        if not recipe.quantization.is_on:
            return checks
        split = self._split(outcome, recipe)
        rounded, published = self._references[split, recipe.quantization].losses[0], self.trials.first_loss(split)
        error, allowed = abs(rounded - published) / (abs(published) or 1), recipe.quantization.loss_tolerance
        self.notes.append(
            f"The plain loop trains on the same rounded weights. Rounding them moves the first loss from "
            f"{published:.4f} to {rounded:.4f}, by {error:.1%}; {allowed:.0%} is allowed."
        )
        checks.append(Check("loss", "the rounded weights", error, self.tolerance or allowed))
        return sorted(checks, key=lambda check: -check.error / check.tolerance)

    def _split(self, outcome: Outcome, recipe: Recipe) -> Split:
        trials, layout = self.trials, Layout.of(recipe, self.trials.world.size)
        trials.joins_outputs = outcome.applied.get("loss_rule") == BY_GRADIENT_CACHE
        is_made_exact = not recipe.allow_resplit if self._has_batch_norm else trials.joins_outputs
        follows_split = (self.coupled and not is_made_exact) or trials.seeds_each_micro_batch
        if self.coupled:
            pieces = "a plain loop over the same pieces" if follows_split else "a plain loop on the whole batch"
            note = f"The model or its loss couples the samples of a batch. The reference is {pieces}."
            self.notes += [] if note in self.notes else [note]
        micro_batch = outcome.applied["micro_batch"] if recipe.micro_batch == "auto" else recipe.micro_batch
        return (micro_batch, layout.data_ranks, layout.pipeline) if follows_split else (None, 1, 1)

    def _of_training(self, outcome: Outcome, recipe: Recipe) -> list[Check]:
        trials, split = self.trials, self._split(outcome, recipe)
        if (key := (split, recipe.quantization)) not in self._references:
            self._references[key] = trials.plain(recipe, split)
        reference, allowed = self._references[key], tolerance_of(recipe)
        of_optimizer = {name: getattr(trials.optimizer_tolerance, name) for name in _LABELS}
        allowed = allowed._replace(**{name: max(each, getattr(allowed, name)) for name, each in of_optimizer.items()})
        found, rounding = errors(outcome, reference)
        if lost := [name for name, share in rounding.items() if share > 0.5]:
            self.notes.append(
                f"The updates of {len(lost)} parameters, such as {lost[0]}, are largely lost to rounding in "
                "storage, so they are hardly checked. Use a higher rate, or fp32 master weights."
            )
        checks = judge(found, rounding, allowed, None, self.tolerance)
        if checks[0].ok or self.tolerance:
            return checks
        name, half = allowed.rounding, getattr(torch, allowed.control_dtype) if allowed.control_dtype else None
        if (name, key) not in self._controls:
            control = trials.plain(recipe, split, half, 0 if half else 4 * torch.finfo(torch.float32).eps)
            self._controls[name, key] = control, errors(control, reference)[0]
        control, noise = self._controls[name, key]
        widened = judge(found, rounding, allowed, noise, None)
        if widened[0].ok:
            self.notes.append(f"The tolerances are widened to what {name} rounding does to the plain loop itself.")
        # No tolerance can be wide enough for a model that autocast moves this far, and still catch a fault.
        elif allowed.control_is_alike and not judge(noise, rounding, allowed, None, None)[0].ok:
            against_control = judge(*errors(outcome, control), allowed, noise, None)
            if against_control[0].ok:
                self.reference = f"{name} autocast"
                apart = max(error for (quantity, _), error in noise.items() if quantity == "loss")
                self.notes.append(
                    f"This model is sensitive to {name}: under torch's own autocast, the plain loop's loss is "
                    f"{apart:.1%} from that in fp32. So the errors are those against the autocast loop."
                )
                return against_control
        return widened


def _plainer_recipes(recipe: Recipe, ranks: int) -> dict[str, Recipe]:
    """The recipe with one group at a time set to its plainest option."""
    plainest = Recipe(fusion=Fusion("none"), sharding=Sharding("ddp" if ranks > 1 else "none"))
    candidates = {}
    for group in (*GROUPS, "micro_batch", "tensor_parallel", "context_parallel"):
        if getattr(recipe, group) != getattr(plainest, group):
            changes = {group: getattr(plainest, group)}
            if group in ("pipeline", "tensor_parallel", "context_parallel") and not recipe.sharding.is_on:
                changes["sharding"] = plainest.sharding  # the ranks still need something to do
            elif group == "sharding" and ranks == Layout.least(recipe).ranks > 1:
                continue
            try:
                candidates[group] = replace(recipe, **changes)
            except RecipeError:
                continue
    return candidates
