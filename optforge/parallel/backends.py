"""Makes the back end that runs a recipe."""

from optforge.parallel.backend import Backend, Setup
from optforge.parallel.policy import BackendKind, backend_kind
from optforge.recipe.recipe import Recipe


def make_backend(recipe: Recipe, setup: Setup) -> Backend:
    """Makes the back end, and so distributes the model's weights.

    Each back end is imported only when it is needed, since FSDP2 and DeepSpeed each take seconds to import.
    """
    match backend_kind(recipe):
        case BackendKind.PIPELINE:
            from optforge.parallel.pipeline.stages import PipelineBackend

            return PipelineBackend(setup)
        case BackendKind.ZERO:
            from optforge.parallel.data.zero.backend import ZeroBackend

            return ZeroBackend(setup)
        case BackendKind.FSDP:
            from optforge.parallel.data.fsdp import FsdpBackend

            return FsdpBackend(setup)
        case BackendKind.DDP:
            from optforge.parallel.data.ddp import DdpBackend

            return DdpBackend(setup)
        case BackendKind.SINGLE:
            return Backend(setup)
