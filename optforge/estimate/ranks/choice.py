"""Chooses the simulated rank that plays a recipe, as parallel/backends.py chooses the back end that runs it."""

from optforge.estimate.ranks.rank import SimulatedRank
from optforge.estimate.ranks.sharded import DdpRank, FsdpRank, StageRank, Zero3Rank, ZeroRank
from optforge.recipe.recipe import Recipe


def simulated_rank_class(recipe: Recipe) -> type[SimulatedRank]:
    if recipe.pipeline.is_on:
        return StageRank
    if recipe.sharding.zero_stage:
        return Zero3Rank if recipe.sharding.gathers_weights else ZeroRank
    if recipe.sharding.uses_fsdp:
        return FsdpRank
    if recipe.uses_ddp:
        return DdpRank
    return SimulatedRank
