"""The base of the simulated ranks that gather or reduce their weights in units."""

from optforge.estimate.ranks.rank import SimulatedRank


class UnitRank(SimulatedRank):
    """A rank that knows the policy's units. A subclass calls `make_units` from `place`."""

    def make_units(self) -> None:
        """Sets `units`, which has the names of each unit's weights by the name of its block."""
        can_be_unit = self.simulation.traced.can_be_unit
        never_sharded = self.simulation.traced.never_sharded
        blocks = {block: names for block, names in self.replay.blocks.items() if can_be_unit[block]}
        self.units = self.policy.units([name for name in self.weights if name not in never_sharded], blocks)

    def unit_of(self, call: int) -> str | None:
        """Returns the name of the block that this call runs, if that is a unit."""
        layer = self.replay.calls[call]
        return layer if layer in self.units else None
