"""One split of the user's data, and the one reader of it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from optforge.data.notes import Notes
from optforge.data.read import files, hub_datasets
from optforge.data.read.arrow_records import read_arrow, stored_class_names
from optforge.data.read.csv_records import Dialect, find_dialect, read_csv
from optforge.data.read.files import File, format_of, is_plain
from optforge.data.read.json_records import read_json
from optforge.data.read.plain_text import read_pieces
from optforge.data.read.position import START, Cursor, ReadPosition
from optforge.data.read.record import Record, without_nulls
from optforge.interface import TextPiece

Unit = Record | TextPiece  # what a reader gives, and what a stream shuffles and deals out to the ranks


@dataclass(frozen=True)
class Source:
    """One split: either files that are read here, or a table of the datasets library.

    Attributes:
        name: What messages call it.
        files: Its files, in the order in which they are read.
        encoding: The value of `data.encoding`.
        table: A `Dataset` or an `IterableDataset`, in place of files.
        folder: The folder of `table`, if it lies on this machine.
        named: The fields that the user has named, by which the header of a CSV file is known.
        dialects: The dialect of each CSV file that has been opened, since finding it may take a pass over the file.
    """

    name: str
    files: tuple[File, ...] = ()
    encoding: str | None = None
    table: Any = None
    folder: Path | None = None
    named: tuple[str, ...] = ()
    dialects: dict[str, Dialect] = field(default_factory=dict, compare=False, repr=False)

    @property
    def has_plain_files(self) -> bool:
        """Whether any of its files is running text, and not records."""
        return any(map(is_plain, self.files))

    def cache_key(self) -> tuple[object, ...]:
        """Returns a value that changes when the data does, or the names by which notes refer to its records."""
        if self.table is not None:
            return self.name, hub_datasets.content_hash(self.table)
        names = [str(file) for file in self.files if not is_plain(file)]
        return files.content_hash(self.files), self.encoding, names

    def folders(self) -> list[str]:
        """Returns the folders from which the paths in its records start."""
        folders = [file.parent for file in self.files] + [self.folder or Path.cwd()]
        return sorted({str(Path(str(folder)).absolute()) for folder in folders})

    def records(self, notes: Notes) -> Iterator[Record]:
        """Yields its records from the start, and passes over its plain files."""
        return (unit for unit in SourceReader(self, notes, reads_plain_files=False) if isinstance(unit, Record))

    def class_names(self, column: str) -> list[str]:
        """Returns the names that are stored beside a column of class numbers, if any."""
        if self.table is not None:
            return list(getattr(self.table.features.get(column), "names", ()))
        for file in self.files:
            if format_of(file) in ("parquet", "arrow"):
                return stored_class_names(file, column)
        return []


class SourceReader:
    """An iterator over a source's units, which can say where it is.

    Args:
        source: What to read.
        notes: Where to note what the formats' readers find, such as a repeated header.
        start: The position from which to read.
        piece_length: The most characters in a piece of plain text, if not the default of plain_text.py.
        reads_plain_files: Whether to read plain files at all.
    """

    def __init__(
        self,
        source: Source,
        notes: Notes,
        start: ReadPosition = START,
        piece_length: int | None = None,
        reads_plain_files: bool = True,
    ) -> None:
        self._source = source
        self._notes = notes
        self._start = start
        self._piece_length = piece_length
        self._reads_plain_files = reads_plain_files
        self._file_index = start.file
        self._cursor: Cursor | None = None  # in the current file
        self._rows_read = start.offset  # of a table
        self._streamed_table: Any = None
        self._units = self._units_of_files() if source.table is None else self._rows_of_table()

    def __iter__(self) -> "SourceReader":
        return self

    def __next__(self) -> Unit:
        return next(self._units)

    def position(self) -> ReadPosition:
        """Returns the position from which another reader would give the same units as this one will."""
        if self._cursor is not None:
            return self._cursor.position(self._file_index)
        if self._streamed_table is not None:
            return ReadPosition(offset=self._rows_read, table_state=self._streamed_table.state_dict())
        return self._start._replace(offset=self._rows_read)

    def _units_of_files(self) -> Iterator[Unit]:
        start = self._start
        for index in range(start.file, len(self._source.files)):
            cursor = Cursor(start)
            self._cursor = cursor
            self._file_index = index
            for number, unit in enumerate(self._units_of(self._source.files[index], cursor)):
                cursor.records_since += 1
                if number >= start.skip:
                    yield unit
            start = START

    def _units_of(self, file: File, cursor: Cursor) -> Iterator[Unit]:
        source = self._source
        if is_plain(file):
            if not self._reads_plain_files:
                return iter(())
            return read_pieces(file, source.encoding, self._piece_length, self._notes, cursor)

        if format_of(file) == "json":
            records = read_json(file, source.encoding, cursor)
        elif format_of(file) in ("csv", "tsv"):
            if str(file) not in source.dialects:
                source.dialects[str(file)] = find_dialect(file, source.encoding, source.named)
            records = read_csv(file, source.encoding, self._notes, cursor, source.dialects[str(file)])
        else:
            records = read_arrow(file, cursor)
        folder = cast(File, file.parent)
        return (record._replace(folder=folder) for record in records if not record.is_empty)

    def _rows_of_table(self) -> Iterator[Unit]:
        table = hub_datasets.as_stored(self._source.table)
        if hasattr(table, "state_dict"):  # It is an IterableDataset, which cannot be indexed.
            self._streamed_table = table
            if self._start.table_state:
                table.load_state_dict(self._start.table_state)
        elif self._start.offset:
            table = table.skip(self._start.offset)
        for row in table:
            self._rows_read += 1
            values = {name: without_nulls(value) for name, value in row.items()}
            record = Record(f"{self._source.name}, row {self._rows_read}", values, self._source.folder)
            if not record.is_empty:
                yield record
