"""data.pack: whole records side by side in rows of seq_len. Their positions start again, which keeps them apart."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from optforge.data.samples import Batch, Row, Samples, packed_row, rows_batch
from optforge.errors import RecipeError
from optforge.interface import Interface


class PackedRows(Samples):
    def __init__(self, records: Samples, interface: Interface, seq_len: int) -> None:
        lengths = records.real_tokens(range(len(records)))
        if lengths is None or interface.objective != "causal":
            raise RecipeError(
                "data.pack=true packs chats, or prompts with answers, for a causal model. Running text fills its rows "
                "already. Use data.pack=false."
            )
        self.records, self.seq_len, self.interface = records, seq_len, interface
        self.counts, self.facts = records.counts, replace(records.facts, content=f"{records.facts.content}:packed")
        row_of = best_fit(lengths, seq_len)
        self._members = np.argsort(row_of, kind="stable")
        self._starts = np.concatenate([[0], np.bincount(row_of).cumsum()])
        self._filled = np.bincount(row_of, lengths).astype(np.int64)

    def __len__(self) -> int:
        return len(self._filled)

    @property
    def fullness(self) -> float:
        return float(self._filled.mean() / self.seq_len)

    def real_tokens(self, indices: Sequence[int]) -> np.ndarray:
        return self._filled[indices]

    def whole_row(self, index: int) -> Row:
        members = self._members[self._starts[index] : self._starts[index + 1]]
        return packed_row([self.records.row(member) for member in members], self.seq_len, self.interface.pad_id)

    def batch(self, indices: Sequence[int]) -> Batch:
        return rows_batch([self.whole_row(index) for index in indices], self.interface, self.seq_len)


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """The row of each record. The longest go first, each into the fullest row that has room for it."""
    row_of, count = np.empty(len(lengths), np.int64), 0
    rooms: list[int] = []  # sorted, each once
    rows_with: dict[int, list[int]] = defaultdict(list)
    for record in np.argsort(-lengths, kind="stable"):
        length = int(lengths[record])
        if (place := bisect.bisect_left(rooms, length)) == len(rooms):
            row, room, count = count, capacity, count + 1
        else:
            room = rooms[place]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[place]
        if not rows_with[room - length]:
            bisect.insort(rooms, room - length)
        rows_with[room - length].append(row)
        row_of[record] = row
    return row_of
