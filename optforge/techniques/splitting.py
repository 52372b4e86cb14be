"""Readies a model for a pipeline, which traces a weightless copy of it to learn where it can be split into stages."""

from optforge.runtime.devices import machine_of
from optforge.techniques.huggingface import drop_generation_cache
from optforge.techniques.technique import Technique, Transformed
from optforge.tracing.layers import Skeleton


def _keep_skeleton(target: Transformed) -> None:
    if target.recipe.pipeline.is_on and target.optimizer is not None:
        drop_generation_cache(target.model, target.patches)
        target.skeleton = Skeleton(target.model, target.dtypes.casts, machine_of(target.device))


SPLITTING = Technique("pipeline", _keep_skeleton)
