"""Finds out whether anything in a space fits, and what would help if nothing does."""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace

from optforge.errors import RecipeError
from optforge.estimate.estimator import Estimator
from optforge.estimate.result import MARGIN
from optforge.plan.candidates import Candidate
from optforge.plan.evaluator import Evaluator
from optforge.plan.space import SEARCHED_KEYS, Space, varied
from optforge.recipe.hardware import hardware_table
from optforge.recipe.options.checkpointing import Checkpointing
from optforge.recipe.options.compile_mode import CompileMode
from optforge.recipe.options.cuda_graphs import CudaGraphs
from optforge.recipe.options.pipeline import Pipeline
from optforge.recipe.options.sharding import Sharding
from optforge.recipe.recipe import Recipe, overrides_of
from optforge.reporting.console import size
from optforge.reporting.progress import Show

MOST_RANKS = 16_384


def any_that_fits(estimator: Estimator, space: Space, ranks: int, show: Show) -> Recipe | None:
    """Returns a recipe that fits, however slow, or None. It tries only the few that are likely to need least."""
    try:
        evaluator = Evaluator(estimator, space, ranks, steps=1, show=show)
    except RecipeError:
        return None
    for recipe in _likely_leanest(evaluator):
        if evaluator.may_fit(recipe) and evaluator.excess(recipe) <= 0:
            return recipe
    return None


def with_offloaded_activations(evaluator: Evaluator, show: Show) -> Evaluator | None:
    """Returns an evaluator of the same space under checkpointing=offload, if that is open and makes something fit."""
    space = evaluator.space
    base = varied(space.base, checkpointing=Checkpointing("offload"))
    if base is None or not evaluator.estimator.on_gpu or "checkpointing" in space.fixed:
        return None
    space = replace(space, base=base, fixed={*space.fixed, "checkpointing"})
    if any_that_fits(evaluator.estimator, space, evaluator.ranks, show) is None:
        return None
    return Evaluator(evaluator.estimator, space, evaluator.ranks, evaluator.steps, show)


def what_would_fit(evaluator: Evaluator, show: Show) -> str:
    """Says how much memory the leanest recipe is short of, and lists each change that would make something fit."""
    candidates = [candidate for candidate in map(evaluator.candidate, _likely_leanest(evaluator)) if candidate]
    if not candidates:  # a run would refuse those few
        candidates = [candidate for candidate in map(evaluator.candidate, evaluator.leanest()) if candidate]
    leanest = min(candidates, key=lambda candidate: candidate.needed_bytes)
    capacity = leanest.estimate.capacity_bytes
    missing = max(0, leanest.needed_bytes - (1 - MARGIN) * capacity)
    lines = [
        f"Nothing fits in {size(capacity)} with a margin of {MARGIN:.0%}. The least is {size(leanest.needed_bytes)}, "
        f"{size(missing)} too much, with {' '.join(leanest.overrides)}."
    ]
    remedies = list(_remedies(evaluator, leanest, show))
    lines.append("What would fit:" if remedies else "A smaller model or seq_len would.")
    lines += [f"  {remedy}" for remedy in remedies]
    return "\n".join(lines)


def _likely_leanest(evaluator: Evaluator) -> list[Recipe]:
    """Narrows the families' leanest recipes down to a few, which spares tracing the rest."""
    recipes = evaluator.leanest()
    if not recipes:
        return []

    # Each preference applies only if some recipe meets it.
    preferences = {
        "pipeline": Pipeline(),
        "sharding": Sharding("full"),
        "cuda_graphs": CudaGraphs(),
        "compile_mode": CompileMode("default"),
    }
    for key, preferred in preferences.items():
        recipes = [recipe for recipe in recipes if getattr(recipe, key) == preferred] or recipes
    recipes = [recipe for recipe in recipes if recipe.precision.in_half and not recipe.precision.in_float8] or recipes

    # It keeps all with the fewest model-parallel ranks, and one recipe for each of the two largest numbers of them.
    by_model_parallel_ranks: dict[int, list[Recipe]] = {}
    for recipe in recipes:
        by_model_parallel_ranks.setdefault(recipe.tensor_parallel * recipe.context_parallel, []).append(recipe)
    fewest, *more = sorted(by_model_parallel_ranks)
    of_the_largest = [by_model_parallel_ranks[count][-1] for count in reversed(more[-2:])]
    return by_model_parallel_ranks[fewest] + of_the_largest


def _remedies(evaluator: Evaluator, leanest: Candidate, show: Show) -> Iterator[str]:
    """Tries one change after another, and yields a line for each that makes something fit."""
    estimator = evaluator.estimator
    space = evaluator.space
    ranks = evaluator.ranks

    if space.keeps_split and any_that_fits(estimator, replace(space, keeps_split=False), ranks, show):
        yield "smaller micro-batches, which change this model's results: allow_resplit=true"

    chosen_by_user = [key for key in SEARCHED_KEYS if key in space.fixed]
    if chosen_by_user:
        recipe = any_that_fits(estimator, _with_keys_open(space, chosen_by_user), ranks, show)
        if recipe:
            yield f"leaving {', '.join(chosen_by_user)} to the plan, as in {_as_text(recipe)}"

    if estimator.on_gpu or estimator.limit_gb:  # otherwise more ranks only share the same memory
        yield from _with_more_ranks(estimator, space, ranks, show)

    if estimator.on_gpu:
        offloaded = varied(leanest.recipe, sharding=Sharding("offload"))
        if offloaded:
            estimate = estimator.estimate(offloaded, ranks)
            if estimate.verdict == "fits":
                yield f"offload, with {size(estimate.host_bytes)} of host memory a rank: {_as_text(offloaded)}"

        larger_gpus = [gpu for gpu in hardware_table().values() if gpu.memory_gb > estimator.hardware.memory_gb]
        for gpu in sorted(larger_gpus, key=lambda gpu: gpu.memory_gb):
            if any_that_fits(Estimator(estimator.workload, gpu, "roofline"), space, ranks, show):
                yield f"a larger GPU: hardware={gpu.name}"
                break

    if not space.allow_lossy:
        recipe = any_that_fits(estimator, replace(space, allow_lossy=True), ranks, show)
        if recipe:
            yield f"narrower weights, which change the maths: plan.allow_lossy=true, for {_as_text(recipe)}"


def _with_more_ranks(estimator: Estimator, space: Space, ranks: int, show: Show) -> Iterator[str]:
    """Doubles the ranks until something fits. The batch grows to the next size that they divide."""
    ranks *= 2
    while ranks <= MOST_RANKS:
        batch_size = math.ceil(space.batch_size / ranks) * ranks
        wider = replace(_with_keys_open(space, ["sharding"]), batch_size=batch_size)
        recipe = any_that_fits(estimator.with_batch(batch_size), wider, ranks, show)
        if recipe:
            larger_batch = f" batch_size={batch_size}" if batch_size != space.batch_size else ""
            yield f"more ranks: ranks={ranks}{larger_batch} {_as_text(recipe)}"
            return
        ranks *= 2


def _with_keys_open(space: Space, keys: Collection[str]) -> Space:
    """Returns the space as if the user had not set these keys."""
    defaults = Recipe()
    base = replace(space.base, **{key: getattr(defaults, key) for key in keys})
    return replace(space, base=base, fixed=set(space.fixed) - set(keys))


def _as_text(recipe: Recipe) -> str:
    return " ".join(overrides_of(recipe))
