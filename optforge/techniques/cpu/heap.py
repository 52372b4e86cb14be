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

# The numbers of mallopt's settings, from glibc's malloc.h.
_TRIM_THRESHOLD = -1  # How much free memory at the top of the heap is kept.
_MMAP_THRESHOLD = -3  # The size from which a block gets a mapping of its own, which is given back when it is freed.
_MMAP_MAX = -4  # How many such mappings there may be.
_NEVER_TRIM = -1

# mallopt cannot read a setting, so these are restored after a run. They are where glibc's own tuning ends up.
_LARGEST_HEAP_BLOCK = 2**25
_USUAL_SETTINGS = {_MMAP_THRESHOLD: _LARGEST_HEAP_BLOCK, _TRIM_THRESHOLD: 2 * _LARGEST_HEAP_BLOCK, _MMAP_MAX: 65536}

_MADV_COLLAPSE = 25  # madvise's request to move a range to huge pages at once.


def keep_freed_memory(patches: Patches) -> bool:
    """Makes glibc keep freed memory until `patches` is closed. Returns False if the C library is another one.

    It takes effect with the first step, so that loading a model still gives its memory back.
    """
    if not _has_glibc():
        return False
    libc = ctypes.CDLL(None)

    @contextmanager
    def keeping() -> Iterator[None]:
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, _NEVER_TRIM)
        yield  # The settings stay on between steps, since that is when the memory has to be kept.

    patches.scopes.append(keeping)
    for setting, value in _USUAL_SETTINGS.items():
        patches.callback(libc.mallopt, setting, value)
    return True


def return_freed_memory() -> None:
    """Gives freed memory back to the system, also the holes between live blocks, which glibc keeps by itself."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def use_huge_pages(address: int, size: int) -> None:
    """Asks for huge pages for memory that is read from end to end again and again. The system may ignore it."""
    if not _has_glibc():
        return
    # madvise takes only complete pages.
    bytes_before_a_page = -address % mmap.PAGESIZE
    pages = max(0, size - bytes_before_a_page) // mmap.PAGESIZE
    start = ctypes.c_void_p(address + bytes_before_a_page)
    ctypes.CDLL(None).madvise(start, ctypes.c_size_t(pages * mmap.PAGESIZE), _MADV_COLLAPSE)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
