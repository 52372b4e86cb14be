"""The numbers on which a Triton kernel and its reference have to agree. Each reference's file explains its format."""

# Of dequantize.py.
BLOCK = 64
# From QLoRA (Dettmers et al., 2023): quantiles of a normal distribution.
NF4_LEVELS = (
    *(-1.0, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0.0),
    *(0.0796, 0.1609, 0.2461, 0.3379, 0.4407, 0.5626, 0.7230, 1.0),
)

# Of adamw_8bit.py.
ROOTS_AN_OCTAVE = 12
MIDDLE_OCTAVE = -9  # so roots run from 5e-10 to 4,900, in steps of 6%
RATIO_LEVELS = 63  # spaced by their squares
LARGEST_RATIO = 4

# Of adamw_stochastic.py: odd numbers with well-mixed bits, which fit an int32. Products wrap around.
FIRST_MULTIPLIER = 0x7FEB352D
SECOND_MULTIPLIER = 0x45D9F3B3

# Of rotary.py: where the two members of pair j lie, among `pairs` pairs.
HALVES = 0  # at j and at pairs + j
ADJACENT = 1  # at 2j and at 2j + 1
SHARED = 2  # both at j; only a table is laid out so


def blocks_in(columns: int) -> int:
    return -(-columns // BLOCK)
