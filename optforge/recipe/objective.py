"""The metrics by which the jobs of a sweep or a comparison can be ranked, and how to read them from results."""

import math
from collections.abc import Mapping
from typing import Any

from optforge.errors import RecipeError, suggest

# task=bench reports these for each batch size, and an objective names one of them: `train_tokens_per_s.12`.
_BY_BATCH = ("train_tokens_per_s", "train_real_tokens_per_s", "decode_tokens_per_s")
_MAXIMISED = ("tokens_per_s", "real_tokens_per_s", "samples_per_s", "mfu", "val_accuracy", *_BY_BATCH)
_MINIMISED = (
    "step_time_ms",
    "forward_latency_ms",
    "warmup_s",
    "loss",
    "val_loss",
    "peak_memory_bytes",
    "peak_reserved_bytes",
    "peak_rss_bytes",
)
_OBJECTIVES = (*_MAXIMISED, *_MINIMISED)


def direction(objective: str) -> str:
    """Returns "maximize" or "minimize", as Optuna spells them, and refuses an objective that is not known."""
    name, _, batch = str(objective).partition(".")
    if name not in _OBJECTIVES or (batch and name not in _BY_BATCH):
        raise RecipeError(f"Unknown option objective={objective}. {suggest(name, _OBJECTIVES)}")
    if name in _BY_BATCH and not batch.isdigit():
        raise RecipeError(f"objective={name} needs a batch size of task=bench, as in objective={name}.12.")
    return "maximize" if name in _MAXIMISED else "minimize"


def figure(metrics: Any, name: str) -> float | None:
    """Returns the finite number under a dotted name such as "spread.tokens_per_s", or None if there is none.

    `metrics` may come from a damaged results.json, so it can be anything.
    """
    value = metrics
    for key in name.split("."):
        if not isinstance(value, Mapping):
            return None
        value = value.get(key)
    if type(value) in (int, float) and math.isfinite(value):
        return float(value)
    return None


def objective_of(results: Mapping[str, Any], objective: str) -> float:
    """Returns the number that a job hands to Hydra's sweeper.

    A job that failed, or lacks the metric, gets the worst number there is, which teaches the sweeper to avoid it.
    """
    if results["status"] == "ok":
        value = figure(results.get("metrics"), objective)
        if value is not None:
            return value
    return -math.inf if direction(objective) == "maximize" else math.inf


def speed_metric(metrics: Any) -> str:
    """Returns the name of the speed to show: that of real tokens if the batches had padding, and else that of all."""
    real_speed = figure(metrics, "real_tokens_per_s")
    if real_speed is None or real_speed == figure(metrics, "tokens_per_s"):
        return "tokens_per_s"
    return "real_tokens_per_s"
