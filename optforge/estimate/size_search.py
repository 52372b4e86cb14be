"""Finds the largest size that fits, in few tries, since each is a trace."""

from collections.abc import Callable

_MOST_GROWTH = 8


def largest_fitting(excess: Callable[[int], float], first: int, most: int) -> int:
    """The largest size up to `most` with no excess, or 0. The excess grows with the size, mostly in a line."""
    low, high = 0, most + 1
    tried: list[tuple[int, float]] = []
    size = first
    while high - low > 1:
        tried.append((size, excess(size)))
        low, high = (size, high) if tried[-1][1] <= 0 else (low, size)
        guess = float((low + high) // 2)
        # A halving now and then bounds the tries.
        if len(tried) > 1 and len(tried) % 4 and tried[-1][1] != tried[-2][1]:
            (other, other_excess), (_, own) = tried[-2:]
            guess = size - own * (size - other) / (own - other_excess)
        size = max(low + 1, min(int(guess), high - 1, _MOST_GROWTH * size))
    return low
