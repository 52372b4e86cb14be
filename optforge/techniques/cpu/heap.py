"""Keeps the memory that a step frees for the next step, as CUDA's caching allocator does.

glibc hands large blocks and the top of its heap back to the system when they are freed, and the next step then takes a
page fault for every 4 KiB of them.
"""

import ctypes
import mmap
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from optforge.techniques.patches import Patches

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # mallopt's names for its settings
_LARGEST_HEAP_BLOCK = 2**25  # as far as glibc raises this by itself, and then it trims at twice that
_AFTERWARDS = {_MMAP_THRESHOLD: _LARGEST_HEAP_BLOCK, _TRIM_THRESHOLD: 2 * _LARGEST_HEAP_BLOCK, _MMAP_MAX: 65536}
_NEVER = -1
_MADV_COLLAPSE = 25


def keep_freed_memory(patches: Patches) -> bool:
    if not _has_glibc():
        return False
    libc = ctypes.CDLL(None)

    @contextmanager
    def keeping() -> Iterator[None]:  # from the first step on, so that loading still gives its memory back
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, _NEVER)
        yield

    patches.scopes.append(keeping)
    for setting, value in _AFTERWARDS.items():
        patches.callback(libc.mallopt, setting, value)
    return True


def return_freed_memory() -> None:
    """Also the holes between live blocks, which glibc does not give back by itself."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def use_huge_pages(address: int, size: int) -> None:
    """A hint, for memory that is read from end to end again and again. A kernel without huge pages ignores it."""
    if _has_glibc():
        skipped = -address % mmap.PAGESIZE
        whole_pages = max(0, size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(address + skipped), ctypes.c_size_t(whole_pages), _MADV_COLLAPSE)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
