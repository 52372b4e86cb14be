"""What follows from a validation: whether its weights are the best so far, and whether the training should end.

The two are tracked apart. Any improvement makes a step the best, but only one of more than `early_stop.min_delta`
renews the patience.
"""

import math
from collections.abc import Mapping

from optforge.errors import RecipeError, suggest
from optforge.jobs.checkpointer import Progress
from optforge.recipe.settings import EarlyStopSettings


def note_if_best(settings: EarlyStopSettings, progress: Progress, validation: Mapping[str, float], step: int) -> bool:
    """Records `step` in `progress` if it has validated best so far, and returns whether it has.

    The best is judged by the metric of `early_stop` where that is on, and otherwise by the loss.
    """
    if settings.patience:
        _check_is_reported(settings.metric, validation)
        metric = settings.metric
        higher_is_better = settings.direction == "max"
    else:
        metric = "val_loss"
        higher_is_better = False

    if metric in progress.best_validation:
        best = progress.best_validation[metric]
    elif metric == "val_loss":
        best = progress.best_val_loss  # An older checkpoint has only this figure of its best step.
    else:
        best = -math.inf if higher_is_better else math.inf

    is_best = validation[metric] > best if higher_is_better else validation[metric] < best
    if is_best:
        progress.best_step = step
        progress.best_val_loss = validation["val_loss"]
        progress.best_validation = dict(validation)
    return is_best


def count_if_stale(settings: EarlyStopSettings, progress: Progress, validation: Mapping[str, float]) -> None:
    """Counts a validation against the patience, or renews that if the metric has improved. Call it once for each."""
    if settings.patience is None:
        return
    _check_is_reported(settings.metric, validation)
    value = validation[settings.metric]
    best = progress.best_metrics.get(settings.metric)
    if best is None:
        improvement = math.inf
    elif settings.direction == "max":
        improvement = value - best
    else:
        improvement = best - value

    if improvement > settings.min_delta:
        progress.best_metrics[settings.metric] = value
        progress.stale_evaluations = 0
    else:
        progress.stale_evaluations += 1


def reason_to_stop(settings: EarlyStopSettings, progress: Progress) -> str | None:
    """Returns why the training should end, or None while its patience lasts."""
    best = progress.best_metrics.get(settings.metric)
    if settings.patience is None or best is None or progress.stale_evaluations < settings.patience:
        return None
    return f"{settings.metric} has not improved on {best:.4f} in {progress.stale_evaluations} evaluation(s)"


def _check_is_reported(metric: str, validation: Mapping[str, float]) -> None:
    if metric not in validation:
        raise RecipeError(f"early_stop.metric={metric} is not reported. {suggest(metric, validation)}")
