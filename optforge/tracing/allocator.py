"""Models of CUDA's caching allocator: as torch configures it by default, and with expandable segments.

Torch does not ask the driver for each tensor. It reserves large segments, cuts blocks out of them, and keeps freed
blocks for later. So a GPU runs out when the *reserved* bytes reach its capacity, and they exceed the *active* bytes.

For example, a tensor of 5 MiB reserves a segment of 20 MiB, and one of 6 MiB is then cut from the same segment. Once
both are freed, the pieces merge, and 19 MiB fit again. A tensor of 21 MiB needs a new segment.

With `PYTORCH_ALLOC_CONF=expandable_segments:True` there is one endless segment instead, into which the driver maps
pages of 20 MiB as they are needed. All free neighbours merge, so the tensor of 21 MiB adds one page, and not 22 MiB.
"""

import bisect
import math
from collections import defaultdict
from dataclasses import dataclass, field

_MIB = 2**20
_BLOCK_MULTIPLE = 512
_LARGEST_SMALL_BLOCK = _MIB
_SEGMENT_FOR_SMALL_BLOCKS = 2 * _MIB
_SEGMENT_FOR_MEDIUM_BLOCKS = 20 * _MIB
_SMALLEST_BLOCK_WITH_OWN_SEGMENT = 10 * _MIB
_SEGMENT_MULTIPLE = 2 * _MIB
_ENDLESS = 2**60

# Free blocks as (size, address, block), sorted, so that bisection finds the smallest one that is large enough.
Pool = list[tuple[int, int, "Block"]]


@dataclass(slots=True, eq=False)
class Block:
    """A piece of a segment, linked to its neighbours in that segment."""

    address: int
    size: int
    pool: Pool = field(repr=False)  # where it goes when it is freed
    before: "Block | None" = None
    after: "Block | None" = None
    in_use: bool = False


class CachingAllocator:
    """Counts the bytes that torch's allocator would hand out and reserve.

    Attributes:
        capacity: The bytes that it may reserve before it has to give its unused segments back to the driver.
        active: The bytes of the blocks that are in use. `peak_active` is their maximum so far.
        reserved: The bytes of all segments. `peak_reserved` is their maximum so far.
        flushes: How often it gave its unused segments back in order to go on.
    """

    # A large block that is less than this too big for its tensor is handed out whole.
    _least_large_rest = _LARGEST_SMALL_BLOCK + 1

    def __init__(self, capacity: float = math.inf) -> None:
        self.capacity = capacity
        self.active = 0
        self.reserved = 0
        self.peak_active = 0
        self.peak_reserved = 0
        self.flushes = 0
        # Small and large blocks never share a segment, and neither do those of two CUDA streams.
        self._pools: dict[tuple[str, bool], Pool] = defaultdict(list)
        self._next_address = 0

    def take(self, nbytes: int, stream: str = "") -> Block:
        """Allocates a block. It carries on past the capacity, so that the peaks say how much is missing."""
        size = _round_up(nbytes, _BLOCK_MULTIPLE) or _BLOCK_MULTIPLE
        is_small = size <= _LARGEST_SMALL_BLOCK
        pool = self._pools[stream, is_small]
        best_fit = bisect.bisect_left(pool, (size,))
        if best_fit < len(pool):
            _, _, block = pool.pop(best_fit)
        else:
            block = self._new_segment(size, pool)

        spare = block.size - size
        if spare >= (_BLOCK_MULTIPLE if is_small else self._least_large_rest):
            rest = Block(block.address + size, spare, pool, block, block.after)
            if block.after:
                block.after.before = rest
            block.size = size
            block.after = rest
            bisect.insort(pool, (rest.size, rest.address, rest))

        block.in_use = True
        self.active += block.size
        if self.active > self.peak_active:
            self.peak_active = self.active
        return block

    def give(self, block: Block) -> None:
        """Frees a block, and merges it with its free neighbours."""
        self.active -= block.size
        block.in_use = False
        pool = block.pool

        before = block.before
        if before and not before.in_use:
            del pool[bisect.bisect_left(pool, (before.size, before.address))]
            block.address = before.address
            block.size += before.size
            block.before = before.before
        after = block.after
        if after and not after.in_use:
            del pool[bisect.bisect_left(pool, (after.size, after.address))]
            block.size += after.size
            block.after = after.after

        if block.before:
            block.before.after = block
        if block.after:
            block.after.before = block
        bisect.insort(pool, (block.size, block.address, block))

    def _new_segment(self, block_size: int, pool: Pool) -> Block:
        size = _segment_size(block_size)
        has_run_out = self.peak_reserved > self.capacity
        if self.reserved + size > self.capacity and not has_run_out:
            self._release_unused_segments()
        self._next_address -= size  # the driver hands out addresses from the top down
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return Block(self._next_address, size, pool)

    def _release_unused_segments(self) -> None:
        """Gives back each free block that has no neighbour, and so is an entire segment."""
        self.flushes += 1
        for pool in self._pools.values():
            kept: Pool = []
            for size, address, block in pool:
                if block.before or block.after:
                    kept.append((size, address, block))
                else:
                    self.reserved -= size
            pool[:] = kept


@dataclass(slots=True)
class _Pages:
    """Which pages of an expandable segment are mapped: the first `count`, except for the `holes`."""

    size: int
    count: int = 0
    holes: set[int] = field(default_factory=set)


class ExpandableAllocator(CachingAllocator):
    """The allocator under `expandable_segments:True`. Each pool has one segment, whose addresses start at 0.

    Its free end is the largest free block, so the best fit turns to it last, as torch does. After a flush torch also
    prefers mapped blocks to unmapped ones. That is left out, since it changes where a tensor lies and not what fits.
    """

    _least_large_rest = _BLOCK_MULTIPLE

    def __init__(self, capacity: float = math.inf) -> None:
        super().__init__(capacity)
        self._pages: dict[int, _Pages] = {}  # by the `id` of the pool

    def take(self, nbytes: int, stream: str = "") -> Block:
        block = super().take(nbytes, stream)
        pages = self._pages[id(block.pool)]
        end = block.address + block.size
        if pages.holes or end > pages.count * pages.size:
            self._map(pages, range(block.address // pages.size, math.ceil(end / pages.size)))
        return block

    def _new_segment(self, block_size: int, pool: Pool) -> Block:
        is_small = block_size <= _LARGEST_SMALL_BLOCK
        self._pages[id(pool)] = _Pages(_SEGMENT_FOR_SMALL_BLOCKS if is_small else _SEGMENT_FOR_MEDIUM_BLOCKS)
        return Block(0, _ENDLESS, pool)

    def _map(self, pages: _Pages, needed: range) -> None:
        refilled = pages.holes.intersection(needed)
        appended = max(0, needed.stop - pages.count)
        nbytes = (len(refilled) + appended) * pages.size
        has_run_out = self.peak_reserved > self.capacity
        if self.reserved + nbytes > self.capacity and not has_run_out:
            self._release_unused_segments()
        pages.holes -= refilled
        pages.count += appended
        self.reserved += nbytes
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def _release_unused_segments(self) -> None:
        """Unmaps every page that lies entirely within a free block."""
        self.flushes += 1
        for pool in self._pools.values():
            pages = self._pages[id(pool)]
            for size, address, _ in pool:
                first = math.ceil(address / pages.size)
                stop = min(pages.count, (address + size) // pages.size)
                released = set(range(first, stop)) - pages.holes
                pages.holes |= released
                self.reserved -= len(released) * pages.size


def _segment_size(block_size: int) -> int:
    if block_size <= _LARGEST_SMALL_BLOCK:
        return _SEGMENT_FOR_SMALL_BLOCKS
    if block_size < _SMALLEST_BLOCK_WITH_OWN_SEGMENT:
        return _SEGMENT_FOR_MEDIUM_BLOCKS
    return _round_up(block_size, _SEGMENT_MULTIPLE)


def _round_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
