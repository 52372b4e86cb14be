"""data.pack: whole records side by side in rows of seq_len. Their positions start again, which keeps them apart."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from optforge.data.samples import Batch, Samples
from optforge.errors import RecipeError
from optforge.interface import IGNORE, Interface


class PackedRows(Samples):
    def __init__(self, records: Samples, interface: Interface, seq_len: int) -> None:
        lengths = records.real_tokens(range(len(records)))
        if lengths is None or interface.objective != "causal":
            raise RecipeError(
                "data.pack=true packs chats, or prompts with answers, for a causal model. Running text fills its rows "
                "already. Use data.pack=false."
            )
        self.records, self.seq_len, self.pad_id = records, seq_len, interface.pad_id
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

    def batch(self, indices: Sequence[int]) -> Batch:
        """What is left of a row is one more record, with no label."""
        ids, labels, positions = (np.full((len(indices), self.seq_len), fill) for fill in (self.pad_id, IGNORE, 0))
        for row, index in enumerate(indices):
            start = 0
            for member in self._members[self._starts[index] : self._starts[index + 1]]:
                own_ids, own_labels = self.records.row(member)
                place = row, slice(start, start := start + len(own_ids))
                ids[place], labels[place], positions[place] = own_ids, own_labels, np.arange(len(own_ids))
            positions[row, start:] = np.arange(self.seq_len - start)
        return {"input_ids": torch.from_numpy(ids), "position_ids": torch.from_numpy(positions)}, torch.from_numpy(
            labels
        )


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
