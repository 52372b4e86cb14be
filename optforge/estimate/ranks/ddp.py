"""A rank under DDP, which reduces its gradients in buckets during the last micro-batch's backward pass."""

from collections.abc import Hashable

from optforge.estimate.ranks.rank import MOVES_OF_A_COPY
from optforge.estimate.ranks.units import UnitRank
from optforge.parallel.policy import ROOT_UNIT
from optforge.tracing.trace import Phase


class DdpRank(UnitRank):
    """Holds buckets as large as all its gradients. They are played as filling one block at a time."""

    def place(self) -> None:
        super().place()
        self.make_units()
        self._unsent_bytes = 0
        for unit, names in self.units.items():
            self.ledger.take(("bucket", unit), self.trained_bytes(names), "communication", "DDP's buckets")

    def on_gradient(self, key: Hashable, name: str) -> None:
        super().on_gradient(key, name)
        if self.is_last:  # The gradient becomes a view of its bucket.
            self.ledger.give(("gradient", name))

    def after(self, phase: Phase, call: int) -> None:
        unit = self.unit_of(call)
        if phase == "backward" and self.is_last and unit:
            self._copy_to_buckets(unit)
            if self._unsent_bytes >= self.policy.ddp_bucket_bytes:
                self._reduce()

    def finish_backward(self) -> None:
        if self.is_last:
            self._copy_to_buckets(ROOT_UNIT)
            self._reduce()

    def _copy_to_buckets(self, unit: str) -> None:
        names = self.units[unit]
        nbytes = self.trained_bytes(names)
        self.traffic(MOVES_OF_A_COPY * nbytes, launches=len(names))
        self._unsent_bytes += nbytes

    def _reduce(self) -> None:
        self.start_collective("all_reduce", self._unsent_bytes * self.recipe.sharding.sent_share)
        self._unsent_bytes = 0
