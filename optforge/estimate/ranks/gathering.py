"""The timeline of a rank that gathers each unit before it runs, and reduce-scatters its gradients afterwards.

While a block runs, the next one is being gathered, and in the backward pass the one before is being reduced:

    device    root   block 1   block 2   loss      loss      block 2   block 1   root
    network   get 1  get 2                         get 2     get 1     reduce 2  reduce 1  reduce root

FSDP2 and ZeRO-3 are timed alike. Their buffers differ, and fsdp.py and zero3.py record those.
"""

import math
from collections.abc import Collection

from optforge.estimate.ranks.rank import MOVES_OF_A_COPY, MOVES_OF_A_SUM
from optforge.estimate.ranks.units import UnitRank
from optforge.parallel.policy import ROOT_UNIT
from optforge.tracing.cost_model import Cost
from optforge.tracing.trace import Phase

# The time of the Python that gathers or reduces a unit, on any device.
_HOOKS_MS_A_UNIT = 0.66
_HOOKS_MS_A_WEIGHT = 0.08


class GatheringRank(UnitRank):
    """Holds its rows of each weight. A subclass overrides the `record` methods, which run only if the rank records."""

    def place(self) -> None:
        self.make_units()
        self.block_order = [layer for layer in self.replay.calls if layer in self.units]
        self._gather_ends: dict[str, float] = {}  # When the gather of each unit that is on its way will end.
        self._gathered_units: set[str] = set()
        self._reduction_ends = 0.0
        for name in self.recorded(self.weights):
            if name in self.simulation.traced.never_sharded:
                self.ledger.take(name, self.weights[name].nbytes, "parameters", name)
            else:
                self.home.take(name, self.shard_bytes([name]), "parameters", name)

    def record_prefetch(self, unit: str) -> None:
        """Records that the backward pass starts to gather the unit that it needs next."""

    def record_unshard(self, unit: str, phase: Phase) -> None:
        """Records that a unit is gathered, just before it runs."""

    def record_reduction(self, unit: str, names: list[str]) -> None:
        """Records that the backward pass is done with a unit, and reduces the gradients of its weights `names`."""

    def record_reshard(self, unit: str) -> None:
        """Records that a unit's full weights are freed."""
        for name in self.units[unit]:
            self.ledger.give(("full", name))

    def share_of(self, name: str) -> float:
        rows = self.weights[name].rows or 1
        return math.ceil(rows / self.policy.shards) / rows  # Every shard is padded to the size of the first.

    def shard_bytes(self, names: Collection[str]) -> int:
        """Returns the size of this rank's shards of these weights."""
        widening = self.simulation.widening
        return round(sum(self.weights[name].nbytes * self.share_of(name) * widening(name) for name in names))

    def reduced_bytes(self, names: Collection[str]) -> int:
        """Returns the size of these weights' full gradients in the dtype of the reduction."""
        dtype = self.policy.reduce_dtype
        if dtype is None:
            return round(self.bytes_of(names) * self.gradient_widening)
        return dtype.itemsize * sum(self.weights[name].numel for name in names)

    def accumulated_bytes(self, held: Collection[str]) -> float:
        return super().accumulated_bytes(held) / self.policy.shards

    def is_loss(self, call: int) -> bool:
        """Whether this call is the loss, with which the forward pass ends and the backward pass begins."""
        return call == len(self.replay.calls) - 1

    def before(self, phase: Phase, call: int) -> None:
        if ROOT_UNIT not in self._gathered_units:
            self._unshard(ROOT_UNIT, phase)
            self._gather_ahead(0, "forward")

        unit = self.unit_of(call)
        if unit:
            self._unshard(unit, phase)
            direction = 1 if phase == "forward" else -1
            self._gather_ahead(self.block_order.index(unit) + direction, phase)
        elif phase == "backward" and self.is_loss(call):
            self._gather_ahead(len(self.block_order) - 1, phase)

    def after(self, phase: Phase, call: int) -> None:
        unit = self.unit_of(call)
        if unit and phase == "backward":
            self._finish_unit(unit)
        elif unit and self.policy.reshards_unit_after_forward(unit):
            self._gathered_units.discard(unit)
            if self.records:
                self.record_reshard(unit)

    def finish_backward(self) -> None:
        self._finish_unit(ROOT_UNIT)
        self.clock.wait(self._reduction_ends)

    def _gather_ahead(self, place: int, phase: Phase) -> None:
        """Starts to gather the block at that place of `block_order`, if there is one and it is needed."""
        if not 0 <= place < len(self.block_order):
            return
        unit = self.block_order[place]
        if unit in self._gathered_units:
            return
        self._start_gather(unit)
        # The forward pass prefetches nothing. Its gathers start early only because the host runs ahead of the device.
        if phase == "backward" and self.records:
            self.record_prefetch(unit)

    def _start_gather(self, unit: str) -> None:
        if unit in self._gather_ends:
            return
        shards = self.policy.shards
        nbytes = self.bytes_of(self.units[unit])
        may_send_float8 = unit != ROOT_UNIT and not self.policy.zero_stage
        sent_bytes = nbytes * self.simulation.traced.gathered_share if may_send_float8 else nbytes
        ms = self.cost_model.collective_ms("all_gather", sent_bytes, shards, self.layout.tensor)
        self._gather_ends[unit] = self.clock.send(ms + self.offload_ms(nbytes / shards))

    def _unshard(self, unit: str, phase: Phase) -> None:
        """Waits for the unit's all-gather, and copies its weights out."""
        names = self.units[unit]
        self._run_hooks(names)
        if unit in self._gathered_units:
            return
        self._start_gather(unit)
        self.clock.wait(self._gather_ends.pop(unit))
        self.traffic(MOVES_OF_A_COPY * self.bytes_of(names))
        self._gathered_units.add(unit)
        if self.records:
            self.record_unshard(unit, phase)

    def _finish_unit(self, unit: str) -> None:
        names = [name for name in self.units[unit] if self.weights[name].trainable]
        waits_for_last = self.policy.reduces_once and not self.is_last
        if waits_for_last and not self.policy.reshards_after_forward:
            # The weights stay gathered, and the full gradients are added up in the dtype of the reduction.
            if self.gradient_widening > 1:
                for name in self.recorded(names):
                    self.keep_widened(("full gradient", name), ("sum", name), name)
            self.traffic(MOVES_OF_A_SUM * self.bytes_of(names) * self.gradient_widening, launches=len(names))
            return

        self._gathered_units.discard(unit)
        self.clock.wait(self._reduction_ends)  # Only one reduction is under way at a time.
        if self.records:
            self.record_reduction(unit, names)
        nbytes = self.reduced_bytes(names)
        self.traffic(self.bytes_of(names) + nbytes)
        self._run_hooks(names)

        shards = self.policy.shards
        tensor_ranks = self.layout.tensor
        ms = self.cost_model.collective_ms("reduce_scatter", nbytes, shards, tensor_ranks)
        ms += self.offload_ms(nbytes / shards)
        if not waits_for_last:
            stride = shards * tensor_ranks
            ms += self.cost_model.collective_ms("all_reduce", nbytes / shards, self.policy.replicas, stride)
        self._reduction_ends = self.clock.send(ms)

    def _run_hooks(self, names: Collection[str]) -> None:
        self.work(Cost(host_ms=_HOOKS_MS_A_UNIT + _HOOKS_MS_A_WEIGHT * len(names)))
