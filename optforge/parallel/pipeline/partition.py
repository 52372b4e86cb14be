"""Cuts a sequence into consecutive runs so that the largest run is as small as it can be.

For example, items of cost 3, 1, 1, 1 and 2 in two runs are best cut before the third item, into 4 and 4.
"""

import functools
import math
from collections.abc import Callable, Collection
from typing import NamedTuple

# The size of a run, from its place among the runs, its first item and the item after its last.
Measure = Callable[[int, int, int], float]


class Partition(NamedTuple):
    """The best partition.

    Attributes:
        largest: The measure of its largest run, or infinity if no partition is allowed.
        edges: 0, each cut, and the number of items.
    """

    largest: float
    edges: tuple[int, ...]


class _Candidate(NamedTuple):
    """A partition of the last items. Of two with the same largest run, the more even one compares as smaller."""

    largest: float
    sum_of_squares: float
    edges: tuple[int, ...]


def partition(items: int, runs: int, cuts: Collection[int], measure: Measure) -> Partition:
    """Finds the best partition by dynamic programming.

    Args:
        items: The length of the sequence.
        runs: The number of runs.
        cuts: The items at which a run may start.
        measure: Gives the size of a run, and infinity for one that is not allowed.
    """

    @functools.cache
    def best_from(run: int, first: int) -> _Candidate:
        if run == runs - 1:
            size = measure(run, first, items)
            return _Candidate(size, size**2, (first, items))

        best = _Candidate(math.inf, math.inf, (first, items))
        for cut in cuts:
            if first < cut < items:
                size = measure(run, first, cut)
                if size > best.largest:
                    continue
                rest = best_from(run + 1, cut)
                if rest.largest > best.largest:
                    continue
                candidate = _Candidate(max(size, rest.largest), size**2 + rest.sum_of_squares, (first, *rest.edges))
                best = min(best, candidate)
        return best

    found = best_from(0, 0)
    return Partition(found.largest, found.edges)
