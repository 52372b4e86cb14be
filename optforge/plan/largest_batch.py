"""Finds the largest batch that fits without accumulation, for one GPU after another.

Each size that is tried takes a trace, so a good first guess saves most of the time. A recipe needs about the same
memory on every GPU. So the sizes that were tried for earlier GPUs give the guess for the next one with that recipe.
"""

from collections import defaultdict
from dataclasses import replace

from optforge.estimate.estimator import Estimator
from optforge.estimate.result import MARGIN
from optforge.estimate.size_search import largest_fitting
from optforge.plan.candidates import Candidate
from optforge.recipe.layout import Layout
from optforge.recipe.recipe import Recipe

_LARGEST_MICRO_BATCH = 4096
_BLOCKS_IN_TEMPORARIES = 2  # about, in units of what one block saves for the backward pass


class LargestBatches:
    """The searches for one workload. What they remember gives the first guess, and every answer is traced."""

    def __init__(self) -> None:
        # For a recipe and a number of ranks, this has the peak bytes of each size that was tried.
        self._peaks: dict[tuple[Recipe, int], dict[int, float]] = defaultdict(dict)

    def of(self, estimator: Estimator, best: Candidate) -> int | None:
        """Returns the largest global batch for this recipe, or None if it is not purely data parallel."""
        layout = Layout.of(best.recipe, best.ranks)
        if layout.data_ranks < best.ranks:
            return None
        unsplit = replace(best.recipe, micro_batch=None, memory_limit_gb=None)
        room_bytes = estimator.room_bytes(layout)
        peaks = self._peaks[unsplit, best.ranks]

        def excess(samples_per_rank: int) -> float:
            larger = estimator.with_batch(samples_per_rank * best.ranks)
            excess_bytes = larger.excess_bytes(larger.step(unsplit, best.ranks))
            peaks[samples_per_rank] = room_bytes + excess_bytes
            return excess_bytes

        guess, bytes_per_sample = _guess_from_peaks(peaks, room_bytes) or _guess_from_activations(estimator, best)
        workload = estimator.workload
        most = workload.batch_size if workload.options.split_fn else _LARGEST_MICRO_BATCH  # such a batch cannot grow
        return best.ranks * largest_fitting(excess, max(1, min(guess, most)), most, bytes_per_sample)


def _guess_from_peaks(peaks: dict[int, float], room_bytes: float) -> tuple[int, float] | None:
    """Returns the size that fills the room and the bytes of one sample, or None if the peaks show no growth."""
    if len(peaks) < 2:
        return None
    # The allocator's rounding blurs the growth between neighbouring sizes, so it is taken over all of them.
    smallest = min(peaks)
    largest = max(peaks)
    bytes_per_sample = (peaks[largest] - peaks[smallest]) / (largest - smallest)
    if bytes_per_sample <= 0:
        return None
    nearest = min(peaks, key=lambda size: abs(room_bytes - peaks[size]))
    further_samples = (room_bytes - peaks[nearest]) // bytes_per_sample
    return nearest + int(further_samples), bytes_per_sample


def _guess_from_activations(estimator: Estimator, best: Candidate) -> tuple[int, float]:
    """Returns the size whose activations fill the recipe's spare memory, and the bytes of one sample."""
    known = estimator.step(best.recipe, best.ranks)
    replay = (known.fullest or known.simulation.traced).replay
    saved_bytes = replay.saved_bytes
    bytes_per_sample = max(1, (sum(saved_bytes) + _BLOCKS_IN_TEMPORARIES * max(saved_bytes)) / known.samples)
    spare_bytes = (1 - MARGIN) * best.estimate.capacity_bytes - best.needed_bytes
    return known.samples + int(spare_bytes / bytes_per_sample), bytes_per_sample
