"""Rounds the number of rows that a kernel gets."""

SIZES_AN_OCTAVE = 16


def rounded_up(count: int) -> int:
    """By 6% at most, so that kernels and compiled graphs meet few shapes."""
    return count + -count % (1 << max(0, count.bit_length() - SIZES_AN_OCTAVE.bit_length()))
