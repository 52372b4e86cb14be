"""The memory that one rank takes and gives back, in order."""

import itertools
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from optforge.tracing.allocator import Block, CachingAllocator
from optforge.tracing.trace import Role


class Entry(NamedTuple):
    number: int
    nbytes: int  # negative when it is given back
    role: Role
    owner: str  # a layer or a weight
    stream: str


_new = tuple.__new__  # a plan makes millions of entries, and this takes half as long


class MemoryLedger:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.marks: list[tuple[int, float]] = []  # a place in the entries, and the time there
        self.live: dict[Hashable, Entry] = {}

    def take(self, key: Hashable, nbytes: int, role: Role, owner: str = "", stream: str = "") -> None:
        if nbytes and key not in self.live:
            self.live[key] = entry = _new(Entry, (len(self.entries), nbytes, role, owner, stream))
            self.entries.append(entry)

    def give(self, key: Hashable) -> None:
        if entry := self.live.pop(key, None):
            self.entries.append(_new(Entry, (entry[0], -entry[1], entry[2], entry[3], entry[4])))

    def borrow(self, nbytes: int, role: Role = "temporaries", owner: str = "") -> None:
        """For the length of one operator."""
        self.take(self, nbytes, role, owner)
        self.give(self)

    def rename(self, key: Hashable, new: Hashable) -> None:
        """If `new` is there already, this one is added to it and goes."""
        if new in self.live:
            self.give(key)
        elif key in self.live:
            self.live[new] = self.live.pop(key)

    def peak(self) -> tuple[int, int]:
        """The most bytes, and the place after the last entry that reaches them."""
        totals = list(itertools.accumulate((entry.nbytes for entry in self.entries), initial=0))
        return (most := max(totals)), len(self.entries) - totals[::-1].index(most)

    def held_at(self, place: int, field: str) -> dict[str, int]:
        """By role or by owner, the largest first."""
        totals: Counter[str] = Counter()
        for entry in self.entries[:place]:
            totals[getattr(entry, field)] += entry.nbytes
        return {name: nbytes for name, nbytes in totals.most_common() if nbytes}

    def replayed(self, capacity: float = float("inf")) -> CachingAllocator:
        allocator = CachingAllocator(capacity)
        blocks: dict[int, Block] = {}
        for number, nbytes, _, _, stream in self.entries:
            if nbytes > 0:
                blocks[number] = allocator.take(nbytes, stream)
            else:
                allocator.give(blocks.pop(number))
        return allocator
