"""`optforge.verify`, and the `Verdict` that it returns."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from optforge.batches.counts import CountFn
from optforge.batches.micro_batches import SplitFn
from optforge.errors import RecipeError
from optforge.recipe.layout import Layout
from optforge.recipe.options.fusion import Fusion
from optforge.recipe.options.sharding import Sharding
from optforge.recipe.recipe import GROUPS, Recipe, check_hardware, runs_alone
from optforge.runtime.devices import machine_of, pick_device, threads_of
from optforge.runtime.launcher import default_ranks, launch
from optforge.runtime.phases import phase
from optforge.runtime.quiet import no_logging
from optforge.runtime.world import World, launched_ranks, ranks_are_running
from optforge.techniques.blocks import Blocks
from optforge.training.model_options import LossFn, ModelOptions, TensorPlan
from optforge.training.validation import check_are_functions, made_batch
from optforge.verify.differences import Check, Quantity, passes
from optforge.verify.judge import Judge
from optforge.verify.recipe_loop import train_under_recipe
from optforge.verify.trials import Trials

_LABELS: dict[Quantity, str] = {
    "loss": "loss",
    "grad_norm": "gradient norm",
    "update": "update",
    "optimizer_state": "optimizer state",
    "buffer": "buffer",
}
_UPDATES_SHOWN = 3
_MODEL_PARALLEL_KEYS = ("pipeline", "tensor_parallel", "context_parallel")


@dataclass(frozen=True)
class Verdict:
    """The result of `optforge.verify`. It is true if the recipe passed, and printing it gives the full report.

    Attributes:
        ok: Whether every check passed.
        checks: Every comparison that was made. The worst come first, by their error over their tolerance.
        causes: After a failure, the groups of the recipe, such as "precision", with whose plainest option it passes.
            If there is no such group, it holds one sentence that says what was tried. It is empty after a pass.
        coupled: Whether the samples of a batch affect each other, as under BatchNorm or a contrastive loss, so that the
            result may depend on how a batch is split.
        notes: Sentences on how the comparison was made, such as that dropout was off or a tolerance was widened.
        reference: The plain loop that the errors are against. It is "fp32", or for a model that a half precision
            itself moves too far, a name such as "bf16 autocast".
        applied: What the recipe did to the model, as in `Run.applied`.
    """

    ok: bool
    checks: tuple[Check, ...]
    causes: tuple[str, ...]
    coupled: bool
    notes: tuple[str, ...]
    reference: str
    applied: dict[str, Any]

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        lines = [f"{'':16}{'error':>9}{'allowed':>9}  worst"]
        for quantity, label in _LABELS.items():
            count = _UPDATES_SHOWN if quantity == "update" else 1
            for index, check in enumerate(self.worst(quantity, count)):
                heading = label if index == 0 else ""
                mark = "" if check.ok else "  <- too far"
                lines.append(f"{heading:16}{check.error:9.1e}{check.tolerance:9.1e}  {check.name}{mark}")
        return "\n".join([*lines, "", *self.notes, self.summary()])

    def worst(self, quantity: Quantity = "update", count: int = _UPDATES_SHOWN) -> list[Check]:
        """Returns the worst checks of one quantity, with the very worst first.

        Args:
            quantity: One of "loss", "grad_norm", "update", "optimizer_state" and "buffer".
            count: The most checks to return.
        """
        return [check for check in self.checks if check.quantity == quantity][:count]

    def summary(self) -> str:
        """Returns one line that says PASS, or FAIL with what differs and its cause."""
        if self.ok:
            return f"PASS: the recipe trains this model as the plain {self.reference} loop does."
        # A failed update is named before anything else, since it says in which parameter to look.
        failed_updates = [check for check in self.worst("update") if not check.ok]
        named = failed_updates[0] if failed_updates else self.checks[0]
        what = f"{_LABELS[named.quantity]} of {named.name}"
        return f"FAIL: the {what} differs from the plain loop. Cause: {', '.join(self.causes)}."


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
    """Trains a model for a few steps under `recipe` and as a plain fp32 loop, and compares the two.

    It compares each step's loss and gradient norm, each parameter's update and optimizer state, and each buffer, with
    dropout off on both sides. After a failure it tries the recipe again with one group at a time at its plainest
    option, to name the cause.

    It starts the ranks that the recipe needs. If ranks are already running, as under torchrun, each of them has to call
    it. The first rank also runs the plain loop, and so has to hold the full model and its optimizer.

    Args:
        make_model: Builds a new model each time it is called. Torch is seeded before each call.
        make_batch: Returns `(inputs, target)` for one step. This is the global batch, which is divided among the ranks.
            It is called `steps` times, on the first rank.
        recipe: The recipe to verify, as from `optforge.load_recipe`.
        optimizer: Builds an optimizer from a list of parameters, as `torch.optim.AdamW` does.
        loss_fn: Takes the model's output and the target, and returns the loss. None if the model returns its own.
        ranks: How many ranks to start. None takes those that are running, or else the default for the recipe.
        steps: How many updates each side makes.
        tolerance: One limit for every relative error. None takes the limits from the recipe's options, and widens
            them for a model that rounding alone moves further.
        seed: The seed for the model's first weights and for the batches.
        device: The device to train on. None takes a GPU if there is one.
        scheduler: Builds a learning-rate scheduler from the optimizer.
        blocks: The model's repeated blocks, as in `apply_recipe`. None finds them.
        count_fn: Says how many items the loss of a micro-batch averages, as in `apply_recipe`.
        split_fn: Cuts a batch into smaller ones, as in `apply_recipe`. Here it also divides a batch among the ranks.
        tensor_plan: How tensor parallelism shards each layer, as in `apply_recipe`.

    Returns:
        The verdict, which is the same on every rank. A recipe that trains differently gives a false verdict, and does
        not raise.

    Raises:
        RecipeError: If an argument is invalid, or the recipe cannot be applied to this model or on this hardware.
    """
    check_are_functions(make_model=make_model, make_batch=make_batch, optimizer=optimizer)
    if steps < 1:
        raise RecipeError(f"steps={steps} compares nothing. Use 1 or more.")
    chosen_device = pick_device(device)
    check_hardware(recipe, machine_of(chosen_device))

    are_running = ranks_are_running()
    if are_running and ranks not in (None, launched_ranks()):
        raise RecipeError(f"ranks={ranks}, but {launched_ranks()} are running. Leave ranks out.")
    rank_count = launched_ranks() if are_running else ranks or default_ranks(recipe, chosen_device)
    Layout.of(recipe, rank_count)  # This refuses a number of ranks that the recipe cannot use, before any is started.
    options = ModelOptions(loss_fn, blocks, count_fn, split_fn, tensor_plan)

    def on_each_rank() -> Verdict:
        own_device = pick_device(chosen_device.type if rank_count > 1 else chosen_device)
        world = World(own_device, alone=runs_alone(recipe))
        # The caller's random state is put back afterwards.
        with torch.random.fork_rng([world.device] if world.device.type == "cuda" else []):
            torch.manual_seed(seed)
            batches = world.broadcast([made_batch(make_batch) for _ in range(steps)] if world.rank == 0 else None)
            trials = Trials(make_model, batches, optimizer, world, seed, options, scheduler)
            return verify_trials(trials, recipe, tolerance)

    if are_running or rank_count == 1:
        return on_each_rank()
    verdicts = launch(rank_count, on_each_rank)
    return verdicts[0]


def verify_trials(trials: Trials, recipe: Recipe, tolerance: float | None) -> Verdict:
    """Verifies `recipe` on ranks that are running. Every rank calls it and gets the verdict, and the first judges."""
    world = trials.world
    # While the first rank runs a plain loop the others only wait, so it takes their share of the CPU too.
    # What a library logs of a plain loop, such as that it runs a slow reference, does not hold for the recipe.
    with threads_of(world.local_size), no_logging(), phase("Verifying: examining the model"):
        judge = Judge(trials, tolerance) if world.rank == 0 else None
    trials.seeds_each_micro_batch = world.broadcast(trials.seeds_each_micro_batch)
    if world.broadcast(judge is not None and judge.needs_own_statistics):
        recipe = replace(recipe, allow_resplit=True)

    attempt = _attempt(trials, judge, recipe)
    # These are read before the search for causes, whose attempts add notes of their own.
    findings = (judge.coupled, tuple(judge.notes), judge.reference) if judge else None
    coupled, notes, reference = world.broadcast(findings)
    ok = passes(attempt.checks)
    return Verdict(
        ok=ok,
        checks=tuple(attempt.checks),
        causes=() if ok else _causes_of_failure(trials, judge, recipe),
        coupled=coupled,
        notes=notes,
        reference=reference,
        applied=attempt.applied,
    )


class _Attempt(NamedTuple):
    checks: list[Check]
    applied: dict[str, Any]


def _attempt(trials: Trials, judge: Judge | None, recipe: Recipe) -> _Attempt:
    """Trains under one recipe on all ranks, and gives each of them the first rank's checks."""
    gc.collect()  # The last attempt's model may still be held by reference cycles.
    with phase("Verifying: the recipe", unit="steps"):
        outcome = train_under_recipe(trials, recipe)
    with threads_of(trials.world.local_size), no_logging():
        checks = judge.checks(outcome, recipe) if judge else None
        return _Attempt(trials.world.broadcast(checks), outcome.applied)


def _causes_of_failure(trials: Trials, judge: Judge | None, recipe: Recipe) -> tuple[str, ...]:
    """Returns the groups of a failed recipe without which it passes, or else a sentence on what is left."""
    plainer = _plainer_recipes(recipe, trials.world.size)
    causes = tuple(group for group, candidate in plainer.items() if passes(_attempt(trials, judge, candidate).checks))
    if causes:
        return causes
    if trials.world.size > 1:
        return ("sharding (splitting the batch over ranks; if the loss is no plain mean, pass count_fn)",)
    return (f"no single group; tried {', '.join(plainer) or 'a plain recipe'}",)


def _plainer_recipes(recipe: Recipe, ranks: int) -> dict[str, Recipe]:
    """Returns, for each group that can be changed on these ranks, the recipe with that group at its plainest option."""
    plainest = Recipe(fusion=Fusion("none"), sharding=Sharding("ddp" if ranks > 1 else "none"))
    all_ranks_are_model_parallel = ranks > 1 and ranks == Layout.least(recipe).ranks
    candidates = {}
    for group in (*GROUPS, "micro_batch", "tensor_parallel", "context_parallel"):
        if getattr(recipe, group) == getattr(plainest, group):
            continue
        if group == "sharding" and all_ranks_are_model_parallel:
            continue  # There is only one data-parallel rank, so no batch is divided.
        changes = {group: getattr(plainest, group)}
        if group in _MODEL_PARALLEL_KEYS and not recipe.sharding.is_on:
            changes["sharding"] = plainest.sharding  # The ranks still need something to do.
        try:
            candidates[group] = replace(recipe, **changes)
        except RecipeError:  # Another option of the recipe needs this one.
            continue
    return candidates
