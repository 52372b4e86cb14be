"""A source's records a block at a time, from its start or from a mark. A block is what a stream shuffles."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from optforge.data.notes import Notes
from optforge.data.read import files, tables
from optforge.data.read.files import File, Record
from optforge.data.read.position import ReadPosition
from optforge.data.read.sources import Source, is_plain

Mark = dict[str, Any]
_MOST_CHARACTERS = 2**25  # of a block
_ENDS = [re.compile(rf".*\S(?={end})", re.DOTALL) for end in (r"\n\n", r"\n", " ")]  # the better first


class Piece(NamedTuple):
    """Of a plain text."""

    where: str
    text: str


class Blocks:
    def __init__(self, source: Source, size: int, piece: int, notes: Notes, mark: Mark | None = None) -> None:
        """`piece` is in characters."""
        self.source, self.size, self.piece, self.notes = source, size, piece, notes
        self._file, self._tape, self._rows = 0, ReadPosition(), 0
        self._units = self._of_table(mark) if source.table is not None else self._of_files(mark)
        self._start = mark

    def read(self) -> tuple[Mark | None, list[Record | Piece]]:
        """The next one and where it starts. It is empty at the end."""
        start, block, size = self._start, [], 0
        for unit in self._units:
            block.append(unit)
            size += _characters(unit[1])
            if len(block) == self.size or size >= _MOST_CHARACTERS:
                break
        self._start = self._mark()
        return start, block

    def _mark(self) -> Mark:
        if self.source.table is not None:
            return {"rows": self._rows, "table": self._table.state_dict()}
        return {"file": self._file, **self._tape.mark()}

    def _of_table(self, mark: Mark | None) -> Iterator[Record]:
        table = self.source.table
        self._table = table.to_iterable_dataset() if hasattr(table, "to_iterable_dataset") else table.with_format(None)
        if mark:
            self._table.load_state_dict(mark["table"])
            self._rows = mark["rows"]
        for row in self._table:
            self._rows += 1
            if values := tables.without_nulls(row):
                yield f"{self.source.name}, row {self._rows}", values

    def _of_files(self, mark: Mark | None) -> Iterator[Record | Piece]:
        for index, file in itertools.islice(enumerate(self.source.files), mark["file"] if mark else 0, None):
            self._file = index
            self._tape, again, mark = (
                ReadPosition.at(mark) if mark else ReadPosition(),
                mark["since"] if mark else 0,
                None,
            )
            units: Iterator[Any] = (
                self._pieces(file) if is_plain(file) else self.source.records_in(file, self.notes, self._tape)
            )
            for number, unit in enumerate(units):
                self._tape.since += 1
                if number >= again:
                    yield unit

    def _pieces(self, file: File) -> Iterator[Piece]:
        tape, text = self._tape, ""
        for chunk in itertools.chain(files.read_chunks(file, self.source.encoding, tape), [None]):
            text += chunk or ""
            while len(text) > (0 if chunk is None else self.piece):
                cuts = (found.end() for end in _ENDS if (found := end.match(text, self.piece // 2, self.piece)))
                end = next(cuts, self.piece) if len(text) > self.piece else len(text)
                yield Piece(f"{file}, line {tape.line}", text[:end])
                tape.passed(tape.position + end, tape.line + text.count("\n", 0, end))
                text = text[end:]


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 8
