"""Whether values are computed. Without them no memory is touched, so a model of any size steps in seconds.

Launches, waits and the allocator's figures are the same either way, unless the program branches on a value. So that the
ranks can still tell each other sizes and shapes, short tensors of integers are always filled, copied and exchanged.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_LONGEST_MESSAGE = 2**16

are_computed = True


def is_message(tensors: Any) -> bool:
    """Whether this tensor, or each one in a list, is a short one of integers."""
    if isinstance(tensors, list):
        return all(map(is_message, tensors))
    return not tensors.is_floating_point() and tensors.numel() <= _LONGEST_MESSAGE


def without_values() -> AbstractContextManager[None]:
    """Inside this, every CUDA tensor holds whatever its memory held before."""
    return _computing(False)


def with_values() -> AbstractContextManager[None]:
    """Turns the values on again inside `without_values`."""
    return _computing(True)


@contextmanager
def _computing(is_on: bool) -> Iterator[None]:
    global are_computed
    before = are_computed
    are_computed = is_on
    try:
        yield
    finally:
        are_computed = before
