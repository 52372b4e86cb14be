"""A rank under stages 1 and 2 of DeepSpeed's ZeRO.

It holds the full weights. A partition is its flat share of the trained ones. The engine keeps these:

    always              the optimizer's state, and a master copy of the partition
    in a backward pass  two buckets, and a partition for the reduced gradients
    from then on        the sum of those over the micro-batches, of which it makes a flat copy for the step

With offload, all but the buckets lie on the host all the time, beside a partition for the weights on their way back.
"""

from optforge.estimate.ranks.rank import MOVES_OF_A_COPY
from optforge.estimate.ranks.units import UnitRank
from optforge.estimate.ranks.zero_buffers import OWNER, Bucket, partition_bytes
from optforge.parallel.policy import ROOT_UNIT
from optforge.tracing.trace import Phase

_LAUNCHES_A_GRADIENT = 3


class ZeroRank(UnitRank):
    """Stage 2 reduces in every backward pass, and stage 1 only in the last.

    This plays the last rank. Its partition has the weights whose gradients come first, so it is the fullest.
    """

    def place(self) -> None:
        super().place()
        self.make_units()
        self._partition_bytes = partition_bytes(self)
        self._bucket = Bucket(self)
        self._reduction_ends = 0.0

        self.home.take("masters", self._partition_bytes, "optimizer_state", OWNER)
        if self.policy.offloads:
            self.home.take("flat gradient", self._partition_bytes, "gradients", OWNER)
            self.home.take("gradient sum", self._partition_bytes, "gradients", OWNER)
            self.home.take("returning weights", self._partition_bytes, "communication", OWNER)
            largest = max(self.weights[name].nbytes for name in self.trained)
            self.home.take("staging on the host", largest, "communication", OWNER)
            self.ledger.take("staging on the device", largest, "communication", OWNER)

    def share_of(self, name: str) -> float:
        return 1 / self.policy.shards

    def after(self, phase: Phase, call: int) -> None:
        unit = self.unit_of(call)
        if phase == "backward" and unit and self._pass_reduces:
            self._reduce(unit)

    def finish_backward(self) -> None:
        if not self._pass_reduces:
            return
        self._reduce(ROOT_UNIT)
        self.clock.wait(self._reduction_ends)
        self._record_all_reduce(self._bucket.empty())
        self.ledger.give("buckets")
        self.ledger.rename("reduced", "gradient sum")  # A later micro-batch's are added to the first's, and freed.

    def update(self) -> None:
        if self.policy.offloads:
            super().update()
        else:
            self.ledger.take("flat gradient", self._partition_bytes, "gradients", OWNER)
            self.ledger.give("gradient sum")
            super().update()
            self.ledger.give("flat gradient")

        full_bytes = self.bytes_of(self.trained)
        self.clock.send(self.offload_ms(self._partition_bytes))
        self.borrow_for_gloo(full_bytes)
        self.clock.wait(self.start_collective("all_gather", full_bytes))

    @property
    def _pass_reduces(self) -> bool:
        return self.is_last or not self.policy.reduces_once

    def _reduce(self, unit: str) -> None:
        """Plays the end of a unit's backward pass, at which all its gradients reach the engine."""
        names = self.units[unit]
        if self.records:
            # The buckets last until the end of the pass. One fills while the other is reduced.
            self.ledger.take("buckets", 2 * self._bucket.nbytes, "communication", OWNER)
            for name in names:
                if self.weights[name].trainable:
                    self._record_all_reduce(self._bucket.add(self.weights[name].nbytes))
                    self.ledger.give(("gradient", name))

        # Each gradient is copied into a bucket, and out of it again.
        nbytes = self.trained_bytes(names)
        self.traffic(2 * MOVES_OF_A_COPY * nbytes, launches=_LAUNCHES_A_GRADIENT * len(names))
        self.clock.send(self.offload_ms(nbytes / self.policy.shards))
        self.clock.wait(self._reduction_ends)  # The pass waits for a reduction only once it needs that bucket again.
        self._reduction_ends = self.start_collective("all_reduce", nbytes)

    def _record_all_reduce(self, nbytes: int) -> None:
        if not nbytes:
            return
        self.ledger.borrow(nbytes, "communication", OWNER)  # The engine reduces a copy of the bucket.
        if not self.policy.offloads and "reduced" not in self.ledger.live:
            self.ledger.take("reduced", self._bytes_of_weights_in_partition(), "gradients", OWNER)

    def _bytes_of_weights_in_partition(self) -> int:
        """The engine keeps the full gradient even of the weight that lies only partly in the partition."""
        nbytes = 0
        for name in reversed(self.trained):
            if nbytes >= self._partition_bytes:
                break
            nbytes += self.weights[name].nbytes
        return nbytes
