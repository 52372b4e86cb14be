"""The sizes of the buffers that all of ZeRO's stages have."""

from optforge.estimate.ranks.rank import SimulatedRank
from optforge.parallel.policy import zero_bucket_elements

OWNER = "DeepSpeed"  # An estimate lists the engine's buffers under this name.


def partition_bytes(rank: SimulatedRank) -> int:
    """Returns the size of a partition, which is the rank's flat share of all trained weights or of their gradients."""
    return _full_gradient_bytes(rank) // rank.policy.shards


class Bucket:
    """The buffer into which the engine copies gradients as they arrive. It is reduced when the next does not fit."""

    def __init__(self, rank: SimulatedRank) -> None:
        elements = sum(rank.weights[name].numel for name in rank.trained)
        self.nbytes = zero_bucket_elements(elements) * _full_gradient_bytes(rank) // elements
        self._filled_bytes = 0

    def add(self, nbytes: int) -> int:
        """Adds a gradient, and returns the bytes that had to be reduced to make room for it."""
        reduced_bytes = self.empty() if self._filled_bytes + nbytes > self.nbytes else 0
        self._filled_bytes += nbytes
        return reduced_bytes

    def empty(self) -> int:
        """Empties the bucket, and returns the bytes that it held."""
        filled_bytes = self._filled_bytes
        self._filled_bytes = 0
        return filled_bytes


def _full_gradient_bytes(rank: SimulatedRank) -> int:
    return round(rank.bytes_of(rank.trained) * rank.gradient_widening)
