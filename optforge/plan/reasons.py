"""Puts into words why a recipe wins, or what would help when none fits."""

import math
from collections.abc import Iterator
from dataclasses import replace

from optforge.errors import RecipeError
from optforge.estimate.estimator import MARGIN, Estimator
from optforge.plan.candidates import Candidate
from optforge.plan.search import Search
from optforge.plan.space import Space, varied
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
_SEARCHED = ("precision", "compile_mode", "cuda_graphs", "sharding", "pipeline", "checkpointing", "micro_batch")
_SEARCHED += ("quantization", "tensor_parallel", "context_parallel")  # type: ignore[assignment]


def why_it_wins(search: Search, best: Candidate, objective: str) -> str:
    """What each of its choices is worth, against the same recipe without it."""
    plain = Recipe(sharding=Sharding("ddp" if search.ranks > 1 else "none"))
    reasons = []
    for key in _SEARCHED:
        if key in search.space.fixed or getattr(best.recipe, key) == getattr(plain, key):
            continue
        undone = {key: getattr(plain, key)}
        if key in ("pipeline", "tensor_parallel", "context_parallel") and not best.recipe.sharding.is_on:
            undone["sharding"] = plain.sharding
        words = " ".join(text for text in best.overrides if text.startswith(key))
        if (without := varied(best.recipe, **undone)) is None or (step := search.step(without)) is None:
            continue
        if search.space.batch_size % step.layout.data_ranks:
            reasons.append(f"{words} lets {search.ranks} ranks share this batch")
            continue
        if objective == "speed" and (speed := search.step_ms(without) / best.estimate.step_time_ms) > 1.005:
            reasons.append(f"{words} is {speed:.2f}x as fast")
            continue
        other = search.candidate(without)
        assert other
        if other.estimate.verdict != "fits" and objective == "speed":
            reasons.append(f"{words} makes it fit ({size(other.needed_bytes)} without)")
        elif (saved := other.needed_bytes - best.needed_bytes) > 0:
            reasons.append(f"{words} saves {size(saved)}")
    if best.measured:
        reasons.insert(0, f"it was the {'fastest' if objective == 'speed' else 'smallest'} when measured")
    return f"Why it wins: {'; '.join(reasons) or 'it fits, and no other choice gains anything'}."


def when_compiling_pays(search: Search, best: Candidate) -> list[str]:
    if best.compile_s or "compile_mode" in search.space.fixed:
        return []
    other = search.candidate(varied(best.recipe, compile_mode=replace(best.recipe.compile_mode, name="default")))
    gain_ms = best.estimate.step_time_ms - other.estimate.step_time_ms if other else 0
    if other is None or gain_ms < 0.01 * best.estimate.step_time_ms or 1e3 * other.compile_s / gain_ms < search.steps:
        return []
    steps = math.ceil(1e3 * other.compile_s / gain_ms)
    return [f"Compiling would pay from about {steps:,} steps on; this plan is for steps={search.steps}."]


def what_would_fit(search: Search, show: Show) -> str:
    estimator, space, ranks = search.estimator, search.space, search.ranks
    least = min(filter(None, map(search.candidate, _likely_leanest(search))), key=lambda each: each.needed_bytes)
    capacity = least.estimate.capacity_bytes
    missing = max(0, least.needed_bytes - (1 - MARGIN) * capacity)
    lines = [
        f"Nothing fits in {size(capacity)} with a margin of {MARGIN:.0%}. The least is {size(least.needed_bytes)}, "
        f"{size(missing)} too much, with {' '.join(least.overrides)}."
    ]
    helps = list(_helps(estimator, space, ranks, least, show))
    lines.append("What would fit:" if helps else "A smaller model or seq_len would.")
    return "\n".join([*lines, *(f"  {each}" for each in helps)])


def with_offload(search: Search, show: Show) -> Search | None:
    """A search with the activations on the host, if that makes something fit."""
    space, base = search.space, varied(search.space.base, checkpointing=Checkpointing("offload"))
    if not (base and search.estimator.on_gpu) or "checkpointing" in space.fixed:
        return None
    space = replace(space, base=base, fixed={*space.fixed, "checkpointing"})
    fits = can_fit(search.estimator, space, search.ranks, show)
    return Search(search.estimator, space, search.ranks, search.steps, show) if fits else None


def can_fit(estimator: Estimator, space: Space, ranks: int, show: Show) -> Recipe | None:
    try:
        search = Search(estimator, space, ranks, 1, show)
    except RecipeError:
        return None
    return next((each for each in _likely_leanest(search) if search.may_fit(each) and search.excess(each) <= 0), None)


def _likely_leanest(search: Search) -> list[Recipe]:
    """With the narrowest precision and the most sharding, which spares tracing the rest."""
    if not (recipes := search.leanest()):
        return []
    plainest = {"pipeline": Pipeline(), "sharding": Sharding("full"), "cuda_graphs": CudaGraphs()}
    for key, wanted in (plainest | {"compile_mode": CompileMode("default")}).items():
        recipes = [recipe for recipe in recipes if getattr(recipe, key) == wanted] or recipes
    recipes = [each for each in recipes if each.precision.in_half and not each.precision.in_float8] or recipes
    by_sharers = {recipe.tensor_parallel * recipe.context_parallel: recipe for recipe in recipes}
    fewest = [recipe for recipe in recipes if recipe.tensor_parallel * recipe.context_parallel == min(by_sharers)]
    return list(dict.fromkeys([*fewest, *(by_sharers[count] for count in sorted(by_sharers)[:-3:-1])]))


def _helps(estimator: Estimator, space: Space, ranks: int, least: Candidate, show: Show) -> Iterator[str]:
    def freed(*keys: str, **changes: object) -> Space:
        base = replace(space.base, **{key: getattr(Recipe(), key) for key in keys})
        return replace(space, base=base, fixed=set(space.fixed) - set(keys), **changes)  # type: ignore[arg-type]

    if space.keeps_split and can_fit(estimator, freed(keeps_split=False), ranks, show):
        yield "smaller micro-batches, which change this model's results: allow_resplit=true"
    chosen = [key for key in _SEARCHED if key in space.fixed]
    if chosen and (recipe := can_fit(estimator, freed(*chosen), ranks, show)):
        yield f"leaving {', '.join(chosen)} to the plan, as in {' '.join(overrides_of(recipe))}"
    more = 2 * ranks
    while more <= MOST_RANKS and (estimator.on_gpu or estimator.limit_gb):
        batch = -(-space.batch_size // more) * more
        if recipe := can_fit(estimator.with_batch(batch), freed("sharding", batch_size=batch), more, show):
            larger = f" batch_size={batch}" if batch != space.batch_size else ""
            yield f"more ranks: ranks={more}{larger} {' '.join(overrides_of(recipe))}"
            break
        more *= 2
    if estimator.on_gpu and (offloaded := varied(least.recipe, sharding=Sharding("offload"))):
        found = estimator.estimate(offloaded, ranks)
        if found.verdict == "fits":
            yield f"offload, with {size(found.host_bytes)} of host memory a rank: {' '.join(overrides_of(offloaded))}"
    for gpu in sorted(hardware_table().values(), key=lambda gpu: gpu.memory_gb) if estimator.on_gpu else ():
        is_larger = gpu.memory_gb > estimator.hardware.memory_gb
        if is_larger and can_fit(Estimator(estimator.workload, gpu, "roofline"), space, ranks, show):
            yield f"a larger GPU: hardware={gpu.name}"
            break
    if not space.allow_lossy and (recipe := can_fit(estimator, freed(allow_lossy=True), ranks, show)):
        yield f"narrower weights, which change the maths: plan.allow_lossy=true, for {' '.join(overrides_of(recipe))}"
