"""The memory of a rank under FSDP2.

These are the buffers of one unit, by their keys in the ledger:

    ("all-gather", unit)       the flat output of the all-gather, from which the weights are copied
    ("full", name)             a gathered weight
    ("full gradient", name)    its gradient
    ("sum", name)              the fp32 sum of its gradients, while those wait for the last micro-batch
    "reduce-scatter"           the flat input of the reduction, which lasts until the next unit's begins
    ("gradient shard", unit)   the output of the reduction
"""

from collections.abc import Hashable

from optforge.estimate.ranks.gathering import GatheringRank
from optforge.parallel.policy import ROOT_UNIT
from optforge.tracing.trace import Phase


class FsdpRank(GatheringRank):
    """A rank under sharding=grad_op, full, hybrid or offload."""

    def place(self) -> None:
        super().place()
        self._last_gathered = ROOT_UNIT

    def record_prefetch(self, unit: str) -> None:
        if self.policy.shards > 1 and ("all-gather", unit) not in self.ledger.live:
            nbytes = self.bytes_of(self.units[unit])
            self.ledger.take(("all-gather", unit), nbytes, "communication", "all-gather", stream="gather")
            self.borrow_for_gloo(nbytes)

    def record_unshard(self, unit: str, phase: Phase) -> None:
        self.record_prefetch(unit)  # It does nothing if the unit has been prefetched.
        for name in self.units[unit]:
            self.ledger.take(("full", name), self.weights[name].nbytes, "parameters", name)
        if phase == "backward":
            self.ledger.give(("all-gather", unit))
        elif unit != ROOT_UNIT:  # In the forward pass, a buffer stays until the next unit's has been copied out.
            self.ledger.give(("all-gather", self._last_gathered))
        self._last_gathered = unit

    def after(self, phase: Phase, call: int) -> None:
        super().after(phase, call)
        if phase == "forward" and self.is_loss(call):
            self.ledger.give(("all-gather", self._last_gathered))

    def on_gradient(self, key: Hashable, name: str) -> None:
        self.ledger.rename(key, ("full gradient", name))

    def record_reduction(self, unit: str, names: list[str]) -> None:
        ledger = self.ledger
        self.record_reshard(unit)
        nbytes = self.reduced_bytes(names)
        ledger.give("reduce-scatter")
        ledger.take("reduce-scatter", nbytes, "communication", "reduce-scatter")
        for name in names:
            ledger.give(("full gradient", name))
            ledger.give(("sum", name))

        shard_bytes = self.shard_bytes(names)
        ledger.take("reduced", shard_bytes, "gradients", unit or "the rest", stream="reduce")
        self.borrow_for_gloo(nbytes)
        if self.offloads:
            ledger.give("reduced")
            self.host.take(("gradient shard", unit), shard_bytes, "gradients")
        else:  # From the second micro-batch on, it is added to the shard that is there, and freed.
            ledger.rename("reduced", ("gradient shard", unit))

    def finish_backward(self) -> None:
        super().finish_backward()
        self.ledger.give("reduce-scatter")

    def update(self) -> None:
        super().update()
        for unit in self.units:
            self.home.give(("gradient shard", unit))
