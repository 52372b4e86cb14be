"""Plays a trace as one rank would run it. This one has all its weights; its subclasses shard them."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass

from optforge.recipe.layout import Layout
from optforge.recipe.recipe import Recipe
from optforge.tracing.cost_model import Cost, CostModel
from optforge.tracing.memory_ledger import MemoryLedger
from optforge.tracing.operator_costs import Work
from optforge.tracing.timelines import Timelines
from optforge.tracing.trace import Event, Phase, TracedStep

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

    def widening(self, name: str) -> float:
        """How much wider a weight's shards and optimizer state are than what the trace has."""
        return self.shard_widening * self.traced.widening.get(name, 1)

    @property
    def gradient_widening(self) -> float:
        return 2 if self.traced.widening else self.reduce_widening


class SimulatedRank:
    def __init__(self, simulation: Simulation, weights: Collection[str], ledger: MemoryLedger | None) -> None:
        """With no ledger it only keeps time, which is much quicker."""
        self.simulation, self.trace, self.layout = simulation, simulation.traced.trace, simulation.layout
        self.recipe, self.cost_model = simulation.recipe, simulation.cost_model
        self.weights = {name: weight for name, weight in self.trace.weights.items() if name in weights}
        self.trained = [name for name, weight in self.weights.items() if weight.trainable]
        self.records, self.ledger, self.host = ledger is not None, ledger or MemoryLedger(), MemoryLedger()
        self.clock = Timelines(self.cost_model.is_asynchronous)
        self.offloads = self.recipe.sharding.offloads and self.cost_model.is_asynchronous
        self.is_first = self.is_last = True
        self._has_gradient = {buffer.weight for buffer in self.trace.buffers if buffer.role == "gradients"}
        for number, buffer in enumerate(self.trace.buffers if self.records else ()):
            if buffer.call is None and buffer.weight is None:
                self.ledger.take(number, buffer.nbytes, buffer.role, "inputs and buffers")
        self.place()

    def place(self) -> None:
        for name, weight in self.weights.items():
            self.ledger.take(name, weight.nbytes, "parameters", name)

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
        for key in [key for key in self.ledger.live if isinstance(key, tuple) and key[0] == micro_batch]:
            self.ledger.give(key)  # the trace frees it on another stage
        if self.records and len(calls) < len(self.trace.calls):
            for name in self._has_gradient.intersection(held):  # a tied weight's is finished on another stage
                self.ledger.take(("gradient", name), self.weights[str(name)].nbytes, "gradients", str(name))
        if not self.is_first:
            self.traffic(3 * self.accumulated_bytes(held), len(held))
        self.finish_backward()

    def accumulated_bytes(self, held: Collection[str]) -> float:
        return sum(self.weights[name].nbytes for name in held if self.weights[name].trainable)

    def update(self) -> None:
        self.clock.wait(self.clock.network)
        ledger = self.host if self.offloads else self.ledger
        events = [event for _, events in self.trace.segments["update"] for event in events]
        for event in events if self.records else ():
            for number in event.made:
                buffer = self.trace.buffers[number]
                if (name := buffer.weight) is None or name in self.weights:
                    share = self.share_of(name) * self.simulation.widening(name) if name else 1
                    ledger.take(number, round(buffer.nbytes * share), buffer.role, buffer.weight or "optimizer")
            for number in event.freed:
                ledger.give(number)
        everything = sum(weight.nbytes for weight in self.trace.weights.values() if weight.trainable)
        own = sum(self.weights[n].nbytes * self.share_of(n) * self.simulation.widening(n) for n in self.trained)
        cost = self._cost("update", 0, [event for event in events if not self._creates_state(event)])
        device = cost.times(own / everything)
        if self.offloads:  # Adam reads four tensors and writes three
            device = Cost(host_ms=7 * own / (1e6 * _HOST_GB_PER_S))
            self.clock.host = self.clock.device
        launching = cost.host_ms * len(self.weights) / len(self.trace.weights)
        self._work(device._replace(host_ms=max(device.host_ms, launching)))
        for name in self.trained:
            self.ledger.give(("gradient", name))
            self.host.give(("gradient", name))

    def traffic(self, nbytes: float, launches: int = 1) -> None:
        """A copy or a sum that the back end adds."""
        self._work(self.cost_model.of_work(Work("pointwise", "fp32", 0, nbytes, launches=launches)))

    def to_or_from_host_ms(self, nbytes: float) -> float:
        return nbytes / (1e6 * _PCIE_SHARE * self.cost_model.hardware.host_gb_per_s) if self.offloads else 0.0

    def _run(self, phase: Phase, micro_batch: Hashable, calls: range) -> None:
        self.ledger.take(("workspace", phase), self.simulation.workspace_bytes, "temporaries", "cuBLAS")
        for index, (call, events) in enumerate(self.trace.segments[phase]):
            if call in calls:
                self.before(phase, call)
                if self.records:
                    self._play(events, micro_batch, self.trace.calls[call])
                self._work(self._cost(phase, index, events))
                self.after(phase, call)

    def _play(self, events: list[Event], micro_batch: Hashable, layer: str) -> None:
        ledger, buffers, scratch = self.ledger, self.trace.buffers, self.simulation.traced.scratch
        for event in events:
            for number in event.made:
                ledger.take((micro_batch, number), buffers[number].nbytes, buffers[number].role, layer)
            if event.made and event.group is None and (nbytes := scratch(event.op)):
                ledger.borrow(nbytes, owner=layer)
            for number in event.freed:
                ledger.give((micro_batch, number))
            for number in event.finished:
                if (micro_batch, number) in ledger.live:
                    self.on_gradient((micro_batch, number), str(buffers[number].weight))

    def _cost(self, phase: Phase, index: int, events: list[Event]) -> Cost:
        costs, key = self.simulation.traced.costs, (self.cost_model, phase, index)
        if key not in costs:
            costs[key] = self.cost_model.cost(events, self.trace), any(event.group is not None for event in events)
        cost, is_compiled = costs[key]
        if not is_compiled:
            return cost
        launching = cost.launches * self.cost_model.host_ms if self.simulation.traced.launches_compiled else 0
        return cost._replace(host_ms=launching + _COMPILED_CALL * self.cost_model.host_ms)

    def _work(self, cost: Cost) -> None:
        self.clock.work(cost if self.simulation.traced.uses_host else cost._replace(host_ms=0, launches=0))
        self.ledger.marks.append((len(self.ledger.entries), self.clock.device))

    def _creates_state(self, event: Event) -> bool:
        return any(self.trace.buffers[number].role == "optimizer_state" for number in event.made)
