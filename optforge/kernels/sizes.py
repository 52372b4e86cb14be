"""Rounds the number of rows that a kernel gets, so that kernels and compiled graphs meet few shapes."""

SIZES_AN_OCTAVE = 16


def rounded_up(count: int) -> int:
    """Rounds `count` up by 6% at most, to one of 16 sizes between two powers of two.

    From 1,024 to 2,048 the sizes are the multiples of 64, so 1,100 becomes 1,152. A count up to 32 stays as it is.
    """
    dropped_bits = max(0, count.bit_length() - SIZES_AN_OCTAVE.bit_length())
    step = 2**dropped_bits
    return count + -count % step
