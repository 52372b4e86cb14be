"""early_stop: ends a training whose validation metric no longer improves."""

from collections.abc import Mapping

from optforge.errors import RecipeError, suggest
from optforge.jobs.checkpointer import Progress
from optforge.recipe.job import EarlyStopSettings


def reason_to_stop(settings: EarlyStopSettings, progress: Progress, validation: Mapping[str, float]) -> str | None:
    """Call it once for each evaluation."""
    if settings.patience is None:
        return None
    name = settings.metric
    if name not in validation:
        raise RecipeError(f"early_stop.metric={name} is not reported. {suggest(name, validation)}")
    sign = -1 if settings.mode == "max" or (settings.mode is None and "accuracy" in name) else 1
    best = progress.best_metrics.get(name)
    if best is None or sign * (best - validation[name]) > settings.min_delta:
        progress.best_metrics[name], progress.stale_evaluations = validation[name], 0
        return None
    progress.stale_evaluations += 1
    if progress.stale_evaluations < settings.patience:
        return None
    return f"{name} has not improved on {best:.4f} in {progress.stale_evaluations} evaluation(s)"
