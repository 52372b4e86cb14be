"""The sizes of a call of varlen attention, from which operator_costs.py counts its work.

A trace has no values, and so no cu_seqlens. Every record is taken to be as long as the longest, which is true of the
full rows that an estimate traces.
"""

from typing import NamedTuple

from optforge.runtime import private
from optforge.tracing.operators import Op

# The kernel whose measured speed stands for each operator. The tiles of optforge's own run one of torch's.
_KERNELS = {
    "_flash_attention_forward": "flash",
    "_flash_attention_backward": "flash",
    "_efficient_attention_forward": "efficient",
    "_efficient_attention_backward": "efficient",
    "efficient_attention_backward": "efficient",
    "record_attention": "efficient",
    "record_attention_backward": "efficient",
}


class VarlenSizes(NamedTuple):
    """What the work of one call depends on."""

    kernel: str
    record_length: int
    keys_per_query: float  # the average number that a query sees


def varlen_sizes(op: Op) -> VarlenSizes | None:
    """Returns the sizes of a call of varlen attention, forward or backward, and None for any other operator."""
    if op.base not in _KERNELS:
        return None
    arguments = private.named_arguments(op.operator, op.args, dict(op.kwargs))
    length = arguments.get("max_q") or arguments.get("max_seqlen_q") or arguments.get("max_seqlen")
    if length is None:  # The memory-efficient kernel has been given rows, and no cu_seqlens.
        length = arguments["query"].shape[1]

    window = arguments.get("window") or arguments.get("window_size") or length
    if (arguments.get("window_size_left") or -1) >= 0:
        window = arguments["window_size_left"] + 1
    window = min(window, length)
    # The first `window` queries see half a window on average, and the others a full one.
    return VarlenSizes(_KERNELS[op.base], length, window - window**2 / (2 * length))


def grows_with_square(op: Op) -> bool:
    """Returns whether this is attention whose work grows with the square of a record's length, for want of a window."""
    sizes = varlen_sizes(op)
    if sizes is None:
        return op.base.startswith("_scaled_dot_product")
    return sizes.keys_per_query == sizes.record_length / 2
