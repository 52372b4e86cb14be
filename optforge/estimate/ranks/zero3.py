"""The memory of a rank under stage 3 of DeepSpeed's ZeRO.

Beside its shards and the optimizer's state, the engine always keeps a partition for their gradients, and one bucket.
With offload all but the bucket lie on the host, beside a master copy of the shards and a partition to stage copies in.

It prefetches from a queue of all the weights in the order of their use. Whenever a unit starts, it takes about one
unit's worth from the queue. A weight that is gathered at that moment is passed over, and is then not freed before the
use that the queue had it for. So the engine gains a lead where the passes turn round. For four blocks:

    starts       root  1  2  3  4  root  4  3  2  1
    prefetches   1     2  3  4  3  2     1

The root and block 4 are passed over and stay gathered, and three blocks are on their way during its backward pass.
"""

from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from optforge.estimate.ranks.gathering import GatheringRank
from optforge.estimate.ranks.zero_buffers import OWNER, Bucket, partition_bytes
from optforge.parallel.policy import ROOT_UNIT, zero3_prefetch_elements
from optforge.tracing.trace import Phase


class _Use(NamedTuple):
    """An entry of the queue: a weight, and the number of the unit's turn that needs it."""

    turn: int
    name: str


class Zero3Rank(GatheringRank):
    """A rank under sharding=zero3 or zero3_offload."""

    def place(self) -> None:
        super().place()
        if not self.records:
            return
        self._bucket = Bucket(self)
        self.ledger.take("bucket", self._bucket.nbytes, "communication", OWNER)
        self.home.take("gradient partition", partition_bytes(self), "gradients", OWNER)
        if self.policy.offloads:
            self.home.take("masters", partition_bytes(self), "optimizer_state", OWNER)
            self.home.take("staging", partition_bytes(self), "communication", OWNER)

        forward = [("forward", unit) for unit in (ROOT_UNIT, *self.block_order)]
        backward = [("backward", unit) for unit in (ROOT_UNIT, *reversed(self.block_order))]
        self._turns = {phase_and_unit: turn for turn, phase_and_unit in enumerate(forward + backward)}
        self._uses = [_Use(turn, name) for (_, unit), turn in self._turns.items() for name in self.units[unit]]
        self._queue: deque[_Use] = deque()
        self._segment_of_call = {segment.call: segment.index for segment in self.replay.segments["forward"]}
        self._turn = 0
        self._wanted_for: dict[str, int] = {}  # The last turn for which each weight was taken from the queue.
        self._on_their_way: dict[str, list[str]] = {}  # For each such weight, it has all those of its all-gather.
        unit_elements = [sum(self.weights[name].numel for name in names) for names in self.units.values()]
        self._prefetch_elements = zero3_prefetch_elements(unit_elements)

    def record_unshard(self, unit: str, phase: Phase) -> None:
        turn = self._turns[phase, unit]
        self._turn = turn
        if turn == 0:
            self._queue = deque(self._uses)
            self._wanted_for.clear()
        names = self.units[unit]
        self._start_all_gather([name for name in names if self._is_released(name)])
        for name in names:
            if name in self._on_their_way:
                self._wait_for(name)

        prefetched = []
        elements = 0
        while self._queue and elements < self._prefetch_elements:
            use = self._queue.popleft()
            self._wanted_for[use.name] = use.turn
            if use.turn > turn and self._is_released(use.name) and use.name not in prefetched:
                prefetched.append(use.name)
                elements += self.weights[use.name].numel
        self._start_all_gather(prefetched)

    def record_reshard(self, unit: str) -> None:
        for name in self.units[unit]:
            # A model that is one unit is measured to be gathered anew for its backward pass.
            if not self.block_order or self._wanted_for.get(name, 0) <= self._turn:
                self.ledger.give(("full", name))

    def before(self, phase: Phase, call: int) -> None:
        if self.records and phase == "backward" and self.is_loss(call):  # The root has a turn in each pass.
            self.record_reshard(ROOT_UNIT)
            self.record_unshard(ROOT_UNIT, phase)
        super().before(phase, call)

    def after(self, phase: Phase, call: int) -> None:
        layer = self.replay.calls[call]
        if self.records and layer in self.replay.blocks:
            if phase == "forward":
                self.ledger.take(("uncast inputs", call), self._bytes_of_uncast_inputs(call), "activations", layer)
            else:
                self.ledger.give(("uncast inputs", call))
        super().after(phase, call)

    def on_gradient(self, key: Hashable, name: str) -> None:
        self.keep_widened(key, ("full gradient", name), name)

    def record_reduction(self, unit: str, names: list[str]) -> None:
        for name in names:
            self._record_reduce_scatter(self._bucket.add(self.reduced_bytes([name])))
            self.ledger.give(("full gradient", name))
        self.record_reshard(unit)
        if unit == ROOT_UNIT:
            self._record_reduce_scatter(self._bucket.empty())

    def update(self) -> None:
        self.home.take("flat gradient", self.shard_bytes(self.recorded(self.trained)), "gradients", OWNER)
        super().update()
        self.home.give("flat gradient")

    def _is_released(self, name: str) -> bool:
        return name not in self._on_their_way and ("full", name) not in self.ledger.live

    def _start_all_gather(self, names: list[str]) -> None:
        if not names:
            return
        nbytes = self.bytes_of(names)
        self.ledger.take(("all-gather", id(names)), nbytes, "communication", "all-gather", stream="gather")
        self.borrow_for_gloo(nbytes)
        self._on_their_way |= dict.fromkeys(names, names)

    def _wait_for(self, name: str) -> None:
        """The first wait for an all-gather copies all its weights out. Its buffer lasts until the last wait."""
        names = self._on_their_way.pop(name)
        if ("full", name) not in self.ledger.live:
            for each in names:
                self.ledger.take(("full", each), self.weights[each].nbytes, "parameters", each)
        if not any(self._on_their_way.get(each) is names for each in names):
            self.ledger.give(("all-gather", id(names)))

    def _bytes_of_uncast_inputs(self, call: int) -> int:
        """Returns how much more a block saves because DeepSpeed's F.linear keeps its input, and not autocast's copy."""
        if self.recipe.compile_mode.is_on:  # The back end then keeps torch's own F.linear.
            return 0
        buffers = self.replay.trace.buffers
        _call, events = self.replay.trace.segments["forward"][self._segment_of_call[call]]
        inputs = set()
        copies_bytes = 0
        for event in events:
            if event.op.base != "_to_copy" or len(event.made) != 1 or len(event.reads) != 1:
                continue
            (source,) = event.reads
            copy = buffers[event.made[0]]
            is_saved_narrower = copy.role == "activations" and copy.nbytes < buffers[source].nbytes
            if is_saved_narrower and buffers[source].role == "temporaries":
                inputs.add(source)
                copies_bytes += copy.nbytes
        return max(0, sum(buffers[source].nbytes for source in inputs) - copies_bytes)

    def _record_reduce_scatter(self, nbytes: int) -> None:
        """The engine reduces a copy of the bucket, which it has sorted by rank."""
        self.ledger.take("reduce-scatter", nbytes, "communication", "reduce-scatter")
        self.borrow_for_gloo(nbytes)
        self.ledger.give("reduce-scatter")
