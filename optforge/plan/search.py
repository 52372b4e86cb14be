"""Best first through the recipes, so that only those that could still win are traced."""

import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from optforge.errors import RecipeError
from optforge.estimate.estimator import Estimator
from optforge.estimate.simulated_step import SimulatedStep
from optforge.estimate.size_search import largest_fitting
from optforge.plan.candidates import Candidate
from optforge.plan.space import Space, varied
from optforge.recipe.layout import Layout
from optforge.recipe.options.checkpointing import Checkpointing
from optforge.recipe.options.pipeline import Pipeline
from optforge.recipe.options.sharding import Sharding
from optforge.recipe.recipe import Recipe, overrides_of
from optforge.reporting.progress import Show
from optforge.training.micro_batches import micro_batch_size

_PLAINER_WINS = 0.002  # for each override, so that a tie goes to the plainer recipe
_CACHE_GAIN = 0.9  # on a CPU a smaller micro-batch may be faster
_CHECKPOINTING_COSTS = 1.02  # at least, for each level
_LINEAR = 0.8  # how far a bound trusts that blocks, or stages, are all alike
_SAME_MEMORY = 1.005
_COMPILE_START_S, _COMPILE_OPERATOR_S = 10.0, 0.05  # with a cold cache


class Search:
    """For one kind of device and one number of ranks."""

    def __init__(self, estimator: Estimator, space: Space, ranks: int, steps: int, show: Show) -> None:
        self.estimator, self.space, self.ranks, self.steps, self._show = estimator, space, ranks, steps, show
        self.families = space.families(estimator.hardware, ranks)
        self.estimated: dict[Recipe, Candidate] = {}
        self._refusals: list[RecipeError] = []
        self._steps: dict[Recipe, SimulatedStep | None] = {}
        self._times: dict[Recipe, tuple[float, dict[str, float]]] = {}
        self._queue: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()
        self._queued: set[Recipe] = set()
        self._found: list[Candidate] = []
        self._scores: dict[Recipe, float] = {}
        self._excesses: dict[tuple[Recipe, bool], float] = {}
        self._gain = 1 if estimator.on_gpu else _CACHE_GAIN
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
            sizes = self.space.micro_batches(first.recipe, self.ranks)
            for key, values in (("checkpointing", self.space.checkpointings()), ("micro_batch", sizes)):
                for value in values[-2::-1]:
                    other = self.candidate(varied(best.recipe, **{key: value}))
                    if other is None or other.needed_bytes > _SAME_MEMORY * first.needed_bytes:
                        break
                    best = min(best, other, key=lambda each: self._score(each.recipe))
            self._found.append(best)
        ordered, rest = [], self._found
        while rest:
            least = _SAME_MEMORY * min(each.needed_bytes for each in rest)
            ordered += sorted((e for e in rest if e.needed_bytes <= least), key=lambda e: self._score(e.recipe))
            rest = [each for each in rest if each.needed_bytes > least]
        return ordered

    def leanest(self, among: Callable[[Recipe], bool] = lambda _: True) -> list[Recipe]:
        """Of each family, the recipe that needs least memory. No schedule needs less than 1f1b."""
        families = [f for f in self.families if not f.pipeline.takes_chunks or "pipeline" in self.space.fixed]
        space, least = self.space, self.space.checkpointings()[-1]
        found = (varied(f, checkpointing=least, micro_batch=space.micro_batches(f, self.ranks)[-1]) for f in families)
        return [recipe for recipe in found if recipe and among(recipe)]

    def candidate(self, recipe: Recipe | None) -> Candidate | None:
        if recipe is None or (step := self.step(recipe)) is None:
            return None
        if recipe not in self.estimated:
            self.estimated[recipe] = Candidate(recipe, self.ranks, self.estimator.of_step(step), _compile_s(step))
        return self.estimated[recipe]

    def check_any_runs(self) -> None:
        if not any(self._steps.values()):
            raise self._refusals[0]

    def step(self, recipe: Recipe) -> SimulatedStep | None:
        """None if a run would refuse it."""
        if recipe not in self._steps:
            self._show(" ".join(overrides_of(recipe)), len(self._found), self._top)
            try:
                self._steps[recipe] = self.estimator.step(recipe, self.ranks)
            except RecipeError as error:
                self._steps[recipe] = None
                self._refusals.append(error)
        return self._steps[recipe]

    def excess(self, recipe: Recipe, quick: bool = False) -> float:
        if (recipe, quick) not in self._excesses:
            step = self.step(recipe)
            self._excesses[recipe, quick] = self.estimator.excess_bytes(step, quick) if step else float("inf")
        return self._excesses[recipe, quick]

    def may_fit(self, recipe: Recipe) -> bool:
        return bool(self.step(recipe)) and self._least_excess(recipe) <= 0 and self.excess(recipe, quick=True) <= 0

    def _push(self, bound: float, action: Callable[..., None], *arguments: Any) -> None:
        later: Callable[[], None] = functools.partial(action, *arguments)
        heapq.heappush(self._queue, (bound, next(self._numbers), later))

    def _start(self, family: Recipe) -> None:
        bound = 0.0
        if family.pipeline.is_on:  # it does at least the arithmetic of the same recipe with no pipeline
            flat = varied(family, pipeline=Pipeline(), sharding=Sharding("grad_op"), micro_batch=None)
            if flat and self.step(flat):
                bound = self._busy_score(flat, self._bubble(family, 1))
        self._push(bound, self._open, family, self.space.checkpointings())

    def _open(self, family: Recipe, levels: list[Checkpointing]) -> None:
        """The trace of the largest micro-batch bounds the memory and the time of all the smaller ones."""
        sizes = self.space.micro_batches(family, self.ranks)
        largest = varied(family, checkpointing=levels[0], micro_batch=sizes[0])
        if largest and self.step(largest):
            recipes = list(filter(None, (varied(largest, micro_batch=size) for size in sizes)))
            self._push(min(self._bound(largest, recipe) for recipe in recipes), self._expand, recipes, levels[1:])
        elif levels[1:]:
            self._open(family, levels[1:])

    def _expand(self, recipes: list[Recipe], further: list[Checkpointing]) -> None:
        largest = recipes[0]
        too_large = list(itertools.takewhile(lambda r: self._least_excess(largest, self._samples(r)) > 0, recipes))
        leanest = varied(recipes[-1], checkpointing=self.space.checkpointings()[-1])
        if too_large and leanest and not self.may_fit(leanest):
            return
        rest = recipes[len(too_large) :]
        # With a pipeline the smaller ones have a smaller bubble. Otherwise each leads to the next.
        for recipe in rest if largest.pipeline.is_on else rest[:1]:
            self._offer(recipe, self._bound(largest, recipe))
        if further:
            soonest = min(self._bound(largest, recipe) for recipe in recipes)
            self._push(soonest * _CHECKPOINTING_COSTS, self._open, largest, further)
        for recipe in too_large if self._may_checkpoint_some(largest) else ():
            self._push(self._bound(largest, recipe), self._checkpoint_some, recipe, largest)

    def _offer(self, recipe: Recipe | None, bound: float) -> None:
        if recipe and recipe not in self._queued:
            self._queued.add(recipe)
            self._push(bound, self._trace, recipe)

    def _trace(self, recipe: Recipe) -> None:
        if not self.step(recipe):
            return
        self._push(self._score(recipe), self._judge, recipe)
        sizes = self.space.micro_batches(recipe, self.ranks)
        if not recipe.pipeline.is_on and recipe.checkpointing in self.space.checkpointings():
            for size in sizes[sizes.index(recipe.micro_batch) + 1 :][:1]:
                self._offer(varied(recipe, micro_batch=size), self._gain * self._score(recipe))

    def _judge(self, recipe: Recipe) -> None:
        candidate = self.candidate(recipe) if self.may_fit(recipe) else None
        if candidate and candidate.estimate.verdict == "fits":
            self._found.append(candidate)
        elif self._may_checkpoint_some(recipe):
            self._checkpoint_some(recipe, recipe)

    def _may_checkpoint_some(self, recipe: Recipe) -> bool:
        return not recipe.checkpointing.is_on and "checkpointing" not in self.space.fixed

    def _checkpoint_some(self, recipe: Recipe, known: Recipe) -> None:
        """Bounds the time with the fewest blocks that make it fit, by `known`, whose micro-batch is no smaller."""
        full, samples = varied(known, checkpointing=Checkpointing("full")), self._samples(recipe)
        if full and self.step(full) and (spare := -self._least_excess(full, samples)) >= 0:
            over = max(0, self._least_excess(known, samples))
            bound = _between(self._bound(known, recipe), self._bound(full, recipe), over, spare, recipe)
            if known == recipe:
                self._push(bound, self._weigh_blocks, recipe, full)
            else:
                self._push(bound, lambda: self._checkpoint_some(recipe, recipe) if self.step(recipe) else None)

    def _weigh_blocks(self, recipe: Recipe, full: Recipe) -> None:
        if self.may_fit(full) and (spare := -self.excess(full)) >= 0:
            over = self.excess(recipe, quick=True) + self.excess(full) - self.excess(full, quick=True)
            over = max(1, over)
            bound = _between(self._score(recipe), self._score(full), over, spare, recipe)
            self._push(bound, self._count_blocks, full, spare / (over + spare))

    def _count_blocks(self, full: Recipe, share_kept: float) -> None:
        blocks = len(self._known(full).simulation.traced.checkpointed)

        def keeping(count: int) -> Recipe:
            return replace(full, checkpointing=Checkpointing("full", blocks=blocks - count))

        first = max(1, int(blocks * share_kept))
        if kept := largest_fitting(lambda count: self.excess(keeping(count)), first, blocks - 1):
            self._offer(keeping(kept), 0)

    def _known(self, recipe: Recipe) -> SimulatedStep:
        step = self.step(recipe)
        assert step
        return step

    def _samples(self, recipe: Recipe) -> int:
        if recipe.micro_batch == "auto":
            return self._known(recipe).samples
        layout = Layout.of(recipe, self.ranks)
        return micro_batch_size(recipe.micro_batch, self.space.batch_size // layout.data_ranks, layout.pipeline)

    def _least_excess(self, recipe: Recipe, samples: int | None = None) -> float:
        """If it had micro-batches of `samples`."""
        step = self._known(recipe)
        scale = 1 if samples is None else min(1, samples / step.samples)
        return step.least_bytes(scale) - self.estimator.room_bytes(step)

    def _bound(self, known: Recipe, other: Recipe) -> float:
        """A score that `known` cannot beat with the micro-batch of `other`."""
        if other.micro_batch == known.micro_batch:
            return self._score(known)
        if not known.pipeline.is_on:
            return self._gain * self._score(known)
        return self._gain * self._busy_score(known, self._bubble(known, self._samples(other)))

    def _bubble(self, recipe: Recipe, samples: int) -> float:
        """The least idle time, as a share of the busy time."""
        settings = recipe.pipeline
        passes = self.space.batch_size / Layout.of(recipe, self.ranks).data_ranks / samples * (settings.chunks or 1)
        return 0 if settings.splits_backward else _LINEAR * (settings.stages - 1) / passes

    def _busy_score(self, recipe: Recipe, bubble: float) -> float:
        ms, spent = self._time(recipe)
        return self._score(recipe) - ms + (spent.get("compute", 0) + spent.get("memory", 0)) * (1 + bubble)

    def _time(self, recipe: Recipe) -> tuple[float, dict[str, float]]:
        if recipe not in self._times:
            self._times[recipe] = self.estimator.time_of(self._known(recipe))
        return self._times[recipe]

    def _score(self, recipe: Recipe) -> float:
        """Milliseconds a step, with its share of the compile time."""
        if recipe not in self._scores:
            ms = self._time(recipe)[0] + 1e3 * _compile_s(self._known(recipe)) / self.steps
            self._scores[recipe] = ms * (1 + _PLAINER_WINS * len(overrides_of(recipe)))
        return self._scores[recipe]


def _between(plain: float, full: float, over: float, spare: float, recipe: Recipe) -> float:
    """The score where a line from no checkpointing to full meets the limit. A pipeline may recompute while it waits."""
    share = _LINEAR * over / (over + spare or 1) if not recipe.pipeline.is_on else 0
    return plain + share * max(0, full - plain)


def _compile_s(step: SimulatedStep) -> float:
    """Blocks that run the same operators are compiled once."""
    if not step.simulation.recipe.compile_mode.is_on:
        return 0.0
    trace, operators = step.simulation.traced.trace, defaultdict(list)
    by_block = step.simulation.recipe.compile_mode.by_block and trace.blocks
    for event in trace.events:
        if event.phase != "update" and not event.is_view and (not by_block or trace.calls[event.call] in trace.blocks):
            operators[event.call].append(event.op.name)
    kinds = {frozenset(names): len(names) for names in operators.values()}
    count = sum(kinds.values()) if by_block else sum(map(len, operators.values()))
    return _COMPILE_START_S + _COMPILE_OPERATOR_S * count
