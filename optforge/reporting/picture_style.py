"""What all pictures share: matplotlib's settings, the colours, and the unit of a memory axis."""

from typing import Any, NamedTuple

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A $ in a user's text is a dollar sign.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}
DPI = 110

BLUE = "#2a7f9e"
ORANGE = "#d9822b"
GREEN = "#5a9b4f"
RED = "#c0392b"

# A memory limit is drawn only up to this multiple of the largest value. Further off, it would squeeze the rest.
FURTHEST_LIMIT = 1.6


class MemoryUnit(NamedTuple):
    """The unit of a memory axis."""

    nbytes: int
    name: str


def memory_unit(largest_bytes: float) -> MemoryUnit:
    """Returns the unit for an axis that goes up to `largest_bytes`."""
    if largest_bytes > 2**31:
        return MemoryUnit(2**30, "GiB")
    return MemoryUnit(2**20, "MiB")
