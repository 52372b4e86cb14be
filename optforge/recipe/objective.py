"""The metrics by which jobs are ranked."""

import math
from collections.abc import Mapping
from typing import Any

from optforge.errors import RecipeError, suggest

_BY_BATCH = ("train_tokens_per_s", "decode_tokens_per_s")
_MAXIMISED = ("tokens_per_s", "real_tokens_per_s", "samples_per_s", "mfu", "val_accuracy", *_BY_BATCH)
_MINIMISED = ("step_time_ms", "forward_latency_ms", "warmup_s", "loss", "val_loss")
_MINIMISED += ("peak_memory_bytes", "peak_reserved_bytes", "peak_rss_bytes")  # type: ignore[assignment]


def direction(objective: str) -> str:
    name, _, batch = str(objective).partition(".")
    if name not in (*_MAXIMISED, *_MINIMISED) or (batch and name not in _BY_BATCH):
        raise RecipeError(f"Unknown option objective={objective}. {suggest(name, (*_MAXIMISED, *_MINIMISED))}")
    if name in _BY_BATCH and not batch.isdigit():
        raise RecipeError(f"objective={name} needs a batch size of task=bench, as in objective={name}.12.")
    return "maximize" if name in _MAXIMISED else "minimize"


def figure(metrics: Any, name: str) -> float | None:
    """The finite number under a dotted name, if there is one."""
    for key in name.split("."):
        metrics = metrics.get(key) if isinstance(metrics, Mapping) else None
    return float(metrics) if type(metrics) in (int, float) and math.isfinite(metrics) else None


def objective_of(results: Mapping[str, Any], objective: str) -> float:
    """A job with no figure gets the worst there is, which teaches a sweeper to avoid it."""
    value = figure(results.get("metrics"), objective) if results["status"] == "ok" else None
    return (-math.inf if direction(objective) == "maximize" else math.inf) if value is None else value


def speed_metric(metrics: Any) -> str:
    """Real tokens where there is padding."""
    real = figure(metrics, "real_tokens_per_s")
    return "tokens_per_s" if real in (None, figure(metrics, "tokens_per_s")) else "real_tokens_per_s"
