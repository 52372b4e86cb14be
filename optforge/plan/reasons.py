"""Puts into words why a recipe wins."""

import math
from dataclasses import replace

from optforge.plan.candidates import Candidate
from optforge.plan.evaluator import Evaluator
from optforge.plan.space import SEARCHED_KEYS, varied
from optforge.recipe.options.sharding import Sharding
from optforge.recipe.recipe import Recipe
from optforge.reporting.console import size

_LEAST_SPEED_UP_NAMED = 1.005
_LEAST_GAIN_FROM_COMPILING = 0.01  # of the step's time


def why_it_wins(evaluator: Evaluator, best: Candidate, objective: str) -> str:
    """Says what each of the winner's choices is worth, against the same recipe without that choice."""
    reasons = []
    if best.measured:
        reasons.append(f"it was the {'fastest' if objective == 'speed' else 'smallest'} when measured")
    plain = Recipe(sharding=Sharding("ddp" if evaluator.ranks > 1 else "none"))
    for key in SEARCHED_KEYS:
        if key in evaluator.space.fixed or getattr(best.recipe, key) == getattr(plain, key):
            continue
        undone = {key: getattr(plain, key)}
        if key in ("pipeline", "tensor_parallel", "context_parallel") and not best.recipe.sharding.is_on:
            undone["sharding"] = plain.sharding  # the ranks that this frees need a use
        without = varied(best.recipe, **undone)
        worth = _worth_against(without, best, evaluator, objective) if without else None
        if worth:
            choice = " ".join(override for override in best.overrides if override.startswith(key))
            reasons.append(f"{choice} {worth}")
    return f"Why it wins: {'; '.join(reasons) or 'it fits, and no other choice gains anything'}."


def when_compiling_pays(evaluator: Evaluator, best: Candidate) -> list[str]:
    """Returns a note if the winner is not compiled only because the training is too short, and otherwise none."""
    if best.compile_s or "compile_mode" in evaluator.space.fixed:
        return []
    compile_mode = replace(best.recipe.compile_mode, name="default")
    compiled = evaluator.candidate(varied(best.recipe, compile_mode=compile_mode))
    if compiled is None:
        return []
    gain_ms = best.estimate.step_time_ms - compiled.estimate.step_time_ms
    if gain_ms < _LEAST_GAIN_FROM_COMPILING * best.estimate.step_time_ms:
        return []
    steps_to_break_even = 1e3 * compiled.compile_s / gain_ms
    if steps_to_break_even < evaluator.steps:
        return []
    steps = math.ceil(steps_to_break_even)
    return [f"Compiling would pay from about {steps:,} steps on; this plan is for steps={evaluator.steps}."]


def _worth_against(other: Recipe, best: Candidate, evaluator: Evaluator, objective: str) -> str | None:
    """Says what the winner gains over a recipe that lacks one of its choices, as in "is 1.20x as fast"."""
    step = evaluator.step(other)
    if step is None:
        return None
    if evaluator.space.batch_size % step.layout.data_ranks:
        return f"lets {evaluator.ranks} ranks share this batch"
    if objective == "speed":
        speed_up = evaluator.step_ms(other) / best.estimate.step_time_ms
        if speed_up > _LEAST_SPEED_UP_NAMED:
            return f"is {speed_up:.2f}x as fast"

    candidate = evaluator.candidate(other)
    assert candidate
    if objective == "speed" and candidate.estimate.verdict != "fits":
        return f"makes it fit ({size(candidate.needed_bytes)} without)"
    saved_bytes = candidate.needed_bytes - best.needed_bytes
    return f"saves {size(saved_bytes)}" if saved_bytes > 0 else None
