"""A log of the memory that one simulated rank allocates and frees, in order.

The simulation calls `take` and `give` with keys of its own choice. Every memory figure of an estimate is read from the
log afterwards, so the simulation needs to know nothing of peaks or of the allocator:

    ledger.take("x", 100, "activations")    # entries: +100
    ledger.borrow(30)                       #          +100 +30 -30
    ledger.give("x")                        #          +100 +30 -30 -100

Here `peak()` is 130 bytes at position 2, and `bytes_by_role(2)` is {"activations": 100, "temporaries": 30}. A
*position* is a number of entries, and so a moment between two of them.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from optforge.tracing.allocator import Block, CachingAllocator, ExpandableAllocator
from optforge.tracing.trace import Role


class Entry(NamedTuple):
    """One allocation, or the freeing of one."""

    number: int  # the position of the allocation, which its freeing repeats
    nbytes: int  # negative when it is freed
    role: Role
    owner: str  # the name of a layer or a weight
    stream: str  # the CUDA stream whose pool it comes from


class Peak(NamedTuple):
    """The most bytes that were held at once, and the last position at which they were."""

    nbytes: int
    position: int


# A plan makes millions of entries, and this takes half as long as calling `Entry`.
_new_tuple = tuple.__new__


class MemoryLedger:
    """The allocations of one device, or of its host.

    Attributes:
        entries: Every allocation and freeing so far.
        marks: Pairs of a position and the device's time there, in milliseconds. The rank adds them as it works.
        live: The allocations that are not yet freed, by their keys.
    """

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.marks: list[tuple[int, float]] = []
        self.live: dict[Hashable, Entry] = {}

    def take(self, key: Hashable, nbytes: int, role: Role, owner: str = "", stream: str = "") -> None:
        """Allocates `nbytes` under `key`. Does nothing if that key is live already."""
        if nbytes and key not in self.live:
            entry = _new_tuple(Entry, (len(self.entries), nbytes, role, owner, stream))
            self.live[key] = entry
            self.entries.append(entry)

    def give(self, key: Hashable) -> None:
        """Frees what is live under `key`, if anything is."""
        entry = self.live.pop(key, None)
        if entry is not None:
            number, nbytes, role, owner, stream = entry
            self.entries.append(_new_tuple(Entry, (number, -nbytes, role, owner, stream)))

    def borrow(self, nbytes: int, role: Role = "temporaries", owner: str = "") -> None:
        """Allocates memory and frees it at once, as an operator does with its workspace."""
        self.take(self, nbytes, role, owner)  # no caller uses the ledger itself as a key
        self.give(self)

    def rename(self, key: Hashable, new: Hashable) -> None:
        """Moves an allocation to the key `new`.

        If `new` is live already, the allocation is freed instead, as a gradient is that was added to an earlier one.
        """
        if new in self.live:
            self.give(key)
        elif key in self.live:
            self.live[new] = self.live.pop(key)

    def peak(self) -> Peak:
        """Returns the most bytes that were live at once, without the allocator's rounding and caching."""
        totals = list(itertools.accumulate([entry.nbytes for entry in self.entries], initial=0))
        most = max(totals)
        entries_after_peak = totals[::-1].index(most)
        return Peak(most, len(self.entries) - entries_after_peak)

    def bytes_by_role(self, position: int) -> dict[str, int]:
        """Returns the bytes that are live at `position` for each role, the largest first."""
        totals: dict[str, int] = defaultdict(int)
        for _, nbytes, role, _, _ in self.entries[:position]:
            totals[role] += nbytes
        return _largest_first(totals)

    def bytes_by_owner(self, position: int) -> dict[str, int]:
        """Returns the bytes that are live at `position` for each owner, the largest first."""
        totals: dict[str, int] = defaultdict(int)
        for _, nbytes, _, owner, _ in self.entries[:position]:
            totals[owner] += nbytes
        return _largest_first(totals)

    def through_allocator(self, capacity: float = math.inf, expandable: bool = False) -> CachingAllocator:
        """Plays the log through a model of CUDA's allocator, and returns that allocator with its peaks."""
        allocator = ExpandableAllocator(capacity) if expandable else CachingAllocator(capacity)
        blocks: dict[int, Block] = {}
        for number, nbytes, _, _, stream in self.entries:
            if nbytes > 0:
                blocks[number] = allocator.take(nbytes, stream)
            else:
                allocator.give(blocks.pop(number))
        return allocator


def _largest_first(totals: dict[str, int]) -> dict[str, int]:
    return {name: nbytes for name, nbytes in Counter(totals).most_common() if nbytes}
