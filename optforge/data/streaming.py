"""data.streaming: samples that are read and tokenized as the training needs them.

Each rank reads the same shuffled blocks, and tokenizes every n-th record, a handful at a time. Its place is the start
of a handful and the samples taken since, so a checkpoint holds no records.
"""

import copy
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from optforge.data.notes import Notes
from optforge.data.read import files
from optforge.data.read.files import Record
from optforge.data.read.record_blocks import Blocks, Mark, Piece
from optforge.data.read.sources import Source
from optforge.data.samples import Batch, Counts, Facts, Row, Samples, check_vocabulary, packed_row, rows_batch
from optforge.data.tokens.encoding import Encoder, Example
from optforge.data.tokens.packing import best_fit
from optforge.data.tokens.windows import document_tokens
from optforge.errors import RecipeError
from optforge.interface import IGNORE, Interface, Tokenizer
from optforge.recipe.data import DataSettings

MOST_VALIDATED = 1000  # records, or pieces of a text
_ROWS_AT_ONCE = 32  # full ones, in a handful
_CHARACTERS_A_PLACE = 16  # of seq_len, in a piece of text: about four windows
_SMALLEST_PIECE = 2**10
Unit = Record | Piece


@dataclass
class StreamStats:
    """Of what a rank has read."""

    figures: dict[str, int] = field(default_factory=dict)
    notes: Notes = field(default_factory=Notes)
    longest: int = 0
    first_cut: str | None = None

    def add(self, **figures: int) -> None:
        for key, value in figures.items():
            self.figures[key] = self.figures.get(key, 0) + value


def counts_of(name: str, tallies: Sequence[StreamStats]) -> Counts:
    notes, longest = Notes(), max(each.longest for each in tallies)
    for each in tallies:
        notes.add(each.notes)
    keys = ("records", "samples", "tokens", "learned_tokens", "cut", "cut_tokens", "too_long")
    sums: dict[str, Any] = {key: sum(each.figures.get(key, 0) for each in tallies) for key in keys}
    first_cut = next((each.first_cut for each in tallies if each.first_cut), None)
    return Counts(name, **sums, lengths={"longest": longest} if longest else {}, notes=notes, first_cut=first_cut)


@dataclass
class Tokenizing:
    """From records to rows, with an `encoder`, or else as running text by `text_of`."""

    name: str
    settings: DataSettings
    interface: Interface
    tokenizer: Tokenizer
    seq_len: int
    encoder: Encoder | None
    text_of: Callable[[Record, Notes], str | None]

    def rows(
        self, units: Iterator[Unit], rest: list[int], tally: StreamStats, packs: bool
    ) -> tuple[list[Row], list[int]]:
        """Of the next handful, and the tokens that are left over. `rest` has those of the last."""
        rows, rest = self._examples(units, tally, packs) if self.encoder else self._windows(units, rest, tally)
        tokens = [row[0] for row in rows]
        check_vocabulary(max((int(np.max(ids)) for ids in tokens), default=0), self.interface, self.name)
        tally.add(
            tokens=sum(row.real for row in rows), learned_tokens=sum(int((r.labels != IGNORE).sum()) for r in rows)
        )
        return rows, rest

    def _examples(self, units: Iterator[Any], tally: StreamStats, packs: bool) -> tuple[list[Row], list[int]]:
        assert self.encoder is not None
        rows, size = list[Row](), 0
        while (
            size < _ROWS_AT_ONCE * self.seq_len
            and (packs or len(rows) < _ROWS_AT_ONCE)
            and (record := next(units, None))
        ):
            tally.add(records=1)
            for example in filter(
                lambda each: self._is_kept(each, record[0], tally), self.encoder(record, tally.notes)
            ):
                rows.append(Row(np.array(example.ids), np.array(example.labels), len(example.ids)))
                size += len(example.ids)
        if not (packs and rows):
            return rows, []
        row_of = best_fit(np.array([row.real for row in rows]), self.seq_len)
        members = ([rows[index][:2] for index in np.flatnonzero(row_of == row)] for row in dict.fromkeys(row_of))
        return [packed_row(each, self.seq_len, self.interface.pad_id) for each in members], []

    def _is_kept(self, example: Example, where: str, tally: StreamStats) -> bool:
        learns, over = any(label != IGNORE for label in example.labels), max(0, example.length - self.seq_len)
        tally.longest = max(tally.longest, example.length)
        if over:
            tally.first_cut = tally.first_cut or where
        if example.ids and learns:
            tally.add(samples=1, cut=over > 0, cut_tokens=over)
        elif over:
            tally.add(too_long=1)
        else:
            tally.notes.leave_out("it has no token to learn from", where)
        return bool(example.ids) and learns

    def _windows(self, units: Iterator[Unit], rest: list[int], tally: StreamStats) -> tuple[list[Row], list[int]]:
        tokens, size = list(rest), self.seq_len
        while len(tokens) <= _ROWS_AT_ONCE * size and (unit := next(units, None)):
            tally.add(records=1)
            if text := unit.text if isinstance(unit, Piece) else self.text_of(unit, tally.notes):
                tokens += document_tokens(text, self.tokenizer)
        values, count = np.array(tokens), max(0, len(tokens) - 1) // size
        tally.add(samples=count)
        windows = (values[start : start + size + 1] for start in range(0, count * size, size))
        return [Row(window[:-1], window[1:], size) for window in windows], tokens[count * size :]


class Rows(Samples):
    """A few that are in memory."""

    def __init__(self, rows: list[Row], tokenizing: Tokenizing, tally: StreamStats) -> None:
        self.rows, self.tokenizing, self.counts = rows, tokenizing, counts_of(tokenizing.name, [tally])
        self.seq_len = tokenizing.seq_len
        encoder = tokenizing.encoder
        self.facts = Facts(None, (), encoder.template if encoder else None, answers=encoder is not None)

    def __len__(self) -> int:
        return len(self.rows)

    def batch(self, indices: Sequence[int]) -> Batch:
        tokenizing = self.tokenizing
        return rows_batch([self.rows[index] for index in indices], tokenizing.interface, tokenizing.seq_len)

    def real_tokens(self, indices: Sequence[int]) -> np.ndarray:
        return np.array([self.rows[index].real for index in indices])

    def whole_row(self, index: int) -> Row:
        return self.rows[index]


class Streamed(Rows):
    """As `Samples` it is the first handful, which is what a job other than a training gets."""

    def __init__(self, source: Source, tokenizing: Tokenizing, seed: int, holds_out: bool) -> None:
        self.source, self.tokenizing, self.seed, settings = source, tokenizing, seed, tokenizing.settings
        first = _blocks(source, tokenizing, Notes()).read()[1]
        count = min(max(1, round(len(first) * settings.val_fraction)), len(first) - 1, MOST_VALIDATED)
        chosen = np.random.default_rng(0).permutation(len(first))[: count if holds_out and settings.val_fraction else 0]
        self._held = set(chosen.tolist())
        self.held_out = _all_rows((first[index] for index in chosen), tokenizing)
        tally, stream = StreamStats(), self.stream(0, 1, None)
        rows = [row for row, _ in itertools.islice(stream.rows(tally), _ROWS_AT_ONCE)]
        super().__init__(rows, tokenizing, tally)
        self.facts = replace(self.facts, content=_fingerprint(source, first[:10], settings))

    def stream(self, rank: int, ranks: int, place: dict[str, Any] | None) -> "Stream":
        return Stream(self, rank, ranks, place)

    def order(self, size: int, epoch: int, block: int) -> list[int]:
        shuffled = np.random.default_rng([self.seed, epoch, block]).permutation(size).tolist()
        return shuffled if block else [index for index in shuffled if index not in self._held]


class Stream:
    def __init__(self, streamed: Streamed, rank: int, ranks: int, place: dict[str, Any] | None) -> None:
        self.streamed, self.rank, self.ranks = streamed, rank, ranks
        self.place: dict[str, Any] = place or {"epoch": 0, "block": 0, "mark": None, "before": 0} | _BLOCK_START

    def rows(self, tally: StreamStats) -> Iterator[tuple[Row, dict[str, Any]]]:
        """Without end, each with the place after it."""
        tokenizing, rest, skipped = self.streamed.tokenizing, self.place["rest"], self.place["taken"]
        units, barren_since = self._units(tally), self.place["epoch"]
        ahead = next(units)  # so that the place of a handful is known before it is read

        def from_ahead() -> Iterator[Unit]:
            nonlocal ahead
            while ahead[1]["epoch"] <= barren_since + self.ranks + 1:
                unit, ahead = ahead[0], next(units)
                yield unit

        while True:
            place = ahead[1] | {"rest": rest}
            rows, rest = tokenizing.rows(from_ahead(), rest, tally, tokenizing.settings.pack)
            if not rows and (not rest or rest == place["rest"]):
                raise RecipeError(f"No record of {tokenizing.name} has anything to learn. See task=inspect.")
            barren_since = ahead[1]["epoch"]
            yield from ((row, place | {"taken": number}) for number, row in enumerate(rows, 1) if number > skipped)
            skipped = 0

    def _units(self, tally: StreamStats) -> Iterator[tuple[Unit, dict[str, Any]]]:
        """This rank's, each with the place before it. They are dealt on through the blocks and the epochs."""
        streamed, place = self.streamed, copy.copy(self.place)
        mark: Mark | None = place["mark"]
        before, start, first_block = place["before"], place["record"], place["block"]
        for epoch in itertools.count(place["epoch"]):
            blocks = _blocks(streamed.source, streamed.tokenizing, Notes() if self.rank else tally.notes, mark)
            for number in itertools.count(first_block):
                mark, block = blocks.read()
                if not block and not number:
                    raise RecipeError(f"{streamed.source.name} has no records. Give a file with data in it.")
                if not block:
                    break
                order, here = streamed.order(len(block), epoch, number), {"epoch": epoch, "block": number, "mark": mark}
                for index in range(start + (self.rank - before - start) % self.ranks, len(order), self.ranks):
                    yield block[order[index]], here | {"before": before, "record": index}
                before, start = before + len(order), 0
                del block
            mark, first_block = None, 0


_BLOCK_START: dict[str, Any] = {"record": 0, "rest": [], "taken": 0}


def earliest_place(places: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """From which another number of ranks goes on. It repeats what is left of the ranks' handfuls."""
    first = min(places, key=lambda place: (place["epoch"], place["block"], place["record"]))
    return first | _BLOCK_START | {"record": first["record"]}


def first_rows(source: Source, tokenizing: Tokenizing) -> tuple[Rows | None, bool]:
    """For validation, and whether the source has more."""
    blocks = _blocks(
        source, replace(tokenizing, settings=replace(tokenizing.settings, shuffle_buffer=MOST_VALIDATED)), Notes()
    )
    return _all_rows(blocks.read()[1], tokenizing), bool(blocks.read()[1])


def _all_rows(units: Iterable[Unit], tokenizing: Tokenizing) -> Rows | None:
    pending, rows, rest, tally = list(units), [], list[int](), StreamStats()
    remaining = iter(pending)
    while tally.figures.get("records", 0) < len(pending):
        more, rest = tokenizing.rows(remaining, rest, tally, packs=False)
        rows += more
    return Rows(rows, tokenizing, tally) if rows else None


def _blocks(source: Source, tokenizing: Tokenizing, notes: Notes, mark: Mark | None = None) -> Blocks:
    piece = max(_SMALLEST_PIECE, _CHARACTERS_A_PLACE * tokenizing.seq_len)
    return Blocks(source, tokenizing.settings.shuffle_buffer, piece, notes, mark)


def _fingerprint(source: Source, first: Sequence[Unit], settings: DataSettings) -> str:
    """With no pass over the data."""
    sizes = [files.size_of(file) for file in source.files]
    facts = sizes, [unit[1] for unit in first], settings.shuffle_buffer, settings.val_fraction, settings.pack
    return f"{zlib.crc32(ascii(facts).encode()):08x}:streamed"
