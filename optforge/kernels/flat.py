"""Flat views of a weight and of what goes with it, for a kernel that treats each element alone."""

from torch import Tensor

from optforge.runtime.trees import local

_ALIGNMENT = 16  # Triton builds another kernel, with wider loads, for a size that this divides.
_ALIGNED_EXAMPLE = 157 * _ALIGNMENT  # It takes more than one of a kernel's programs, and does not fill the last.


def example_size(like: Tensor) -> int:
    """Returns a small size for which Triton builds the same kernel as for the flat tensor `like`."""
    is_aligned = len(like) % _ALIGNMENT == 0
    return _ALIGNED_EXAMPLE if is_aligned else _ALIGNED_EXAMPLE + 1


def flat_views(*tensors: Tensor) -> list[Tensor] | None:
    """Returns flat views of this rank's parts, in memory order, if all have the same layout with no gaps."""
    parts = [local(tensor) for tensor in tensors]
    if not all(part.is_contiguous() for part in parts):  # A convolution's weight may have its channels last.
        order = sorted(range(parts[0].ndim), key=parts[0].stride, reverse=True)
        parts = [part.permute(order) for part in parts]
    if not all(part.is_contiguous() for part in parts):
        return None
    return [part.view(-1) for part in parts]
