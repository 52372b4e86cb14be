"""Records of a table: CSV, TSV, parquet and Arrow. A cell of a text table stays text; no type is guessed."""

import csv
import io
import itertools
import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from optforge.data.notes import Notes
from optforge.data.read import files
from optforge.data.read.files import File, Record
from optforge.data.read.header import Header, as_heading, find_header
from optforge.data.read.position import ReadPosition
from optforge.errors import RecipeError, first_line, import_extra

_SAMPLED = 20_000  # lines, that decide how a streamed TSV is quoted


def read_csv(
    file: File, encoding: str | None, notes: Notes, tape: ReadPosition | None = None, named: Collection[str] = ()
) -> Iterator[Record]:
    """`named` has the columns that the user has named, by which the header is known."""
    csv.field_size_limit(files.MAX_RECORD)
    tabbed = files.format_of(file) == "tsv"
    header = find_header(files.read_lines(file, encoding), tabbed, named)
    separator = header.separator
    if header.title:
        remark = "This line is read as the header, and what stands above it as a title that is not learned."
        notes.remark(remark, f"{file}, line {header.lines_above + 1}")
    literal = separator == "\t" and _quotes_are_text(file, encoding, header, _SAMPLED if tape else None)
    quoting: Any = csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL
    heading: list[str] = []
    lines = _Lines(file, encoding, tape)
    for _ in range(header.lines_above):
        next(lines)
    line = lines.number
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True)
    try:
        for row in reader:
            where, spanned, line = f"{file}, line {line}", lines.number - line, lines.number
            if not any(cell.strip() for cell in row):
                continue
            if not heading:
                heading = as_heading(row)
                names = files.named_apart([cell.strip() or f"column {n}" for n, cell in enumerate(row, 1)])
                line = lines.skip_to_tape()
            elif as_heading(row) == heading:
                notes.leave_out("it repeats the header", where)
            elif any(row[len(names) :]):
                raise RecipeError(
                    f"{where}: {len(row)} values under {len(names)} column names ({', '.join(names)[:60]}). Quote text "
                    "that has the separator in it. If those are not the names, give the column with data.field."
                )
            else:
                if spanned > 1 and (tabbed or len(names) > 1) and _looks_like_rows(row, separator, len(names)):
                    notes.remark(
                        "A cell that opens with a quote runs over several lines, which look like rows of their own. "
                        "If they are, put that cell in quotes and double the quotes inside it.",
                        where,
                    )
                yield where, {name: cell or None for name, cell in zip(names, row, strict=False)}
                lines.passed()
    except csv.Error as error:
        if "field limit" in str(error):
            raise files.too_large(f"{file}, line {line}") from None
        raise RecipeError(
            f"{file}, line {line}: not valid CSV ({error}). A cell that opens with a quote has to end with one, and "
            "quotes inside it are doubled."
        ) from None


class _Lines:
    """Those up to the header, and then those from a tape's position."""

    def __init__(self, file: File, encoding: str | None, tape: ReadPosition | None) -> None:
        self.file, self.encoding, self.tape, self.number, self.position = file, encoding, tape, 1, 0
        self._lines = files.read_lines(file, encoding, None if tape and tape.position else tape)

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = next(self._lines)
        self.number, self.position = self.number + 1, self.position + len(line)
        return line

    def skip_to_tape(self) -> int:
        """Returns the number of the next line."""
        if self.tape and self.tape.position:
            self._lines = files.read_lines(self.file, self.encoding, self.tape)
            self.number, self.position = self.tape.line, self.tape.position
        return self.number

    def passed(self) -> None:
        if self.tape:
            self.tape.passed(self.position, self.number)


def _looks_like_rows(row: list[str], separator: str, columns: int) -> bool:
    return all(line.count(separator) == columns - 1 for line in separator.join(row).split("\n"))


def _quotes_are_text(file: File, encoding: str | None, header: Header, most: int | None) -> bool:
    """Spreadsheets quote the cells of a TSV, and most programs do not: each line is then a row, whatever its quotes."""

    def lines() -> Iterator[str]:
        return itertools.islice(files.read_lines(file, encoding), header.lines_above, most)

    tabs = header.text.count("\t")
    unbalanced = False
    for line in lines():
        if line.strip() and line.count("\t") != tabs:
            return False
        unbalanced = unbalanced or ('"' in line and not _is_csv([line]))
    # With one column, every line of a cell that was quoted on purpose looks like a row too.
    return unbalanced and (tabs > 0 or not _is_csv(lines()))


def _is_csv(lines: Iterable[str]) -> bool:
    try:
        for _ in csv.reader(lines, delimiter="\t", strict=True, skipinitialspace=True):
            pass
    except csv.Error:
        return False
    return True


def read_arrow(file: File, tape: ReadPosition | None = None) -> Iterator[Record]:
    with _arrow_batches(file, tape) as (schema, batches):
        names = files.named_apart(schema.names)
        rows = (row for batch in batches for row in zip(*(c.to_pylist() for c in batch.columns), strict=True))
        for number, row in enumerate(rows, tape.line if tape else 1):
            yield f"{file}, row {number}", dict(zip(names, map(without_nulls, row), strict=True))


def class_names(file: File) -> dict[str, list[str]]:
    """For each column of class numbers, the names that the datasets library stored beside it."""
    with _arrow_batches(file) as (schema, _):
        stored = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {key: kind["names"] for key, kind in stored.items() if isinstance(kind, dict) and "names" in kind}


def without_nulls(value: Any) -> Any:
    """Arrow gives each object every key that any row's object has, such as the arguments of all other tools."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _row_groups(table: Any, tape: ReadPosition) -> Iterator[Any]:
    for group in range(tape.position, table.num_row_groups):
        yield from table.iter_batches(256, row_groups=[group])
        tape.passed(group + 1, tape.line + table.metadata.row_group(group).num_rows)


@contextmanager
def _arrow_batches(file: File, tape: ReadPosition | None = None) -> Iterator[tuple[Any, Any]]:
    arrow = import_extra("pyarrow", "datasets", f"Reading {file.name}")
    with files.opened(file) as stream:
        stream = stream if stream.seekable() else io.BufferedReader(io.BytesIO(stream.read()))
        try:
            if files.format_of(file) == "parquet":
                table = import_extra("pyarrow.parquet", "datasets", f"Reading {file.name}").ParquetFile(stream)
                yield table.schema_arrow, _row_groups(table, tape or ReadPosition())
            elif stream.peek(6).startswith(b"ARROW1"):
                table = arrow.ipc.open_file(stream)
                yield table.schema, map(table.get_batch, range(table.num_record_batches))
            else:
                table = arrow.ipc.open_stream(stream)
                yield table.schema, table
        except arrow.ArrowException as error:
            raise RecipeError(f"{file} cannot be read as a table: {first_line(error)}\nWrite it again.") from None
