"""Cuts a sequence into runs so that the worst run is as good as it can be."""

import functools
import math
from collections.abc import Callable, Collection

Measure = Callable[[int, int, int], float]  # of a run: its place among the runs, its first item, and its end


def partition(items: int, runs: int, cuts: Collection[int], measure: Measure) -> tuple[float, tuple[int, ...]]:
    """The least that the largest measure can be, and the bounds of the runs: 0, each cut, and `items`.

    A run may start only at one of `cuts`. Infinity marks a run that is not allowed, and is returned if none is.
    """

    @functools.cache
    def best(run: int, first: int) -> tuple[float, float, tuple[int, ...]]:
        if run == runs - 1:
            own = measure(run, first, items)
            return own, own**2, (first, items)
        options: list[tuple[float, float, tuple[int, ...]]] = [(math.inf, math.inf, (first, items))]
        for cut in (cut for cut in cuts if first < cut < items):
            own, (worst, squares, bounds) = measure(run, first, cut), best(run + 1, cut)
            options.append((max(own, worst), own**2 + squares, (first, *bounds)))  # of equals, the more even
        return min(options)

    worst, _, bounds = best(0, 0)
    return worst, bounds
