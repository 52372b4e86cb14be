"""The ways to spread a model over the mesh, each as it runs and as the estimator plays it."""

from importlib import import_module
from typing import NamedTuple

from optforge.parallel.backend import Backend, Setup
from optforge.parallel.simulated_rank import SimulatedRank
from optforge.parallel.simulated_sharding import DdpRank, FsdpRank, StageRank, Zero3Rank, ZeroRank
from optforge.recipe.recipe import Recipe


class Parallelism(NamedTuple):
    module: str  # imported on demand: FSDP2 and DeepSpeed each take seconds
    backend: str
    simulate: type[SimulatedRank]

    def apply(self, setup: Setup) -> Backend:
        return getattr(import_module(f"optforge.parallel.{self.module}"), self.backend)(setup)


def parallelism_of(recipe: Recipe) -> Parallelism:
    sharding = recipe.sharding
    if recipe.pipeline.is_on:
        return Parallelism("pipeline.stages", "PipelineBackend", StageRank)
    if sharding.zero_stage:
        return Parallelism("zero", "ZeroBackend", Zero3Rank if sharding.gathers_weights else ZeroRank)
    if sharding.uses_fsdp:
        return Parallelism("fsdp", "FsdpBackend", FsdpRank)
    if sharding.is_on or recipe.context_parallel > 1:
        return Parallelism("ddp", "DdpBackend", DdpRank)
    return Parallelism("backend", "Backend", SimulatedRank)
