"""Finds the largest size that fits, in few tries, since each try may be a trace."""

import math
from collections.abc import Callable

_MOST_GROWTH = 8  # from one try to the next
_TRIES_PER_BISECTION = 4


def largest_fitting(excess: Callable[[int], float], first: int, most: int, slope: float = 0) -> int:
    """Returns the largest size up to `most` whose excess is not positive, or 0 if there is none.

    Memory grows with the size, and nearly in a line. So each guess is where the line through the last two tries crosses
    zero. Every few guesses it bisects, which bounds the tries where the growth is far from a line.

    Args:
        excess: Gives the bytes by which a size is too large. It must not fall as the size grows.
        first: The size to try first.
        most: The largest size of interest.
        slope: About how many bytes each further unit of size takes, until two tries show it. 0 if that is not known.
    """
    largest_that_fits = 0
    smallest_too_large = most + 1
    previous: tuple[int, float] | None = None
    size = first
    tries = 0
    while smallest_too_large - largest_that_fits > 1:
        over = excess(size)
        tries += 1
        if over <= 0:
            largest_that_fits = size
        else:
            smallest_too_large = size

        growth = slope
        if previous is not None:
            previous_size, previous_over = previous
            measured = (over - previous_over) / (size - previous_size)
            if measured > 0:  # The allocator's rounding can hide the growth between two neighbouring sizes.
                growth = measured
        # While no size has been too large, the middle is far off, so the line gets more tries.
        tries_per_bisection = _TRIES_PER_BISECTION if smallest_too_large <= most else 2 * _TRIES_PER_BISECTION
        if growth > 0 and tries % tries_per_bisection != 0:
            guess = math.floor(size - over / growth)
        else:
            guess = (largest_that_fits + smallest_too_large) // 2
        previous = (size, over)
        size = max(largest_that_fits + 1, min(guess, smallest_too_large - 1, _MOST_GROWTH * size))
    return largest_that_fits
