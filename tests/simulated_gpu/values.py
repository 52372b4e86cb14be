"""Whether values are computed. Without them no memory is touched, so a model of any size steps in seconds.

Launches, waits and the allocator's figures are the same either way, unless the program branches on a value.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

are_computed = True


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
