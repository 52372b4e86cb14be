"""Chats, prompts with answers, and labelled texts: tokenized once, and read through a memory map."""

import array
import functools
import hashlib
import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from optforge.data.notes import Notes
from optforge.data.read.sources import Source
from optforge.data.samples import Batch, Counts, Facts, Samples, check_vocabulary, length_advice, text_batch
from optforge.data.tokens.encoding import Encoder
from optforge.errors import RecipeError
from optforge.interface import IGNORE, Interface
from optforge.runtime.cache import cached

_QUANTILES = {"shortest": 0, "median": 0.5, "p95": 0.95, "longest": 1}


class Records(Samples):
    def __init__(
        self, source: Source, reading: object, encoder: Encoder, interface: Interface, fits_length: bool = False
    ) -> None:
        """`reading` has the settings that the tokens depend on. With `fits_length`, seq_len shrinks to the longest."""
        self.interface, self.seq_len = interface, encoder.seq_len
        classes = sorted(encoder.classes.numbers.items(), key=str)
        key = (source.content(), reading, classes, encoder.tokenizer.fingerprint, encoder.template, encoder.objective)
        self.folder = cached(("examples", *key, self.seq_len), lambda folder: _write(folder, source, encoder))
        stored = json.loads((self.folder / "facts.json").read_text())
        self.counts = counts = Counts(source.name, **stored["counts"], notes=Notes(**stored["notes"]))
        self.count, self.classes_from_data = counts.samples, encoder.classes.from_data
        answers = encoder.columns.kind != "labelled"
        self.facts = Facts(stored["content"], encoder.classes.names, stored["template"], answers)
        if counts.too_long and not self.count:
            advice = length_advice(counts.lengths["longest"], self.seq_len, interface)
            raise RecipeError(f"No record of {source.name} has an answer within seq_len={self.seq_len}. {advice}")
        if not self.count:
            reason, (_, where) = max(counts.notes.left_out.items(), key=lambda item: item[1][0])
            raise RecipeError(f"No record of {source.name} has anything to learn. {where}: {reason}.")
        check_vocabulary(stored["largest"], interface, source.name)
        if fits_length:
            self.seq_len = min(self.seq_len, counts.lengths["longest"])
        if encoder.settings.turns == "each" or stored["has_split_records"]:
            self.record_of = np.unique(self._maps[0][:, 3], return_inverse=True)[1]

    def __len__(self) -> int:
        return self.count

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_maps"}

    @functools.cached_property
    def _maps(self) -> tuple[Any, Any]:
        index = np.memmap(self.folder / "index.bin", dtype=np.int64, mode="r").reshape(-1, 4)
        return index, np.memmap(self.folder / "values.bin", dtype=np.int32, mode="r")

    def row(self, index: int) -> tuple[Any, Any]:
        (start, middle, end, _), values = self._maps[0][index], self._maps[1]
        return values[start:middle], values[middle:end]

    def real_tokens(self, indices: Sequence[int]) -> np.ndarray:
        return np.diff(self._maps[0][indices, :2])[:, 0]

    def batch(self, indices: Sequence[int]) -> Batch:
        return text_batch([self.row(index) for index in indices], self.interface, self.seq_len)

    def places(self, count: int) -> list[tuple[str, int]]:
        """Where the first samples are from, and their uncut lengths."""
        with (self.folder / "places.jsonl").open() as lines:
            return [tuple(json.loads(line)) for line in itertools.islice(lines, count)]


def _write(folder: Path, source: Source, encoder: Encoder) -> None:
    counts: dict[str, Any] = dict.fromkeys(("samples", "tokens", "learned_tokens", "cut", "cut_tokens", "too_long"), 0)
    notes, lengths, digest = Notes(), array.array("q"), hashlib.sha256()
    labelled, offset, largest, records = encoder.columns.kind == "labelled", 0, 0, 0
    has_split_records = False
    skipped = Notes()  # by the readers, before a row is a record
    with (
        (folder / "index.bin").open("wb") as index,
        (folder / "values.bin").open("wb") as values,
        (folder / "places.jsonl").open("w") as places,
    ):
        for records, record in enumerate(source.records(skipped), 1):
            examples = encoder(record, notes)
            has_split_records |= len(examples) > 1
            for example in examples:
                ids, labels = example.ids, example.labels
                learned = len(labels) - labels.count(IGNORE)
                if not ids or (not learned and example.length <= encoder.seq_len):
                    notes.leave_out("it has no token to learn from", record[0])
                    continue
                lengths.append(example.length)
                if example.length > encoder.seq_len:
                    counts.setdefault("first_cut", record[0])
                if not learned:
                    counts["too_long"] += 1
                    continue
                stored = np.array(ids + labels, dtype=np.int32).tobytes()
                values.write(stored)
                digest.update(stored)
                ends = [offset, offset + len(ids), offset := offset + len(ids) + len(labels), records]
                index.write(np.array(ends, dtype=np.int64).tobytes())
                places.write(json.dumps([record[0], example.length]) + "\n")
                over = max(0, example.length - encoder.seq_len)
                added = {"samples": 1, "tokens": len(ids), "learned_tokens": learned}
                added |= {"cut": over > 0, "cut_tokens": over}
                counts |= {key: counts[key] + value for key, value in added.items()}
                largest = max(largest, *ids, *(() if labelled else labels))
    notes.add(skipped)
    counts["records"] = records + sum(count for count, _ in skipped.left_out.values())
    counts["learned_tokens"] = None if labelled else counts["learned_tokens"]
    counts["lengths"] = {n: int(np.quantile(lengths, q, method="higher")) for n, q in _QUANTILES.items() if lengths}
    facts = {"content": digest.hexdigest()[:32], "template": encoder.template, "largest": largest}
    facts["has_split_records"] = has_split_records
    (folder / "facts.json").write_text(json.dumps(facts | {"counts": counts, "notes": vars(notes)}))
