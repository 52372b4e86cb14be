"""The numbers on which a Triton kernel and its reference have to agree. Each reference's file explains its format."""

# These are for dequantize.py.
BLOCK = 64  # This many values of a row share one scale.
# These are the quantiles of a normal distribution from QLoRA (Dettmers et al., 2023).
NF4_LEVELS = (
    -1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0.0,
    0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1.0,
)  # fmt: skip

# These are for adamw_8bit.py. The roots run from 5e-10 to 4,900, in steps of 6%.
ROOTS_AN_OCTAVE = 12
MIDDLE_OCTAVE = -9
RATIO_LEVELS = 63  # The levels of each sign are spaced by their squares.
LARGEST_RATIO = 4

# These are for adamw_stochastic.py's hash. They are odd, have well-mixed bits and fit an int32. Products wrap around.
FIRST_MULTIPLIER = 0x7FEB352D
SECOND_MULTIPLIER = 0x45D9F3B3

# These are for rotary.py. They say where the two members of pair j lie, among `pairs` pairs.
HALVES = 0  # They lie at j and at pairs + j.
ADJACENT = 1  # They lie at 2j and at 2j + 1.
SHARED = 2  # Both lie at j. Only a table is laid out so.


def blocks_in(columns: int) -> int:
    """Returns how many scales a quantized row has. Its last block may be partly padding."""
    return (columns + BLOCK - 1) // BLOCK
