"""Chooses the simulated rank that plays a recipe, as parallel/backends.py chooses the back end that runs it."""

from optforge.estimate.ranks.ddp import DdpRank
from optforge.estimate.ranks.fsdp import FsdpRank
from optforge.estimate.ranks.rank import SimulatedRank
from optforge.estimate.ranks.stage import StageRank
from optforge.estimate.ranks.zero import ZeroRank
from optforge.estimate.ranks.zero3 import Zero3Rank
from optforge.parallel.policy import BackendKind, backend_kind
from optforge.recipe.recipe import Recipe


def simulated_rank_class(recipe: Recipe) -> type[SimulatedRank]:
    """Returns the class of the simulated rank for the recipe's back end."""
    match backend_kind(recipe):
        case BackendKind.PIPELINE:
            return StageRank
        case BackendKind.ZERO:
            return Zero3Rank if recipe.sharding.gathers_weights else ZeroRank
        case BackendKind.FSDP:
            return FsdpRank
        case BackendKind.DDP:
            return DdpRank
        case BackendKind.SINGLE:
            return SimulatedRank
