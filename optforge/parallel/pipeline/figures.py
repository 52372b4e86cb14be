"""Turns the timings of a pipeline's steps into the figures that a job reports."""

import math
import statistics
from typing import Any, NamedTuple

from optforge.parallel.pipeline.schedules import Timing
from optforge.parallel.pipeline.stages import PipelineBackend


class Span(NamedTuple):
    """One action of a stage, with its times since the start of the step."""

    kind: str
    micro_batch: int
    start_ms: float
    end_ms: float


class _StageStep(NamedTuple):
    """One step of one stage."""

    busy_ms: float
    total_ms: float
    most_in_flight: int


def pipeline_figures(backend: PipelineBackend, steps: int, step_time_ms: float) -> dict[str, Any]:
    """Returns the medians over the last `steps` for this rank's pipeline. Every rank has to call it."""
    timings = list(backend.runner.timings)[-max(1, steps) :]
    steps_by_stage: list[list[_StageStep]] = backend.mesh.pipeline_group.gather([_summary(each) for each in timings])

    busy_ms = [statistics.median(step.busy_ms for step in stage) for stage in steps_by_stage]
    bubbles = []
    for stages in zip(*steps_by_stage, strict=True):
        mean_busy_ms = statistics.mean(stage.busy_ms for stage in stages)
        bubbles.append(1 - mean_busy_ms / max(stage.total_ms for stage in stages))

    # A clock that is too coarse for the passes gives no times to compare, which must not fail a finished training.
    imbalance = max(busy_ms) / statistics.mean(busy_ms) if any(busy_ms) else math.nan
    micro_batches = timings[-1].micro_batches
    return {
        "stage_time_ms": busy_ms,
        "bubble_ratio": statistics.median(bubbles),
        "ideal_bubble_ratio": backend.settings.ideal_bubble(micro_batches),
        "pipeline_efficiency": statistics.mean(busy_ms) / step_time_ms,
        "stage_imbalance": imbalance,
        "micro_batches": micro_batches,
        "in_flight": [max(step.most_in_flight for step in stage) for stage in steps_by_stage],
        "sent_bytes": backend.runner.sent_bytes,
    }


def last_timeline(backend: PipelineBackend) -> list[list[Span]]:
    """Returns the actions of each stage in the last step. Every rank has to call it."""
    return backend.mesh.pipeline_group.gather(_spans(backend.runner.timings[-1]))


def _summary(timing: Timing) -> _StageStep:
    busy_ms = sum(span.end_ms - span.start_ms for span in _spans(timing))
    _, end_of_step_ms = timing.watch.spans_ms()[-1]
    return _StageStep(busy_ms, end_of_step_ms, timing.most_in_flight)


def _spans(timing: Timing) -> list[Span]:
    laps = timing.watch.spans_ms()[1:-1]  # The first and the last only mark the step.
    return [
        Span(action.kind, action.micro_batch, start_ms, end_ms)
        for action, (start_ms, end_ms) in zip(timing.actions, laps, strict=True)
    ]
