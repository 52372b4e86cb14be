"""Timing that does not make the host wait for a GPU until the times are read."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        self._laps: list[tuple[Any, Any]] = []

    def start(self) -> None:
        self._started = self._mark()

    def stop(self) -> None:
        self._laps.append((self._started, self._mark()))

    def has_finished(self) -> bool:
        """Whether reading would not wait."""
        return not self._cuda or self._laps[-1][1].query()

    def read_ms(self) -> list[float]:
        """The laps since the last reading."""
        laps, self._laps = self._laps, []
        if not self._cuda:
            return [(end - start) * 1e3 for start, end in laps]
        if laps:
            laps[-1][1].synchronize()
        return [start.elapsed_time(end) for start, end in laps]

    def spans_ms(self) -> list[tuple[float, float]]:
        """When each lap began and ended, from the start of the first."""
        origin = self._laps[0][0]
        if not self._cuda:
            return [((start - origin) * 1e3, (end - origin) * 1e3) for start, end in self._laps]
        self._laps[-1][1].synchronize()
        return [(origin.elapsed_time(start), origin.elapsed_time(end)) for start, end in self._laps]

    def _mark(self) -> Any:
        if not self._cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def time_ms(function: Callable[[], object], device: torch.device, repeats: int) -> list[float]:
    watch = Stopwatch(device)
    for _ in range(repeats):
        watch.start()
        function()
        watch.stop()
    return watch.read_ms()


def median_and_spread(values: Sequence[float]) -> tuple[float, float]:
    """The spread is the interquartile range."""
    if len(values) < 2:
        return values[0], 0.0
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return median, high - low
