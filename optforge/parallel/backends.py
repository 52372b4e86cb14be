"""Chooses the back end that runs a recipe."""

from optforge.parallel.backend import Backend, Setup
from optforge.recipe.recipe import Recipe


def make_backend(recipe: Recipe, setup: Setup) -> Backend:
    """Each back end is imported only when it is needed, since FSDP2 and DeepSpeed each take seconds to import."""
    if recipe.pipeline.is_on:
        from optforge.parallel.pipeline.stages import PipelineBackend

        return PipelineBackend(setup)
    if recipe.sharding.zero_stage:
        from optforge.parallel.data.zero.backend import ZeroBackend

        return ZeroBackend(setup)
    if recipe.sharding.uses_fsdp:
        from optforge.parallel.data.fsdp import FsdpBackend

        return FsdpBackend(setup)
    if recipe.uses_ddp:
        from optforge.parallel.data.ddp import DdpBackend

        return DdpBackend(setup)
    return Backend(setup)
