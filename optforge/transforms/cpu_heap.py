"""Keeps the memory that a step frees for the next step, as CUDA's caching allocator does.

glibc hands the top of its heap back to the system after each backward pass, and the next forward pass then takes a page
fault for every 4 KiB of its activations.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from optforge.transforms.patches import Patches

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names for its settings
_LARGEST_HEAP_BLOCK = 2**25  # as far as glibc raises this by itself, and then it trims at twice that
_NEVER = 2**31 - 1


def keep_freed_memory(patches: Patches) -> bool:
    if platform.libc_ver()[0] != "glibc":
        return False
    libc = ctypes.CDLL(None)

    @contextmanager
    def keeping() -> Iterator[None]:  # from the first step on, so that loading still gives its memory back
        libc.mallopt(_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
        libc.mallopt(_TRIM_THRESHOLD, _NEVER)
        yield

    patches.scopes.append(keeping)
    patches.callback(libc.mallopt, _TRIM_THRESHOLD, 2 * _LARGEST_HEAP_BLOCK)
    return True
