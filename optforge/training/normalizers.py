"""Builds a loss normalizer, and connects it to the inference of counts without importing that yet."""

from collections.abc import Callable

from optforge.batches.micro_batches import Splitter
from optforge.losses.interface import CountInference, LossReport
from optforge.losses.normalizer import LossNormalizer
from optforge.runtime.world import World


def make_normalizer(
    world: World, splitter: Splitter, in_half: bool, before_collectives: Callable[[], None] | None = None
) -> LossNormalizer:
    """Returns the normalizer for `splitter.loss_fn`.

    Args:
        world: The data-parallel ranks.
        splitter: It has the loss function and the count function.
        in_half: Whether the model computes in bf16 or fp16.
        before_collectives: See `LossNormalizer`.
    """

    def make_inference(report: LossReport) -> CountInference:
        # This is the only import of losses/infer/ from outside. A run whose counts are stated never reaches it.
        from optforge.losses.infer.inference import GraphInference

        return GraphInference(world, splitter, in_half, report)

    return LossNormalizer(world, splitter, make_inference, before_collectives)
