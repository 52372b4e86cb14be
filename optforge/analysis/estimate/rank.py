"""Plays a tape as one rank would run it. This one has all its weights; subclasses in `sharding` shard them."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass

from optforge.analysis.estimate.tracing import Traced
from optforge.cost.ledger import Ledger
from optforge.cost.operators import Op
from optforge.cost.pace import Cost, Pace
from optforge.cost.tape import Event, Phase
from optforge.cost.timelines import Timelines
from optforge.cost.work import Work
from optforge.recipe.recipe import Recipe
from optforge.recipe.rules import INDUCTOR_GRAPH_MODES

_COMPILED_CALL = 12  # what the guards and wrappers of a compiled block cost the host, in operators
_HOST_GB_PER_S = 25  # that one rank's share of the host's cores gets from its memory
_PCIE_SHARE = 0.75


@dataclass
class Setting:
    traced: Traced
    recipe: Recipe
    pace: Pace
    replicas: int  # ranks that share out the batch
    scratch: Callable[[Op], int]
    workspace_bytes: int = 0  # that a library keeps from the first matmul of each pass on
    # For published runs, which are traced as all half and keep wider shards, or reduce wider gradients.
    shard_widening: int = 1
    reduce_widening: float = 1

    def widening(self, name: str) -> float:
        """How much wider a weight's shards and optimizer state are than what the tape has."""
        return self.shard_widening * self.traced.widening.get(name, 1)

    @property
    def gradient_widening(self) -> float:
        return 2 if self.traced.widening else self.reduce_widening


class Rank:
    def __init__(self, setting: Setting, weights: Collection[str], ledger: Ledger | None) -> None:
        """With no ledger it only keeps time, which is much quicker."""
        self.setting, self.tape, self.recipe, self.pace = setting, setting.traced.tape, setting.recipe, setting.pace
        self.weights = {name: weight for name, weight in self.tape.weights.items() if name in weights}
        self.trained = [name for name, weight in self.weights.items() if weight.trainable]
        self.records, self.ledger, self.host = ledger is not None, ledger or Ledger(), Ledger()
        self.clock = Timelines(self.pace.runs_beside_host)
        self.offloads = self.recipe.sharding.name.endswith("offload") and self.pace.runs_beside_host
        self.is_first_piece = self.is_last_piece = True
        self._has_gradient = {buffer.weight for buffer in self.tape.buffers if buffer.role == "gradients"}
        for number, buffer in enumerate(self.tape.buffers if self.records else ()):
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

    def forward(self, piece: Hashable, calls: range) -> None:
        self._run("forward", piece, calls)

    def backward(self, piece: Hashable, calls: range, held: Collection[str]) -> None:
        """`held` are the weights of those calls."""
        self._run("backward", piece, calls)
        for key in [key for key in self.ledger.live if isinstance(key, tuple) and key[0] == piece]:
            self.ledger.give(key)  # the tape frees it on another stage
        if self.records and len(calls) < len(self.tape.calls):
            for name in self._has_gradient.intersection(held):  # a tied weight's is finished on another stage
                self.ledger.take(("gradient", name), self.weights[str(name)].nbytes, "gradients", str(name))
        if not self.is_first_piece:
            self.traffic(3 * self.accumulated_bytes(held), len(held))
        self.finish_backward()

    def accumulated_bytes(self, held: Collection[str]) -> float:
        return sum(self.weights[name].nbytes for name in held if self.weights[name].trainable)

    def update(self) -> None:
        self.clock.wait(self.clock.network)
        ledger = self.host if self.offloads else self.ledger
        events = [event for _, events in self.tape.segments["update"] for event in events]
        for event in events if self.records else ():
            for number in event.made:
                buffer = self.tape.buffers[number]
                if buffer.weight is None or buffer.weight in self.weights:
                    share = (
                        1
                        if buffer.weight is None
                        else self.share_of(buffer.weight) * self.setting.widening(buffer.weight)
                    )
                    ledger.take(number, round(buffer.nbytes * share), buffer.role, buffer.weight or "optimizer")
            for number in event.freed:
                ledger.give(number)
        everything = sum(weight.nbytes for weight in self.tape.weights.values() if weight.trainable)
        own = sum(
            self.weights[name].nbytes * self.share_of(name) * self.setting.widening(name) for name in self.trained
        )
        cost = self._cost("update", 0, [event for event in events if not self._creates_state(event)])
        device = cost.times(own / everything)
        if self.offloads:  # Adam reads four tensors and writes three
            device = Cost(host_ms=7 * own / (1e6 * _HOST_GB_PER_S))
            self.clock.host = self.clock.device
        self._work(
            device._replace(host_ms=max(device.host_ms, cost.host_ms * len(self.weights) / len(self.tape.weights)))
        )
        for name in self.trained:
            self.ledger.give(("gradient", name))
            self.host.give(("gradient", name))

    def traffic(self, nbytes: float, launches: int = 1) -> None:
        """A copy or a sum that the back end adds."""
        self._work(self.pace.of_work(Work("pointwise", "fp32", 0, nbytes, launches=launches)))

    def to_or_from_host_ms(self, nbytes: float) -> float:
        return nbytes / (1e6 * _PCIE_SHARE * self.pace.hardware.host_gb_per_s) if self.offloads else 0.0

    def _run(self, phase: Phase, piece: Hashable, calls: range) -> None:
        self.ledger.take(("workspace", phase), self.setting.workspace_bytes, "temporaries", "cuBLAS")
        for index, (call, events) in enumerate(self.tape.segments[phase]):
            if call in calls:
                self.before(phase, call)
                if self.records:
                    self._play(events, piece, self.tape.calls[call])
                self._work(self._cost(phase, index, events))
                self.after(phase, call)

    def _play(self, events: list[Event], piece: Hashable, layer: str) -> None:
        ledger, buffers, scratch = self.ledger, self.tape.buffers, self.setting.scratch
        for event in events:
            for number in event.made:
                ledger.take((piece, number), buffers[number].nbytes, buffers[number].role, layer)
            if event.made and event.group is None and (nbytes := scratch(event.op)):
                ledger.borrow(nbytes, owner=layer)
            for number in event.freed:
                ledger.give((piece, number))
            for number in event.finished:
                if (piece, number) in ledger.live:
                    self.on_gradient((piece, number), str(buffers[number].weight))

    def _cost(self, phase: Phase, index: int, events: list[Event]) -> Cost:
        costs, key = self.setting.traced.costs, (self.pace, phase, index)
        if key not in costs:
            costs[key] = self.pace.cost(events, self.tape), any(event.group is not None for event in events)
        cost, is_compiled = costs[key]
        if not is_compiled:
            return cost
        has_graphs = self.recipe.compile_mode.name in INDUCTOR_GRAPH_MODES and self.pace.runs_beside_host
        launching = 0 if has_graphs else cost.launches * self.pace.host_ms
        return cost._replace(host_ms=launching + _COMPILED_CALL * self.pace.host_ms)

    def _work(self, cost: Cost) -> None:
        self.clock.work(cost._replace(host_ms=0, launches=0) if self.recipe.cuda_graphs.name == "step" else cost)
        self.ledger.marks.append((len(self.ledger.entries), self.clock.device))

    def _creates_state(self, event: Event) -> bool:
        return any(self.tape.buffers[number].role == "optimizer_state" for number in event.made)
