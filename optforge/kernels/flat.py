"""Flat views of a weight and of what goes with it, for a kernel that treats each element alone."""

from torch import Tensor

from optforge.runtime.trees import local

_ALIGNMENT = 16  # Triton builds another kernel, with wider loads, for a size that this divides


def example_size(like: Tensor) -> int:
    """A small size that gets the same kernel as a flat tensor does."""
    return 2512 + bool(len(like) % _ALIGNMENT)


def flat_views(*tensors: Tensor) -> list[Tensor] | None:
    """Of this rank's parts, in the order of their memory. None unless all have the same layout, with no gaps."""
    parts = [local(tensor) for tensor in tensors]
    if not all(part.is_contiguous() for part in parts):  # a convolution's weight may have its channels last
        order = sorted(range(parts[0].ndim), key=parts[0].stride, reverse=True)
        parts = [part.permute(order) for part in parts]
    if not all(part.is_contiguous() for part in parts):
        return None
    return [part.view(-1) for part in parts]
