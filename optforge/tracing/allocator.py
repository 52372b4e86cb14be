"""CUDA's caching allocator, as torch configures it by default."""

import bisect
from collections import defaultdict
from dataclasses import dataclass

_MIB = 2**20
_GRAIN = 512


@dataclass(slots=True, eq=False)
class Block:
    address: int
    size: int
    pool: tuple[str, bool]
    before: "Block | None" = None
    after: "Block | None" = None
    in_use: bool = False


class CachingAllocator:
    def __init__(self, capacity: float = float("inf")) -> None:
        self.capacity = capacity
        self.active = self.reserved = self.peak_active = self.peak_reserved = 0
        self.flushes = 0  # times that it had to give its cache back to go on
        self._free: dict[tuple[str, bool], list[tuple[int, int, Block]]] = defaultdict(list)
        self._next_address = 0

    def take(self, nbytes: int, stream: str = "") -> Block:
        """Past the capacity it carries on, so that the peaks say how much is missing."""
        size = max(_GRAIN, _rounded(nbytes, _GRAIN))
        pool = stream, size <= _MIB
        free = self._free[pool]
        place = bisect.bisect_left(free, (size,))
        block = free.pop(place)[2] if place < len(free) else self._new_segment(size, pool)
        spare = block.size - size
        if spare >= _GRAIN if pool[1] else spare > _MIB:
            rest = Block(block.address + size, spare, pool, block, block.after)
            if block.after:
                block.after.before = rest
            block.size, block.after = size, rest
            bisect.insort(free, (rest.size, rest.address, rest))
        block.in_use = True
        self.active += block.size
        self.peak_active = max(self.peak_active, self.active)
        return block

    def give(self, block: Block) -> None:
        self.active -= block.size
        block.in_use = False
        free = self._free[block.pool]
        for neighbour in (block.before, block.after):
            if neighbour and not neighbour.in_use:
                del free[bisect.bisect_left(free, (neighbour.size, neighbour.address))]
                first, second = (neighbour, block) if neighbour is block.before else (block, neighbour)
                block.address, block.size = first.address, first.size + second.size
                block.before, block.after = first.before, second.after
        if block.before:
            block.before.after = block
        if block.after:
            block.after.before = block
        bisect.insort(free, (block.size, block.address, block))

    def _new_segment(self, size: int, pool: tuple[str, bool]) -> Block:
        size = 2 * _MIB if pool[1] else 20 * _MIB if size < 10 * _MIB else _rounded(size, 2 * _MIB)
        if self.reserved + size > self.capacity >= self.peak_reserved:
            self.flushes += 1
            for free in self._free.values():
                self.reserved -= sum(block.size for *_, block in free if not (block.before or block.after))
                free[:] = [entry for entry in free if entry[2].before or entry[2].after]
        self._next_address -= size  # the driver hands out addresses from the top down
        self.reserved += size
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return Block(self._next_address, size, pool)


def _rounded(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
