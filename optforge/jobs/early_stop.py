"""What follows from a validation: whether its weights are the best so far, and whether the training should end."""

import math
from collections.abc import Mapping

from optforge.errors import RecipeError, suggest
from optforge.jobs.checkpointer import Progress
from optforge.recipe.job import EarlyStopSettings


def note_if_best(settings: EarlyStopSettings, progress: Progress, validation: Mapping[str, float], step: int) -> bool:
    """The best is by the metric of early_stop where that is on, and otherwise by the loss."""
    name, sign = _ranking(settings, validation) if settings.patience else ("val_loss", 1)
    best = progress.best_validation.get(name, progress.best_val_loss if name == "val_loss" else sign * math.inf)
    if not sign * validation[name] < sign * best:
        return False
    progress.best_step = step
    progress.best_val_loss = validation["val_loss"]
    progress.best_validation = dict(validation)
    return True


def count_if_stale(settings: EarlyStopSettings, progress: Progress, validation: Mapping[str, float]) -> None:
    """Call it once for each evaluation."""
    if settings.patience is None:
        return
    name, sign = _ranking(settings, validation)
    best = progress.best_metrics.get(name)
    if best is None or sign * (best - validation[name]) > settings.min_delta:
        progress.best_metrics[name] = validation[name]
        progress.stale_evaluations = 0
    else:
        progress.stale_evaluations += 1


def reason_to_stop(settings: EarlyStopSettings, progress: Progress) -> str | None:
    best = progress.best_metrics.get(settings.metric)
    if settings.patience is None or best is None or progress.stale_evaluations < settings.patience:
        return None
    return f"{settings.metric} has not improved on {best:.4f} in {progress.stale_evaluations} evaluation(s)"


def _ranking(settings: EarlyStopSettings, validation: Mapping[str, float]) -> tuple[str, int]:
    """The metric, and the sign under which less of it is better."""
    if settings.metric not in validation:
        raise RecipeError(
            f"early_stop.metric={settings.metric} is not reported. {suggest(settings.metric, validation)}"
        )
    return settings.metric, -1 if settings.direction == "max" else 1
