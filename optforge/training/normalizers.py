"""Builds the loss normalizer of a run."""

from optforge.batches.micro_batches import Splitter
from optforge.losses.normalizer import LossNormalizer
from optforge.runtime.world import World


def make_normalizer(world: World, splitter: Splitter, in_half: bool) -> LossNormalizer:
    """Returns the normalizer for `splitter.loss_fn` over the ranks of `world`."""
    return LossNormalizer(world, splitter, in_half)
