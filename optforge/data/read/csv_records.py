"""The records of a CSV or TSV file. A cell stays text, so "007" is no number and "NA" is no missing value."""

import csv
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from optforge.data.notes import Notes
from optforge.data.read import files
from optforge.data.read.files import File
from optforge.data.read.header import Header, as_heading, find_header
from optforge.data.read.position import Cursor
from optforge.data.read.record import MAX_RECORD, Record, named_apart, too_large
from optforge.errors import RecipeError


class Dialect(NamedTuple):
    """How one file is written."""

    header: Header
    quotes_are_text: bool  # whether each line is a row, whatever quotes it holds


class _Row(NamedTuple):
    cells: list[str]
    line: int
    next_line: int
    next_offset: int  # in characters


def find_dialect(file: File, encoding: str | None, named: Collection[str] = ()) -> Dialect:
    """Finds the header by the usual names, or by those that the user has `named`. A TSV may be read to its end."""
    csv.field_size_limit(MAX_RECORD)
    header = find_header(files.read_lines(file, encoding), files.format_of(file) == "tsv", named)
    return Dialect(header, header.separator == "\t" and _quotes_are_text(file, encoding, header))


def read_csv(
    file: File, encoding: str | None, notes: Notes, cursor: Cursor | None = None, dialect: Dialect | None = None
) -> Iterator[Record]:
    """Yields a file's records from the cursor on. An empty cell becomes None."""
    cursor = cursor or Cursor()
    dialect = dialect or find_dialect(file, encoding)
    header = dialect.header
    if header.title:
        remark = "This line is read as the header, and what stands above it as a title that is not learned."
        notes.remark(remark, f"{file}, line {header.lines_above + 1}")

    header_row = next(_rows(file, encoding, dialect, Cursor(), header.lines_above), None)
    if header_row is None:
        return
    heading = as_heading(header_row.cells)
    names = named_apart([cell.strip() or f"column {number}" for number, cell in enumerate(header_row.cells, 1)])
    if cursor.offset == 0:
        cursor.advance(header_row.next_offset, header_row.next_line)

    # In a CSV of one column, any line of a cell looks like a row.
    rows_can_be_told = files.format_of(file) == "tsv" or len(names) > 1
    for row in _rows(file, encoding, dialect, cursor):
        where = f"{file}, line {row.line}"
        if as_heading(row.cells) == heading:
            notes.leave_out("it repeats the header", where)
            continue
        if any(row.cells[len(names) :]):
            raise RecipeError(
                f"{where}: {len(row.cells)} values under {len(names)} column names ({', '.join(names)[:60]}). Quote "
                "text that has the separator in it. If those are not the names, give the column with data.field."
            )
        if rows_can_be_told and _looks_like_several_rows(row, header.separator, len(names)):
            notes.remark(
                "A cell that opens with a quote runs over several lines, which look like rows of their own. "
                "If they are, put that cell in quotes and double the quotes inside it.",
                where,
            )
        yield Record(where, {name: cell or None for name, cell in zip(names, row.cells, strict=False)})
        cursor.advance(row.next_offset, row.next_line)


def _rows(file: File, encoding: str | None, dialect: Dialect, cursor: Cursor, lines_to_skip: int = 0) -> Iterator[_Row]:
    """Yields the rows that hold anything, each with where it starts and ends."""
    offset = cursor.offset
    next_line = cursor.line

    def counted_lines() -> Iterator[str]:
        nonlocal offset, next_line
        for text in files.read_lines(file, encoding, cursor):
            offset += len(text)
            next_line += 1
            yield text

    line = next_line + lines_to_skip
    reader = csv.reader(
        itertools.islice(counted_lines(), lines_to_skip, None),
        delimiter=dialect.header.separator,
        quoting=csv.QUOTE_NONE if dialect.quotes_are_text else csv.QUOTE_MINIMAL,
        strict=True,
        skipinitialspace=True,
    )
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield _Row(cells, line, next_line, offset)
            line = next_line
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{file}, line {line}") from None
        raise RecipeError(
            f"{file}, line {line}: not valid CSV ({error}). A cell that opens with a quote has to end with one, and "
            "quotes inside it are doubled."
        ) from None


def _looks_like_several_rows(row: _Row, separator: str, columns: int) -> bool:
    if row.next_line - row.line == 1:
        return False
    lines = separator.join(row.cells).split("\n")
    return all(line.count(separator) == columns - 1 for line in lines)


def _quotes_are_text(file: File, encoding: str | None, header: Header) -> bool:
    """Spreadsheets quote the cells of a TSV, and most programs do not.

    A file is taken for the second kind if every line has the header's tabs, and some line's quotes are not valid CSV.
    """

    def lines() -> Iterator[str]:
        return itertools.islice(files.read_lines(file, encoding), header.lines_above, None)

    tabs = header.text.count("\t")
    has_stray_quote = False
    for line in lines():
        if line.strip() and line.count("\t") != tabs:
            return False
        if not has_stray_quote and '"' in line:
            has_stray_quote = not _is_quoted_well([line])
    # With one column, every line of a cell that was quoted on purpose looks like a row too.
    return has_stray_quote and (tabs > 0 or not _is_quoted_well(lines()))


def _is_quoted_well(lines: Iterable[str]) -> bool:
    try:
        for _ in csv.reader(lines, delimiter="\t", strict=True, skipinitialspace=True):
            pass
    except csv.Error:
        return False
    return True
