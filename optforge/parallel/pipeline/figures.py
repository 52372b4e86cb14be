"""What the timings of a pipeline's steps come to."""

import statistics
from typing import Any

from optforge.parallel.pipeline.schedules import Timing
from optforge.parallel.pipeline.stages import PipelineBackend

Span = tuple[str, int, float, float]  # kind, micro-batch, start and end in ms


def pipeline_figures(backend: PipelineBackend, steps: int, step_time_ms: float) -> dict[str, Any]:
    """Medians over the last `steps`, for the first replica. Every rank calls it."""
    timings = list(backend.runner.timings)[-max(1, steps) :]
    own = [(sum(end - start for *_, start, end in _spans(t)), t.watch.spans_ms()[-1][1]) for t in timings]
    by_stage = backend.pipeline_group.gather((own, max(timing.most_in_flight for timing in timings)))
    busy = [statistics.median(busy for busy, _ in each) for each, _ in by_stage]
    bubbles = [
        1 - statistics.mean(busy for busy, _ in step) / max(whole for _, whole in step)
        for step in zip(*(each for each, _ in by_stage), strict=True)
    ]
    return {
        "stage_time_ms": busy,
        "bubble_ratio": statistics.median(bubbles),
        "ideal_bubble_ratio": backend.settings.ideal_bubble(timings[-1].micro_batches),
        "pipeline_efficiency": statistics.mean(busy) / step_time_ms,
        "stage_imbalance": max(busy) / statistics.mean(busy),
        "micro_batches": timings[-1].micro_batches,
        "in_flight": [most for _, most in by_stage],
        "sent_bytes": backend.runner.sent_bytes,
    }


def last_timeline(backend: PipelineBackend) -> list[list[Span]]:
    """By stage. Every rank calls it."""
    return backend.pipeline_group.gather(_spans(backend.runner.timings[-1]))


def _spans(timing: Timing) -> list[Span]:
    return [(*action, *span) for action, span in zip(timing.actions, timing.watch.spans_ms()[1:-1], strict=True)]
