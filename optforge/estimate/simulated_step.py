"""Runs the ranks of a step through their micro-batches, in the order of the pipeline's schedule if there is one."""

import functools
import itertools
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from optforge.estimate.ranks.choice import simulated_rank_class
from optforge.estimate.ranks.rank import SimulatedRank, Simulation, segment_cost
from optforge.parallel.pipeline.split import Split
from optforge.recipe.layout import Layout
from optforge.recipe.options.pipeline import Pipeline
from optforge.tracing.cost_model import Cost, summed
from optforge.tracing.memory_ledger import MemoryLedger
from optforge.tracing.traced_step import TracedStep

_LONG_STEP_MS = 1000  # in which the head start of the host counts for nothing
_MICRO_BATCHES_PLAYED = 3  # without a pipeline, further micro-batches repeat the second


class Action(NamedTuple):
    kind: str  # "forward", "backward", or under zero_bubble "inputs" and then "weights"
    chunk: int
    micro_batch: int


@dataclass
class SimulatedStep:
    simulation: Simulation
    micro_batches: int
    samples: int  # in each
    plan: Split | None = None
    received_bytes: tuple[int, ...] = ()  # by each chunk, for one micro-batch
    fullest: TracedStep | None = None  # where micro-batches differ: the one whose memory counts
    rank_class: type[SimulatedRank] | None = None  # for the published runs of another back end
    timed: tuple[float, dict[str, float]] | None = field(default=None, init=False)
    memories: dict[Any, Any] = field(default_factory=dict, init=False)  # by stage and capacity

    @property
    def pipeline(self) -> Pipeline:
        return self.simulation.recipe.pipeline

    @property
    def layout(self) -> Layout:
        return self.simulation.layout

    def memory(self, stage: int, steps: int) -> SimulatedRank:
        """The rank after that many steps. Its ledger's marks are those of the last.

        A single step is cut short, and starts with the optimizer's state in place.
        """
        rank = self._rank(stage, MemoryLedger())
        count, depth = self.micro_batches, self.layout.pipeline
        for chunk in self._chunks(stage) if self.plan else ():
            nbytes = min(count, self.pipeline.max_in_flight or count) * sum(self.received_bytes[chunk : chunk + 2])
            rank.ledger.take(("received", chunk), nbytes, "communication", "the pipeline's buffers")
        if not self.pipeline.in_waves:  # by then as many are in flight as ever will be
            count = min(count, 3 * depth if self.pipeline.takes_chunks else depth - stage + 1)
        if steps == 1:
            rank.update()
        actions = [each for each in actions_of(self.pipeline, stage, count) if each.kind != "inputs"]  # those keep all
        fullest = _fullest(actions) if self.plan else set(actions)
        for _ in range(steps):
            rank.ledger.marks = [(len(rank.ledger.entries), rank.clock.device)]
            for action in actions:
                rank.detail = "none" if action not in fullest else "all" if steps > 1 else "edges"
                self._do(rank, action, count)
            rank.update()
        return rank

    def least_bytes(self) -> float:
        """A quick lower bound on the peak."""
        accumulates, scale = not self.plan and self.micro_batches > 1, self.simulation.scale
        return max(held + scale * saved + accumulates * gradients for held, saved, gradients in self._least_parts)

    @functools.cached_property
    def _least_parts(self) -> list[tuple[float, float, float]]:
        replay, found = (self.fullest or self.simulation.traced).replay, list[tuple[float, float, float]]()
        parks = self.simulation.recipe.checkpointing.offloads
        for stage in {0, self.layout.pipeline - 1}:
            rank = self._rank(stage, MemoryLedger())
            held = sum(entry.nbytes for entry in rank.ledger.live.values() if entry.role != "activations")
            widening = self.simulation.widening
            shares = {} if rank.offloads else {name: rank.share_of(name) * widening(name) for name in rank.trained}
            state, gradients = (
                sum(replay.bytes_by_weight(role).get(name, 0) * share for name, share in shares.items())
                for role in ("optimizer_state", "gradients")
            )
            actions = actions_of(self.pipeline, stage, min(self.micro_batches, 3 * self.layout.pipeline))
            first = itertools.takewhile(lambda action: action.kind == "forward" and not parks, actions)
            saved = sum(replay.saved_bytes[call] for action in first for call in self._calls(action.chunk))
            found.append((held + state, saved, gradients))
        return found

    def passes_cost(self) -> Cost:
        """Of one micro-batch through the whole model, with nothing of the back end."""
        self.simulation.cost_model.prepare([self.simulation.traced.trace])
        segments = self.simulation.traced.replay.segments.items()
        return summed(segment_cost(self.simulation, phase, each.index) for phase, run in segments for each in run)

    def time(self) -> tuple[float, dict[str, float]]:
        """Milliseconds, and what the slowest rank spends them on."""
        if self.plan:
            return self._pipelined_time()
        rank, count = self._rank(0, None), min(self.micro_batches, _MICRO_BATCHES_PLAYED)
        for _ in range(2):  # in the second the host is as far ahead as it gets
            start, middle = Counter(rank.clock.spent), Counter[str]()
            for action in actions_of(self.pipeline, 0, count):
                before = Counter(rank.clock.spent)
                self._do(rank, action, count)
                middle.update(rank.clock.spent - before if action.micro_batch == 1 else {})
            rank.update()
            if rank.clock.device > _LONG_STEP_MS:
                break
        spent: dict[str, float] = {
            name: ms + middle[name] * (self.micro_batches - count) for name, ms in (rank.clock.spent - start).items()
        }
        return sum(spent.values()), spent

    def _pipelined_time(self) -> tuple[float, dict[str, float]]:
        settings, cost_model, count = self.pipeline, self.simulation.cost_model, self.micro_batches
        ranks = [self._rank(stage, None) for stage in range(settings.stages)]
        costs: dict[tuple[str, int], Counter[str]] = {}
        for chunk in range(settings.all_chunks):
            rank = ranks[chunk % settings.stages]
            for kind in ("forward", "backward"):
                before = Counter(rank.clock.spent)
                self._do(rank, Action(kind, chunk, min(1, count - 1)), count)
                costs[kind, chunk] = rank.clock.spent - before
            half: Any = {name: ms / 2 for name, ms in costs["backward", chunk].items()}
            costs["inputs", chunk] = costs["weights", chunk] = Counter(half)
        stride = self.layout.ranks // settings.stages
        sends = [cost_model.collective_ms("send", nbytes, 2, stride) for nbytes in self.received_bytes]
        orders = [actions_of(settings, stage, count) for stage in range(settings.stages)]
        ends = _ends(orders, {key: cost.total() for key, cost in costs.items()}, sends)

        assert self.plan
        holders = Counter(name for names in self.plan.weights for name in names)
        tied = sum(self.simulation.traced.replay.weights[name].nbytes for name, held in holders.items() if held > 1)
        spent = []
        for rank, order in zip(ranks, orders, strict=True):
            before = Counter(rank.clock.spent)
            rank.clock.send(cost_model.collective_ms("all_reduce", tied, 2 if tied else 1, stride))
            rank.update()
            passes: Any = Counter()
            for key, times in Counter(action[:2] for action in order).items():
                passes.update({name: times * ms for name, ms in costs[key].items()})
            spent.append((rank.clock.spent - before, passes))
        total = max(ends) + max(update.total() for update, _ in spent)  # the gradient norm waits for every stage
        busiest = max((update + passes for update, passes in spent), key=Counter.total)
        return total, {**busiest, "bubble": total - busiest.total()}

    def _chunks(self, stage: int) -> range:
        return range(stage, self.pipeline.all_chunks, self.pipeline.stages)

    def _rank(self, stage: int, ledger: MemoryLedger | None) -> SimulatedRank:
        plan, weights = self.plan, self.simulation.traced.replay.weights
        held = {name for chunk in self._chunks(stage) for name in plan.weights[chunk]} if plan else weights
        simulation = replace(self.simulation, traced=self.fullest) if ledger and self.fullest else self.simulation
        return (self.rank_class or simulated_rank_class(simulation.recipe))(simulation, held, ledger)

    def _calls(self, chunk: int) -> range:
        calls = range(len(self.simulation.traced.replay.calls))
        if not self.plan:
            return calls
        first, end = self.plan.bounds[chunk : chunk + 2]
        return calls[first:] if chunk == self.pipeline.all_chunks - 1 else calls[first:end]

    def _do(self, rank: SimulatedRank, action: Action, count: int) -> None:
        calls, plan, tag = self._calls(action.chunk), self.plan, action[1:]
        rank.is_first, rank.is_last = action.micro_batch == 0, action.micro_batch == count - 1
        if action.kind != "forward":
            rank.backward(tag, calls, plan.weights[action.chunk] if plan else rank.weights)
            return
        if plan:
            rank.ledger.take((tag, "input"), self.received_bytes[action.chunk], "activations", "the stage's input")
        rank.forward(tag, calls)


def actions_of(settings: Pipeline, stage: int, count: int) -> list[Action]:
    if not settings.is_on:
        return [Action(kind, 0, index) for index in range(count) for kind in ("forward", "backward")]
    if settings.in_waves:
        size = settings.max_in_flight or count
        waves = [range(count)[start : start + size] for start in range(0, count, size)]
        return [Action(kind, stage, index) for wave in waves for kind in ("forward", "backward") for index in wave]
    stages, each_rank = settings.stages, settings.chunks or 1
    per_round = count // max(1, count // stages) if each_rank > 1 else count
    rounds = [range(start, start + per_round) for start in range(0, count, per_round)]
    chunks, splits = range(stage, settings.all_chunks, stages), settings.splits_backward
    forwards = [Action("forward", chunk, index) for each in rounds for chunk in chunks for index in each]
    kind = "inputs" if splits else "backward"
    backwards = [Action(kind, chunk, index) for each in rounds for chunk in chunks[::-1] for index in each]
    ahead = (each_rank - 1) * per_round + (2 if settings.interleaves else 1) * (stages - 1 - stage)
    order, put_off = forwards[:ahead], []
    for number, backward in enumerate(backwards):
        order += [*forwards[ahead + number : ahead + number + 1], backward]
        if splits:
            put_off.append(backward._replace(kind="weights"))
        if len(put_off) > stage:
            order.append(put_off.pop(0))
    return order + put_off


def _fullest(actions: list[Action]) -> set[Action]:
    """Of each kind and chunk, the last with the most micro-batches in flight."""
    in_flight = itertools.accumulate(1 if action.kind == "forward" else -1 for action in actions)
    return set({action[:2]: action for _, action in sorted(zip(in_flight, actions, strict=True))}.values())


def _ends(orders: list[list[Action]], durations: dict[tuple[str, int], float], sends: list[float]) -> list[float]:
    """When each stage is done, if every action waits for the one whose result it needs."""
    done: dict[Action, float] = {}
    clocks, places = [0.0] * len(orders), [0] * len(orders)
    while len(done) < sum(map(len, orders)):
        before = len(done)
        for stage, order in enumerate(orders):
            for action in (order[place] for place in range(places[stage], len(order))):
                forward = action.kind == "forward"
                source = Action(action.kind, action.chunk + (-1 if forward else 1), action.micro_batch)
                if action.kind != "weights" and 0 <= source.chunk < len(sends) - 1:
                    if source not in done:
                        break
                    clocks[stage] = max(clocks[stage], done[source] + sends[max(action.chunk, source.chunk)])
                done[action] = clocks[stage] = clocks[stage] + durations[action[:2]]
                places[stage] += 1
        assert len(done) > before, "the schedule waits for itself"
    return clocks
