"""Best first through the recipes, so that only those that could still win are traced."""

import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from optforge.analysis.estimate.estimator import Estimator
from optforge.analysis.estimate.fitting import largest_fitting
from optforge.analysis.estimate.schedule import Step
from optforge.analysis.plan.result import Candidate
from optforge.analysis.plan.space import Space, varied
from optforge.errors import RecipeError
from optforge.recipe.recipe import Checkpointing, Pipeline, Recipe, Sharding, overrides_of
from optforge.reporting.progress import Show

_PLAINER_WINS = 0.002  # for each override, so that a tie goes to the plainer recipe
_CACHE_GAIN = 0.9  # on a CPU a smaller micro-batch may be faster
_SAME_MEMORY = 1.005
_COMPILE_START_S, _COMPILE_OPERATOR_S = 10.0, 0.05  # with a cold cache


class Search:
    """For one kind of device and one number of ranks."""

    def __init__(self, estimator: Estimator, space: Space, ranks: int, steps: int, show: Show) -> None:
        self.estimator, self.space, self.ranks, self.steps, self._show = estimator, space, ranks, steps, show
        self.families = space.families(estimator.hardware, ranks)
        self.estimated: dict[Recipe, Candidate] = {}
        self.refusals: list[RecipeError] = []
        self._steps: dict[Recipe, Step | None] = {}
        self._times: dict[Recipe, tuple[float, dict[str, float]]] = {}
        self._queue: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()
        self._queued: set[Recipe] = set()
        self._found: list[Candidate] = []
        self._top = 1

    def fastest(self, top: int) -> list[Candidate]:
        """Each entry of the queue has a time that none of its recipes can beat, and is refined when it comes first."""
        self._top = top
        for family in self.families:
            self._push(0, self._start, family)
        while self._queue and len(self._found) < top:
            heapq.heappop(self._queue)[2]()
        return sorted(self._found, key=lambda each: self._score(each.recipe))

    def smallest(self, top: int) -> list[Candidate]:
        """Whether they fit or not. Each is the fastest of its family that needs no more than the family's least."""
        self._top = top
        leanest = sorted(filter(None, map(self.candidate, self.leanest())), key=lambda each: each.needed_bytes)
        for first in leanest[:top]:
            best = first
            for key, values in (
                ("checkpointing", self.space.checkpointings()),
                ("micro_batch", self.space.micro_batches(first.recipe, self.ranks)),
            ):
                for value in values[-2::-1]:
                    other = self.candidate(varied(best.recipe, **{key: value}))
                    if other is None or other.needed_bytes > _SAME_MEMORY * first.needed_bytes:
                        break
                    best = min(best, other, key=lambda each: self._score(each.recipe))
            self._found.append(best)
        ordered, rest = [], self._found
        while rest:
            least = _SAME_MEMORY * min(each.needed_bytes for each in rest)
            ordered += sorted(
                (each for each in rest if each.needed_bytes <= least), key=lambda e: self._score(e.recipe)
            )
            rest = [each for each in rest if each.needed_bytes > least]
        return ordered

    def leanest(self, among: Callable[[Recipe], bool] = lambda _: True) -> list[Recipe]:
        """Of each family, the recipe that needs least memory. No schedule needs less than 1f1b."""
        families = [f for f in self.families if f.pipeline.name in ("none", "1f1b") or "pipeline" in self.space.fixed]
        found = (
            varied(
                f,
                checkpointing=self.space.checkpointings()[-1],
                micro_batch=self.space.micro_batches(f, self.ranks)[-1],
            )
            for f in families
        )
        return [recipe for recipe in found if recipe and among(recipe)]

    def candidate(self, recipe: Recipe | None) -> Candidate | None:
        if recipe is None or (step := self.step(recipe)) is None:
            return None
        if recipe not in self.estimated:
            self.estimated[recipe] = Candidate(recipe, self.ranks, self.estimator.of_step(step), _compile_s(step))
        return self.estimated[recipe]

    def step(self, recipe: Recipe) -> Step | None:
        """None if a run would refuse it."""
        if recipe not in self._steps:
            self._show(" ".join(overrides_of(recipe)), len(self._found), self._top)
            try:
                self._steps[recipe] = self.estimator.step(recipe, self.ranks)
            except RecipeError as error:
                self._steps[recipe] = None
                self.refusals.append(error)
        return self._steps[recipe]

    def excess(self, recipe: Recipe | None) -> float:
        step = self.step(recipe) if recipe else None
        return self.estimator.excess_bytes(step) if step else float("inf")

    def _push(self, bound: float, action: Callable[..., None], *arguments: Any) -> None:
        later: Callable[[], None] = functools.partial(action, *arguments)
        heapq.heappush(self._queue, (bound, next(self._numbers), later))

    def _start(self, family: Recipe) -> None:
        sizes = self.space.micro_batches(family, self.ranks)
        first = varied(
            family, checkpointing=self.space.checkpointings()[0], micro_batch=None if None in sizes else sizes[0]
        )
        bound = 0.0
        if family.pipeline.name != "none":  # it does at least the arithmetic of the same recipe with no pipeline
            flat = varied(family, pipeline=Pipeline(), sharding=Sharding("grad_op"), micro_batch=None)
            if flat and self.step(flat):
                spent, settings = self._time(flat)[1], family.pipeline
                pieces = self.space.batch_size * settings.stages // self.ranks * (settings.chunks or 1)
                bubble = (settings.stages - 1) / pieces / (3 if settings.name == "zero_bubble" else 1)
                bound = self._score(flat) - self._time(flat)[0]
                bound += (spent.get("compute", 0) + spent.get("memory", 0)) * (1 + bubble)
        self._offer(first, bound)

    def _offer(self, recipe: Recipe | None, bound: float) -> None:
        if recipe and recipe not in self._queued:
            self._queued.add(recipe)
            self._push(bound, self._trace, recipe)

    def _trace(self, recipe: Recipe) -> None:
        if self.step(recipe):
            gain = 1 if self.estimator.on_gpu and recipe.pipeline.name == "none" else _CACHE_GAIN
            self._push(self._score(recipe), self._judge, recipe)
            self._push(gain * self._score(recipe), self._branch, recipe)

    def _judge(self, recipe: Recipe) -> None:
        candidate = self.candidate(recipe)
        if candidate and candidate.estimate.verdict == "fits":
            self._found.append(candidate)
        elif recipe.checkpointing.name == "none" and "checkpointing" not in self.space.fixed:
            self._push(self._score(recipe), self._checkpoint_some, recipe)

    def _branch(self, recipe: Recipe) -> None:
        """Its neighbours are slower, but for a pipeline's other micro-batches, and those on a CPU."""
        score, levels = self._score(recipe), self.space.checkpointings()
        sizes = self.space.micro_batches(recipe, self.ranks)
        if recipe.checkpointing not in levels or not self._has_room(recipe):
            return
        place = sizes.index(recipe.micro_batch)
        for size in sizes[max(0, place - 1) : place + 2]:
            self._offer(varied(recipe, micro_batch=size), score * (1 if self.estimator.on_gpu else _CACHE_GAIN))
        for level in levels[levels.index(recipe.checkpointing) + 1 :][:1]:
            self._offer(varied(recipe, checkpointing=level), score * 1.02)

    def _has_room(self, recipe: Recipe) -> bool:
        """Whether the weights, gradients and optimizer leave any, without which nothing in its family can fit."""
        candidate = self.candidate(recipe)
        assert candidate
        found = candidate.estimate
        held = sum(found.breakdown[role] for role in ("parameters", "gradients", "optimizer_state"))
        return recipe.pipeline.name != "none" or held + found.context_bytes < found.capacity_bytes

    def _checkpoint_some(self, recipe: Recipe, settled: bool = False) -> None:
        """The fewest blocks that make it fit."""
        full = varied(recipe, checkpointing=Checkpointing("full"))
        if full is None or not self._has_room(recipe) or (spare := -self.excess(full)) < 0:
            return
        step = self.step(full)
        assert step
        blocks, over = len(step.setting.traced.checkpointed), self.excess(recipe)
        share = over / (over + spare) if over > 0 else 0
        if not settled:
            more = self._score(full) - self._score(recipe)
            self._push(self._score(recipe) + 0.5 * share * max(0, more), self._checkpoint_some, recipe, True)
            return

        def keeping(count: int) -> Recipe:
            return replace(recipe, checkpointing=Checkpointing("full", blocks=blocks - count))

        kept = largest_fitting(lambda count: self.excess(keeping(count)), max(1, int(blocks * (1 - share))), blocks - 1)
        if kept:
            self._offer(keeping(kept), 0)

    def _time(self, recipe: Recipe) -> tuple[float, dict[str, float]]:
        if recipe not in self._times:
            step = self.step(recipe)
            assert step
            self._times[recipe] = self.estimator.time_of(step)
        return self._times[recipe]

    def _score(self, recipe: Recipe) -> float:
        """Milliseconds a step, with its share of the compile time."""
        step = self.step(recipe)
        assert step
        ms = self._time(recipe)[0] + 1e3 * _compile_s(step) / self.steps
        return ms * (1 + _PLAINER_WINS * len(overrides_of(recipe)))


def _compile_s(step: Step) -> float:
    """Blocks that run the same operators are compiled once."""
    if step.setting.recipe.compile_mode.name == "none":
        return 0.0
    tape, operators = step.setting.traced.tape, defaultdict(list)
    by_block = step.setting.recipe.compile_mode.scope == "block" and tape.blocks
    for event in tape.events:
        if event.phase != "update" and not event.is_view and (not by_block or tape.calls[event.call] in tape.blocks):
            operators[event.call].append(event.op.name)
    kinds = {frozenset(names): len(names) for names in operators.values()}
    count = sum(kinds.values()) if by_block else sum(map(len, operators.values()))
    return _COMPILE_START_S + _COMPILE_OPERATOR_S * count
