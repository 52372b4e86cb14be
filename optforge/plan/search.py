"""Best first through the recipes, so that only those that could still win are traced."""

import functools
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from optforge.batches.micro_batches import micro_batch_size
from optforge.errors import RecipeError
from optforge.estimate.estimator import Estimator
from optforge.estimate.simulated_step import SimulatedStep
from optforge.estimate.size_search import largest_fitting
from optforge.plan.candidates import Candidate
from optforge.plan.lower_bound import LowerBound
from optforge.plan.space import Space, varied
from optforge.recipe.layout import Layout
from optforge.recipe.options.checkpointing import Checkpointing
from optforge.recipe.recipe import Recipe, overrides_of
from optforge.reporting.progress import Show
from optforge.tracing.step_replay import StepReplay

_PLAINER_WINS = 0.002  # for each override, so that a tie goes to the plainer recipe
_CACHE_GAIN = 0.9  # on a CPU a smaller micro-batch may be faster
_CHECKPOINTING_COSTS = 1.02  # at least, for each level
_TOKENS_FOR_FULL_SPEED = 16_384
_LINEAR = 0.95  # how far a bound trusts that blocks are all alike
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
        self._scaled: dict[Recipe, SimulatedStep | None] = {}
        self._queue: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()
        self._queued: set[Recipe] = set()
        self._found: list[Candidate] = []
        self._excesses: dict[tuple[Recipe, bool], float] = {}
        self._gain = 1 if estimator.on_gpu else _CACHE_GAIN
        self._top = 1
        self._sketch = LowerBound(estimator, space, ranks, self._scaled_step)
        self._like = -(-space.batch_size // ranks)  # the micro-batch whose traces are scaled
        if estimator.on_gpu and space.size:
            self._like = min(space.batch_size, math.ceil(_TOKENS_FOR_FULL_SPEED / space.size.tokens))

    def fastest(self, top: int) -> list[Candidate]:
        """Each entry of the queue has a time that none of its recipes can beat, and is refined when it comes first."""
        self._top = top
        for family in self.families:
            self._push(self._sketch.arithmetic_ms(family), self._open, family, self.space.checkpointings())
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

    def step_ms(self, recipe: Recipe) -> float:
        return self.estimator.time_of(self._known(recipe))[0]

    def check_any_runs(self) -> None:
        if not any([*self._steps.values(), *self._scaled.values()]) and not any(map(self.step, self.leanest())):
            raise self._refusals[0]

    def step(self, recipe: Recipe) -> SimulatedStep | None:
        """None if a run would refuse it."""
        if recipe not in self._steps:
            self._steps[recipe] = self._step_unless_refused(recipe, None)
        return self._steps[recipe]

    def excess(self, recipe: Recipe, quick: bool = False) -> float:
        if (recipe, quick) not in self._excesses:
            step = self.step(recipe)
            self._excesses[recipe, quick] = self.estimator.excess_bytes(step, quick) if step else float("inf")
        return self._excesses[recipe, quick]

    def may_fit(self, recipe: Recipe) -> bool:
        if self._sketch.arithmetic_ms(recipe) == math.inf:
            return False
        return self._least_excess(recipe) <= 0 and self.excess(recipe, quick=True) <= 0

    def _push(self, bound: float, action: Callable[..., None], *arguments: Any) -> None:
        later: Callable[[], None] = functools.partial(action, *arguments)
        if bound < math.inf:
            heapq.heappush(self._queue, (bound, next(self._numbers), later))

    def _open(self, family: Recipe, levels: list[Checkpointing]) -> None:
        """Each micro-batch is bounded by the sketch, then by a scaled trace, and only then gets a trace of its own."""
        bounds = []
        for size in self.space.micro_batches(family, self.ranks):
            if recipe := varied(family, checkpointing=levels[0], micro_batch=size):
                bounds.append(bound := self._sketched(recipe))
                fits = self._sketch.excess_bytes(recipe, self._samples(recipe)) <= 0
                self._push(bound, self._scale if fits else self._checkpoint_some, recipe)
        if levels[1:]:
            self._push(min(bounds, default=0) * _CHECKPOINTING_COSTS, self._open, family, levels[1:])

    def _scale(self, recipe: Recipe) -> None:
        if self._scaled_step(recipe) and self._least_excess(recipe) <= 0:
            self._offer(recipe, self._scaled_score(recipe))
        else:
            self._checkpoint_some(recipe)

    def _offer(self, recipe: Recipe, bound: float) -> None:
        if recipe not in self._queued:
            self._queued.add(recipe)
            self._push(
                bound, lambda: self._push(self._score(recipe), self._judge, recipe) if self.step(recipe) else None
            )

    def _judge(self, recipe: Recipe) -> None:
        candidate = self.candidate(recipe) if self.may_fit(recipe) else None
        if candidate and candidate.estimate.verdict == "fits":
            self._found.append(candidate)
        else:
            self._checkpoint_some(recipe)

    def _checkpoint_some(self, recipe: Recipe, stage: int = 0) -> None:
        """Bounds the time with the fewest blocks that make it fit: by the sketch, and then by scaled traces.

        Counting blocks takes long, so it is done only for a recipe that could come first.
        """
        full = varied(recipe, checkpointing=Checkpointing("full"))
        if (
            recipe.checkpointing.is_on
            or "checkpointing" in self.space.fixed
            or not full
            or self._found
            or self.space.is_survey
        ):
            return
        if stage == 0:
            over, spare = (self._sketch.excess_bytes(each, self._samples(each)) for each in (recipe, full))
            if spare <= 0:
                bound = _between(self._sketched(recipe), self._sketched(full), max(0, over), -spare, recipe)
                self._push(bound, self._checkpoint_some, recipe, 1)
        elif self._scaled_step(recipe) and self._scaled_step(full) and (spare := -self._least_excess(full)) >= 0:
            over = max(0, self._least_excess(recipe))
            bound = _between(self._scaled_score(recipe), self._scaled_score(full), over, spare, recipe)
            self._push(bound, self._weigh_blocks, recipe, full)

    def _weigh_blocks(self, recipe: Recipe, full: Recipe) -> None:
        if not self._found and self.step(recipe) and self.may_fit(full):
            over, spare = max(1, self.excess(recipe, quick=True)), -self.excess(full, quick=True)
            bound = _between(self._score(recipe), self._score(full), over, spare, recipe)
            self._push(bound, self._count_blocks, recipe, full)

    def _count_blocks(self, recipe: Recipe, full: Recipe) -> None:
        if self._found or (spare := -self.excess(full)) < 0:
            return
        blocks, cached = len(self._known(full).simulation.traced.checkpointed), -spare - self.excess(full, quick=True)

        def keeping(count: int) -> Recipe:
            return replace(full, checkpointing=Checkpointing("full", blocks=blocks - count))

        def count() -> None:
            first = max(1, min(blocks - 1, int(blocks * spare / (over + spare))))
            if not self._found and (kept := largest_fitting(lambda n: self.excess(keeping(n)), first, blocks - 1)):
                self._offer(keeping(kept), 0)

        over = max(1, self.excess(recipe, quick=True) + cached)
        self._push(_between(self._score(recipe), self._score(full), over, spare, recipe), count)

    def _known(self, recipe: Recipe) -> SimulatedStep:
        step = self.step(recipe)
        assert step
        return step

    def _samples(self, recipe: Recipe) -> int:
        if recipe.micro_batch == "auto":
            return self._known(recipe).samples
        layout = Layout.of(recipe, self.ranks)
        return micro_batch_size(recipe.micro_batch, self.space.batch_size // layout.data_ranks, layout.pipeline)

    def _scaled_step(self, recipe: Recipe) -> SimulatedStep | None:
        if recipe not in self._scaled:
            self._scaled[recipe] = self._step_unless_refused(recipe, self._like)
        return self._scaled[recipe]

    def _step_unless_refused(self, recipe: Recipe, like: int | None) -> SimulatedStep | None:
        self._show(" ".join(overrides_of(recipe)), len(self._found), self._top)
        try:
            return self.estimator.step(recipe, self.ranks, like)
        except RecipeError as error:
            self._refusals.append(error)
            return None

    def _least_excess(self, recipe: Recipe) -> float:
        step = self._steps.get(recipe) or self._scaled_step(recipe)
        return step.least_bytes() - self.estimator.room_bytes(step.layout) if step else math.inf

    def _sketched(self, recipe: Recipe) -> float:
        plain = self._sketch.plain_step(recipe, recipe.checkpointing)
        return (
            self._scored(recipe, plain, self._gain * self._sketch.busy_ms(recipe, self._samples(recipe)))
            if plain
            else 0
        )

    def _scaled_score(self, recipe: Recipe) -> float:
        step = self._scaled_step(recipe)
        assert step
        return self._scored(
            recipe, step, self.estimator.time_of(step)[0] * (1 if step.samples == self._like else self._gain)
        )

    def _scored(self, recipe: Recipe, step: SimulatedStep, ms: float) -> float:
        """With its share of the compile time."""
        return (ms + 1e3 * _compile_s(step) / self.steps) * (1 + _PLAINER_WINS * len(overrides_of(recipe)))

    def _score(self, recipe: Recipe) -> float:
        return self._scored(recipe, self._known(recipe), self.step_ms(recipe))


def _between(plain: float, full: float, over: float, spare: float, recipe: Recipe) -> float:
    """The score where a line from no checkpointing to full meets the limit. A pipeline may recompute while it waits."""
    share = _LINEAR * over / (over + spare or 1) / (2 if recipe.pipeline.is_on else 1)
    return plain + share * max(0, full - plain)


def _compile_s(step: SimulatedStep) -> float:
    """Blocks that run the same operators are compiled once."""
    if not step.simulation.recipe.compile_mode.is_on:
        return 0.0
    traced, by_block = step.simulation.traced, step.simulation.recipe.compile_mode.by_block
    if (key := ("compile", by_block, traced.repeats)) not in traced.costs:
        traced.costs[key] = _COMPILE_START_S + _COMPILE_OPERATOR_S * _operators_compiled(traced.replay, by_block)
    return traced.costs[key]


def _operators_compiled(replay: StepReplay, by_block: bool) -> int:
    trace, operators = replay.trace, defaultdict(list)
    by_block = by_block and bool(trace.blocks)
    for event in trace.events:
        if event.phase != "update" and not event.is_view and (not by_block or trace.calls[event.call] in trace.blocks):
            operators[event.call].append(event.op.name)
    kinds = {frozenset(names): len(names) for names in operators.values()}
    return sum(kinds.values()) if by_block else sum(len(operators[call]) for call, _ in replay.order)
