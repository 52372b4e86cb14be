"""What each back end adds to a rank: the buffers that it holds, and the collectives that it starts."""

import math
from collections.abc import Collection, Hashable

from optforge.estimate.ranks.rank import SimulatedRank
from optforge.recipe.options.sharding import LARGEST_ZERO_BUCKET, zero_bucket_elements
from optforge.tracing.cost_model import Cost
from optforge.tracing.memory_ledger import MemoryLedger
from optforge.tracing.trace import Phase

_DDP_BUCKET_BYTES = 25 * 2**20
_UNIT_HOOKS_MS, _WEIGHT_HOOKS_MS = 0.66, 0.08  # the Python that gathers or reduces a unit, on any device
_ROOT = ""


class _ByUnit(SimulatedRank):
    """A unit is a block, or all that is outside the blocks."""

    def place(self) -> None:
        blocks = self.replay.blocks if self.recipe.sharding.by_block else {}
        in_blocks = {name for names in blocks.values() for name in names}
        self.units = {_ROOT: [name for name in self.weights if name not in in_blocks]}
        self.units |= {block: names for block, names in blocks.items() if names}
        self.sent_share = self.recipe.sharding.sent_share

    def bytes_of(self, names: Collection[str], trained_only: bool = False) -> int:
        return sum(self.weights[name].nbytes for name in names if self.weights[name].trainable or not trained_only)

    def start(self, kind: str, nbytes: float) -> float:
        return self.clock.send(
            self.cost_model.collective_ms(kind, nbytes, self.layout.weight_ranks, self.layout.tensor)
        )


class DdpRank(_ByUnit):
    def place(self) -> None:
        super().place()
        SimulatedRank.place(self)
        self._waiting = 0
        for unit, names in self.units.items():
            self.ledger.take(("bucket", unit), self.bytes_of(names, True), "communication", "DDP's buckets")

    def on_gradient(self, key: Hashable, name: str) -> None:
        super().on_gradient(key, name)
        if self.is_last:  # it becomes a view of its bucket
            self.ledger.give(("gradient", name))

    def after(self, phase: Phase, call: int) -> None:
        if phase == "backward" and self.is_last and (names := self.units.get(self.replay.calls[call])):
            self._reduce(names, _DDP_BUCKET_BYTES)

    def finish_backward(self) -> None:
        if self.is_last:
            self._reduce(self.units[_ROOT], 0)

    def _reduce(self, names: list[str], least: int) -> None:
        self.traffic(2 * self.bytes_of(names, True), len(names))
        self._waiting += self.bytes_of(names, True)
        if self._waiting >= least:
            self.start("all_reduce", self._waiting * self.sent_share)
            self._waiting = 0


class FsdpRank(_ByUnit):
    def place(self) -> None:
        super().place()
        self.shards = self.layout.shard * self.layout.context
        self.order = [name for name in self.replay.calls if name in self.units]
        self._ready: dict[str, float] = {}  # when each gather under way will end
        self._whole: set[str] = set()
        self._reduced = 0.0
        self._last_gathered = _ROOT
        self.reduces_once = self.sent_share == 1 and self.layout.weight_ranks > 1
        for name in self.recorded(self.weights):
            self.home.take(name, self.shard_bytes([name]), "parameters", name)

    @property
    def home(self) -> MemoryLedger:
        return self.host if self.offloads else self.ledger

    def share_of(self, name: str) -> float:
        rows = self.weights[name].rows or 1
        return math.ceil(rows / self.shards) / rows

    def shard_bytes(self, names: Collection[str]) -> int:
        return round(sum(self.weights[n].nbytes * self.share_of(n) * self.simulation.widening(n) for n in names))

    def accumulated_bytes(self, held: Collection[str]) -> float:
        return super().accumulated_bytes(held) / self.shards

    def before(self, phase: Phase, call: int) -> None:
        if _ROOT not in self._whole:
            self._unshard(_ROOT, phase)
            self._gather(self.order[0]) if self.order else None
        unit, forward = self.replay.calls[call], phase == "forward"
        if unit in self.units:
            self._unshard(unit, phase)
            place = self.order.index(unit) + (1 if forward else -1)
            if 0 <= place < len(self.order):
                self._gather(self.order[place], allocates=not forward)
        elif not forward and call == len(self.replay.calls) - 1 and self.order:
            self._gather(self.order[-1], allocates=True)

    def after(self, phase: Phase, call: int) -> None:
        unit = self.replay.calls[call]
        if unit in self.units and phase == "backward":
            self._finish(unit)
        elif unit in self.units and self.recipe.sharding.frees_after_forward:
            self._reshard(unit)
        elif phase == "forward" and call == len(self.replay.calls) - 1:
            self.ledger.give(("gathered", self._last_gathered))

    def on_gradient(self, key: Hashable, name: str) -> None:
        self.ledger.rename(key, ("whole gradient", name))

    def finish_backward(self) -> None:
        self._finish(_ROOT)
        self.clock.wait(self._reduced)
        self.ledger.give("to reduce")

    def update(self) -> None:
        super().update()
        for unit in self.units:
            self.home.give(("gradient shard", unit))

    def _gather(self, unit: str, allocates: bool = False) -> None:
        """In the forward pass the host runs ahead, so the transfer starts before the buffer counts."""
        if unit in self._whole:
            return
        nbytes = self.bytes_of(self.units[unit])
        if unit not in self._ready:
            sent = nbytes * (
                1 if unit == _ROOT or self.recipe.sharding.zero_stage else self.simulation.traced.gathered_share
            )
            ms = self.cost_model.collective_ms("all_gather", sent, self.shards, self.layout.tensor)
            self._ready[unit] = self.clock.send(ms + self.to_or_from_host_ms(nbytes / self.shards))
        if allocates and self.shards > 1 and ("gathered", unit) not in self.ledger.live:
            self.ledger.take(("gathered", unit), nbytes, "communication", "all-gather", "gather")
            self._copy_on_gloo(nbytes)

    def _unshard(self, unit: str, phase: Phase) -> None:
        names = self.units[unit]
        self._work(Cost(host_ms=_UNIT_HOOKS_MS + _WEIGHT_HOOKS_MS * len(names)))
        if unit in self._whole:
            return
        self._gather(unit, allocates=True)
        self.clock.wait(self._ready.pop(unit))
        self.traffic(2 * self.bytes_of(names))
        self._whole.add(unit)
        for name in self.recorded(names):
            self.ledger.take(("whole", name), self.weights[name].nbytes, "parameters", name)
        # In the forward pass a buffer stays until the next unit's is in use.
        self.ledger.give(("gathered", self._last_gathered if phase == "forward" and unit != _ROOT else None))
        self.ledger.give(("gathered", unit if phase == "backward" else None))
        self._last_gathered = unit

    def _reshard(self, unit: str) -> None:
        self._whole.discard(unit)
        for name in self.recorded(self.units[unit]):
            self.ledger.give(("whole", name))

    def _finish(self, unit: str) -> None:
        names = [name for name in self.units[unit] if self.weights[name].trainable]
        if self.is_last or not self.reduces_once or self.recipe.sharding.frees_after_forward:
            self._reduce(unit, names)
            return
        for name in self.recorded(names):  # whole, in the dtype of the reduction
            if (widening := self.simulation.gradient_widening) > 1:
                self.ledger.take(("sum", name), round(self.weights[name].nbytes * widening), "gradients", name)
                self.ledger.give(("whole gradient", name))
        self.traffic(3 * self.bytes_of(names) * self.simulation.gradient_widening, len(names))

    def _reduce(self, unit: str, names: list[str]) -> None:
        self._reshard(unit)
        nbytes = round(self.bytes_of(names) * self.simulation.gradient_widening * self.sent_share)
        self.clock.wait(self._reduced)  # its buffer is the one that is reused
        self.ledger.give("to reduce")
        self.ledger.take("to reduce", nbytes, "communication", "reduce-scatter")
        for name in self.recorded(names):
            self.ledger.give(("whole gradient", name))
            self.ledger.give(("sum", name))
        self.traffic(self.bytes_of(names) + nbytes)
        self._work(Cost(host_ms=_UNIT_HOOKS_MS + _WEIGHT_HOOKS_MS * len(names)))
        self.ledger.take("reduced", self.shard_bytes(self.recorded(names)), "gradients", unit or "the rest", "reduce")
        self._copy_on_gloo(nbytes)
        if self.offloads:
            self.ledger.give("reduced")
            self.host.take(("gradient shard", unit), self.shard_bytes(names), "gradients")
        self.ledger.rename("reduced", ("gradient shard", unit))
        ms = self.cost_model.collective_ms("reduce_scatter", nbytes, self.shards, self.layout.tensor)
        ms += self.to_or_from_host_ms(nbytes / self.shards)
        if self.is_last or not self.reduces_once:
            ms += self.cost_model.collective_ms(
                "all_reduce", nbytes / self.shards, self.layout.replicate, self.shards * self.layout.tensor
            )
        self._reduced = self.clock.send(ms)

    def _copy_on_gloo(self, nbytes: int) -> None:
        if not self.cost_model.is_asynchronous and self.shards > 1:
            self.ledger.borrow(nbytes, "communication", "gloo")


class Zero3Rank(FsdpRank):
    """Gathers as FSDP2 does, and keeps a second copy of its shards, their gradients and a bucket."""

    def place(self) -> None:
        super().place()
        partition = _hold_masters(self)
        self.ledger.take("bucket", _bucket_bytes(self), "communication", "DeepSpeed")
        if self.recipe.sharding.offloads:  # a gradient and a staging copy, which stay
            self.home.take("offloaded", 2 * partition, "communication", "DeepSpeed")
        else:
            self.ledger.take("gradient partition", partition, "gradients", "DeepSpeed")

    def before(self, phase: Phase, call: int) -> None:
        super().before(phase, call)
        if call != len(self.replay.calls) - 1:
            return
        # During the loss it prefetches the backward pass's blocks, until it has as many elements as the largest unit.
        elements = {unit: sum(self.weights[name].numel for name in names) for unit, names in self.units.items()}
        missing = min(LARGEST_ZERO_BUCKET, max(elements.values()))
        for unit in reversed(self.order):
            if missing <= 0:
                break
            self._gather(unit, allocates=True)
            missing -= elements[unit]

    def _reduce(self, unit: str, names: list[str]) -> None:
        super()._reduce(unit, names)
        if not self.recipe.sharding.offloads:  # it is copied into the partition
            self.ledger.give(("gradient shard", unit))

    def on_gradient(self, key: Hashable, name: str) -> None:
        _keep_widened(self, key, ("whole gradient", name), name)

    def update(self) -> None:
        self.home.take("flat gradient", self.shard_bytes(self.trained), "gradients", "DeepSpeed")
        super().update()
        self.home.give("flat gradient")


class ZeroRank(_ByUnit):
    """Stages 1 and 2: whole weights, and a partition of the optimizer. Stage 2 also partitions the gradients."""

    def place(self) -> None:
        super().place()
        SimulatedRank.place(self)
        self.partitions_gradients = self.recipe.sharding.zero_stage > 1
        self.partition_bytes = _hold_masters(self)
        self._has_buckets = False
        self._reduced = 0.0

    def share_of(self, name: str) -> float:
        return 1 / self.layout.data_ranks

    def on_gradient(self, key: Hashable, name: str) -> None:
        super().on_gradient(key, name)
        if not self._has_buckets and (self.partitions_gradients or self.is_last):
            # They last from the first gradient to the end of the pass. One fills while the other is reduced.
            self.ledger.take("buckets", 2 * _bucket_bytes(self), "communication", "DeepSpeed")
            self._has_buckets = True
        if self.partitions_gradients:
            home = self.host if self.offloads else self.ledger
            home.take(("partition", name), self.weights[name].nbytes // self.layout.data_ranks, "gradients", name)
            self.ledger.give(("gradient", name))

    def after(self, phase: Phase, call: int) -> None:
        if phase == "backward" and (names := self.units.get(self.replay.calls[call])):
            self._reduce(names)

    def finish_backward(self) -> None:
        self._reduce(self.units[_ROOT])
        self.clock.wait(self._reduced)
        if self._has_buckets:
            self.ledger.give("buckets")
            self._has_buckets = False

    def update(self) -> None:
        home = self.host if self.offloads else self.ledger
        home.take("flat gradient", self.partition_bytes, "gradients", "DeepSpeed")
        for name in self.trained:
            home.give(("partition", name))
            self.ledger.give(("gradient", name))
        super().update()
        home.give("flat gradient")
        self.clock.send(self.to_or_from_host_ms(self.partition_bytes))
        self.clock.wait(self.start("all_gather", self.bytes_of(self.trained)))

    def _reduce(self, names: list[str]) -> None:
        """An all-reduce, which the backward pass waits for only once it needs that bucket again."""
        if self.partitions_gradients or self.is_last:
            nbytes = self.bytes_of(names, True)
            self.traffic(4 * nbytes, 3 * len(names))
            self.clock.send(self.to_or_from_host_ms(nbytes / self.layout.data_ranks))
            self.clock.wait(self._reduced)
            self._reduced = self.start("all_reduce", nbytes)


class StageRank(SimulatedRank):
    """One of several ranks with the same stage. Under FSDP2 too its weights and gradients stay whole during a step."""

    def place(self) -> None:
        super().place()
        self.shards = 1 if self.recipe.sharding.keeps_full_weights else self.layout.shard * self.layout.context
        self._hold_buckets()
        for name in self.recorded(self.weights) if self.shards > 1 else ():
            nbytes = round(self.weights[name].nbytes * self.simulation.widening(name) / self.shards)
            self.ledger.take(("shard", name), nbytes, "parameters", name)

    def on_gradient(self, key: Hashable, name: str) -> None:
        _keep_widened(self, key, ("gradient", name), name)

    def share_of(self, name: str) -> float:
        return 1 / self.shards

    def update(self) -> None:
        nbytes = sum(self.weights[name].nbytes for name in self.trained)  # gathering and scattering cost the same
        self.clock.send(
            self.cost_model.collective_ms("all_reduce", nbytes, self.layout.weight_ranks, self.layout.tensor)
        )
        super().update()
        self._hold_buckets()

    def _hold_buckets(self) -> None:
        for name in self.recorded(self.trained) if self.layout.weight_ranks > self.shards else ():
            self.ledger.take(("gradient", name), self.weights[name].nbytes, "gradients", name)


def _keep_widened(rank: SimulatedRank, key: Hashable, kept: Hashable, name: str) -> None:
    if (widening := rank.simulation.gradient_widening) == 1:
        rank.ledger.rename(key, kept)
    else:
        rank.ledger.take(kept, round(rank.weights[name].nbytes * widening), "gradients", name)
        rank.ledger.give(key)


def _hold_masters(rank: _ByUnit) -> int:
    """Returns the bytes of a partition."""
    partition = _gradient_bytes(rank) // rank.layout.data_ranks
    (rank.host if rank.offloads else rank.ledger).take("masters", partition, "optimizer_state", "DeepSpeed")
    return partition


def _bucket_bytes(rank: _ByUnit) -> int:
    elements = sum(rank.weights[name].numel for name in rank.trained)
    return zero_bucket_elements(elements) * _gradient_bytes(rank) // elements


def _gradient_bytes(rank: _ByUnit) -> int:
    return round(rank.bytes_of(rank.trained) * rank.simulation.gradient_widening)
