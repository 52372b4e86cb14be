"""Plays a trace as one rank would run it. This one has all its weights; its subclasses shard them."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from typing import Literal

from optforge.recipe.layout import Layout
from optforge.recipe.recipe import Recipe
from optforge.tracing.cost_model import Cost, CostModel, summed
from optforge.tracing.memory_ledger import MemoryLedger
from optforge.tracing.operator_costs import COLLECTIVE, Work
from optforge.tracing.step_replay import Segment
from optforge.tracing.timelines import Timelines
from optforge.tracing.trace import Event, Phase
from optforge.tracing.traced_step import TracedStep

# Whose passing buffers a pass records. The peak of repeated blocks is at their edges; the allocator needs them all.
Detail = Literal["all", "edges", "none"]
_COMPILED_CALL = 12  # what the guards and wrappers of a compiled block cost the host, in operators
_HOST_GB_PER_S = 25  # that one rank's share of the host's cores gets from its memory
_PCIE_SHARE = 0.75


@dataclass
class Simulation:
    traced: TracedStep
    recipe: Recipe
    cost_model: CostModel
    layout: Layout
    workspace_bytes: int = 0  # that a library keeps from the first matmul of each pass on
    # For published runs, which are traced as all half and keep wider shards, or reduce wider gradients.
    shard_widening: int = 1
    reduce_widening: float = 1
    attention_share: float = 1  # of the traced attention's work, that is left when records attend within themselves
    scale: float = 1  # of the micro-batch over the one that was traced, for a bound that needs no new trace

    def widening(self, name: str) -> float:
        """How much wider a weight's shards and optimizer state are than what the trace has."""
        return self.shard_widening * self.traced.widening.get(name, 1)

    @property
    def gradient_widening(self) -> float:
        return 2 if self.traced.widening else self.reduce_widening


class SimulatedRank:
    def __init__(self, simulation: Simulation, weights: Collection[str], ledger: MemoryLedger | None) -> None:
        """With no ledger it only keeps time, which is much quicker."""
        self.simulation, self.replay, self.layout = simulation, simulation.traced.replay, simulation.layout
        self.recipe, self.cost_model = simulation.recipe, simulation.cost_model
        everything = self.replay.weights
        self.weights = everything if weights is everything else {n: w for n, w in everything.items() if n in weights}
        self.trained = [name for name, weight in self.weights.items() if weight.trainable]
        self.records, self.ledger, self.host = ledger is not None, ledger or MemoryLedger(), MemoryLedger()
        self.clock = Timelines(self.cost_model.is_asynchronous)
        self.offloads = self.recipe.sharding.offloads and self.cost_model.is_asynchronous
        self.is_first = self.is_last = True
        self.detail: Detail = "all"
        self._taken: dict[Hashable, list[Hashable]] = defaultdict(list)  # by each micro-batch
        self._parked: dict[tuple[Hashable, int], list[tuple[Hashable, int]]] = {}
        self._copied = 0.0  # when the last copy of activations to or from the host will end
        for number, buffer in enumerate(self.replay.trace.buffers if self.records else ()):
            if buffer.call is None and buffer.weight is None:
                self.ledger.take(number, buffer.nbytes, buffer.role, "inputs and buffers")
        self.place()

    def place(self) -> None:
        for name, weight in self.weights.items() if self.records else ():
            self.ledger.take(name, weight.nbytes, "parameters", name)

    def recorded(self, names: Collection[str]) -> Collection[str]:
        return names if self.records else ()

    def share_of(self, name: str) -> float:
        """Of a weight, the part that this rank updates."""
        return 1.0

    def before(self, phase: Phase, call: int) -> None:
        pass

    def after(self, phase: Phase, call: int) -> None:
        pass

    def on_gradient(self, key: Hashable, name: str) -> None:
        self.ledger.rename(key, ("gradient", name))

    def finish_backward(self) -> None:
        pass

    def forward(self, micro_batch: Hashable, calls: range) -> None:
        self._run("forward", micro_batch, calls)

    def backward(self, micro_batch: Hashable, calls: range, held: Collection[str]) -> None:
        """`held` are the weights of those calls."""
        self._run("backward", micro_batch, calls)
        for key in self._taken.pop(micro_batch, ()):
            self.ledger.give(key)  # the trace frees it on another stage
        if self.records and len(calls) < len(self.replay.calls):
            for name in filter(self.replay.bytes_by_weight("gradients").__contains__, held):
                # A tied weight's is finished on another stage.
                self.ledger.take(("gradient", name), self.weights[name].nbytes, "gradients", name)
        if not self.is_first:
            self.traffic(3 * self.accumulated_bytes(held), len(held))
        self.finish_backward()

    def accumulated_bytes(self, held: Collection[str]) -> float:
        return sum(self.weights[name].nbytes for name in held if self.weights[name].trainable)

    def update(self) -> None:
        self.clock.wait(self.clock.network)
        ledger = self.host if self.offloads else self.ledger
        shares = {name: self.share_of(name) * self.simulation.widening(name) for name in self.trained} | {"": 1}
        for kind, key, _, nbytes, role, name in self.replay.update_moves if self.records else ():
            if kind == "give":
                ledger.give(key)
            elif name in shares:
                ledger.take(key, round(nbytes * shares[name]), role, name or "optimizer")
        everything = sum(weight.nbytes for weight in self.replay.weights.values() if weight.trainable)
        own = sum(self.weights[name].nbytes * shares[name] for name in self.trained)
        cost = self._update_cost()
        device = cost.times(own / everything)
        if self.offloads:  # Adam reads four tensors and writes three
            device = Cost(host_ms=7 * own / (1e6 * _HOST_GB_PER_S))
            self.clock.host = self.clock.device
        launching = cost.host_ms * len(self.weights) / len(self.replay.weights)
        self._work(device._replace(host_ms=max(device.host_ms, launching)))
        for name in self.recorded(self.trained):
            self.ledger.give(("gradient", name))
            self.host.give(("gradient", name))

    def traffic(self, nbytes: float, launches: int = 1) -> None:
        """A copy or a sum that the back end adds."""
        self._work(self.cost_model.of_work(Work("pointwise", "fp32", 0, nbytes, launches=launches)))

    def to_or_from_host_ms(self, nbytes: float) -> float:
        return self._over_pcie_ms(nbytes) if self.offloads else 0.0

    def _over_pcie_ms(self, nbytes: float) -> float:
        return nbytes / (1e6 * _PCIE_SHARE * self.cost_model.hardware.host_gb_per_s)

    def _run(self, phase: Phase, micro_batch: Hashable, calls: range) -> None:
        self.ledger.take(("workspace", phase), self.simulation.workspace_bytes, "temporaries", "cuBLAS")
        parks = self.recipe.checkpointing.offloads and self.cost_model.is_asynchronous
        for segment in self.replay.segments[phase]:
            if segment.call in calls:
                self.before(phase, segment.call)
                if parks:
                    self._park_or_fetch(phase, micro_batch, segment.call, calls)
                if self.records:
                    is_edge = not segment.is_copy or min(segment.call - calls[0], calls[-1] - segment.call) < 2
                    self._play(
                        phase, segment, micro_batch, self.detail == "all" or (self.detail == "edges" and is_edge)
                    )
                self._work(segment_cost(self.simulation, phase, segment.index))
                self.after(phase, segment.call)

    def _play(self, phase: Phase, segment: Segment, micro_batch: Hashable, in_detail: bool) -> None:
        ledger, layer, shift, keys = self.ledger, self.replay.calls[segment.call], segment.shift, []
        for kind, number, step, nbytes, role, weight in self.replay.moves(phase, segment.index, in_detail):
            key = micro_batch, number + step * shift
            if kind == "take":
                ledger.take(key, nbytes, role, layer)
                keys.append(key)
            elif kind == "give":
                ledger.give(key)
            elif kind == "borrow":
                ledger.borrow(nbytes, owner=layer)
            elif key in ledger.live:
                self.on_gradient(key, self.replay.repeats.shifted(weight, shift))
        self._taken[micro_batch] += (kept := [key for key in keys if key in ledger.live])
        if phase == "forward" and self.recipe.checkpointing.offloads:
            self._parked[micro_batch, segment.call] = [(key, ledger.live[key].nbytes) for key in kept]

    def _park_or_fetch(self, phase: Phase, micro_batch: Hashable, call: int, calls: range) -> None:
        """The input of the block before leaves the device when this one starts, and comes back then too."""
        checkpointed, names = self.simulation.traced.checkpointed, self.replay.calls
        if call - 2 not in calls or names[call] not in checkpointed or names[call - 1] not in checkpointed:
            return
        self.clock.wait(self._copied, "memory")
        self._copied = self.clock.device + self._over_pcie_ms(self.replay.saved_bytes[call - 2])
        leaves, arrives = (self.ledger, self.host) if phase == "forward" else (self.host, self.ledger)
        for key, nbytes in self._parked.get((micro_batch, call - 2), ()):
            if key in leaves.live:
                leaves.give(key)
                arrives.take(key, nbytes, "activations", names[call - 2])

    def _update_cost(self) -> Cost:
        costs, key = self.simulation.traced.costs, (self.cost_model, self.replay.repeats)
        if key not in costs:
            steady = (pair for pair in self.replay.update if not self._creates_state(pair[0]))
            runs = [([event for event, _ in run], times) for times, run in itertools.groupby(steady, lambda p: p[1])]
            costs[key] = summed(_cost_of(run, self.simulation).times(times) for run, times in runs)
        return costs[key]

    def _work(self, cost: Cost) -> None:
        self.clock.work(cost if self.simulation.traced.uses_host else cost._replace(host_ms=0, launches=0))
        if self.records:
            self.ledger.marks.append((len(self.ledger.entries), self.clock.device))

    def _creates_state(self, event: Event) -> bool:
        return any(self.replay.trace.buffers[number].role == "optimizer_state" for number in event.made)


def segment_cost(simulation: Simulation, phase: Phase, index: int) -> Cost:
    traced, cost_model, layout = simulation.traced, simulation.cost_model, simulation.layout
    key = (cost_model, phase, index, simulation.attention_share, traced.launches_compiled)
    if key not in traced.costs:
        events = traced.trace.segments[phase][index][1]
        cost = _cost_of(events, simulation)
        if simulation.attention_share != 1:
            attention = cost_model.cost([e for e in events if e.op.base.startswith("_scaled_dot")], traced.trace)
            cost = summed([cost, Cost(*attention[:2]).times(simulation.attention_share - 1)])
        for op in (event.op for event in events if event.op.name == COLLECTIVE):
            _, kind, size = op.args
            stride = layout.tensor if kind == "all_to_all" or size != layout.tensor else 1
            ms = cost_model.collective_ms(kind, max(op.inputs[0].nbytes, op.outputs[0].nbytes), size, stride)
            cost = cost._replace(network_ms=cost.network_ms + ms)
        traced.costs[key] = cost
    cost, scale = traced.costs[key], simulation.scale
    return cost if scale == 1 else cost.times(scale)._replace(host_ms=cost.host_ms, launches=cost.launches)


def _cost_of(events: list[Event], simulation: Simulation) -> Cost:
    traced, cost_model = simulation.traced, simulation.cost_model
    cost = cost_model.cost(events, traced.trace)
    if all(event.group is None for event in events):
        return cost
    launches = (cost.launches if traced.launches_compiled else 0) + _COMPILED_CALL
    return cost._replace(host_ms=launches * cost_model.host_ms)
