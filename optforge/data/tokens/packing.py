"""`data.pack`: whole records side by side in rows of `seq_len`.

The positions start again at each record, which is how attention keeps the records apart. Records of 6, 5, 3 and 2
tokens fill two rows of 8 as (6, 2) and (5, 3).
"""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from optforge.data.samples import Sample, Samples, pack
from optforge.errors import RecipeError
from optforge.interface import Interface


class PackedRows(Samples):
    """A dataset whose samples are packed rows. `records` is the dataset that fills them."""

    def __init__(self, records: Samples, interface: Interface, seq_len: int) -> None:
        lengths = records.real_tokens(range(len(records)))
        if lengths is None or interface.objective != "causal":
            raise RecipeError(
                "data.pack=true packs chats, or prompts with answers, for a causal model. Running text fills its rows "
                "already. Use data.pack=false."
            )
        self.records = records
        self.collator = records.collator
        self.seq_len = seq_len
        self.counts = records.counts
        self.facts = replace(records.facts, content=f"{records.facts.content}:packed")
        self._pad_id = interface.pad_id

        # The records of row r are `_members[_starts[r] : _starts[r + 1]]`.
        row_of = best_fit(lengths, seq_len)
        self._members = np.argsort(row_of, kind="stable")
        self._starts = np.concatenate([[0], np.bincount(row_of).cumsum()])
        self._real_tokens = np.bincount(row_of, lengths).astype(np.int64)

    def __len__(self) -> int:
        return len(self._real_tokens)

    @property
    def fullness(self) -> float:
        """The share of the rows' tokens that are not padding."""
        return float(self._real_tokens.mean() / self.seq_len)

    def sample(self, index: int) -> Sample:
        members = self._members[self._starts[index] : self._starts[index + 1]]
        return pack([self.records.sample(member) for member in members], self.seq_len, self._pad_id)

    def real_tokens(self, indices: Sequence[int]) -> np.ndarray:
        return self._real_tokens[indices]


def pack_all(samples: Sequence[Sample], seq_len: int, pad_id: int) -> list[Sample]:
    """Packs a few samples that are in memory. The rows come in the order of their first samples."""
    row_of = best_fit(np.array([sample.real_tokens for sample in samples]), seq_len)
    members_by_row = defaultdict(list)
    for sample, row in zip(samples, row_of, strict=True):
        members_by_row[row].append(sample)
    return [pack(members, seq_len, pad_id) for members in members_by_row.values()]


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Returns the row of each record, by best-fit decreasing.

    The longest records go first, each into the fullest row that has room for it.
    """
    row_of = np.empty(len(lengths), np.int64)
    row_count = 0
    rows_by_room: dict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # the free lengths that some row has, sorted
    for record in np.argsort(-lengths, kind="stable"):
        length = int(lengths[record])
        tightest = bisect.bisect_left(rooms, length)
        if tightest == len(rooms):
            row = row_count
            room = capacity
            row_count += 1
        else:
            room = rooms[tightest]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rooms[tightest]

        room_left = room - length
        if not rows_by_room[room_left]:
            bisect.insort(rooms, room_left)
        rows_by_room[room_left].append(row)
        row_of[record] = row
    return row_of
