"""The records of a parquet or Arrow file."""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from optforge.data.read import files
from optforge.data.read.files import File
from optforge.data.read.position import Cursor
from optforge.data.read.record import Record, named_apart, without_nulls
from optforge.errors import RecipeError, first_line, import_extra

_ROWS_AT_ONCE = 256


class _Table(NamedTuple):
    """An open file. Its types are those of pyarrow, which is optional."""

    schema: Any
    batches: Iterable[Any]


def read_arrow(file: File, cursor: Cursor) -> Iterator[Record]:
    """Yields a file's records from the cursor on. Each row group of a parquet file is a restart point."""
    number = cursor.line
    with _opened_table(file, cursor) as table:
        names = named_apart(table.schema.names)
        for batch in table.batches:
            columns = [column.to_pylist() for column in batch.columns]
            for row in zip(*columns, strict=True):
                yield Record(f"{file}, row {number}", dict(zip(names, map(without_nulls, row), strict=True)))
                number += 1


def stored_class_names(file: File, column: str) -> list[str]:
    """Returns the names that the datasets library has stored beside a column of class numbers, if any."""
    with _opened_table(file, Cursor()) as table:
        metadata = table.schema.metadata or {}
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    feature = features.get(column)
    return feature.get("names", []) if isinstance(feature, dict) else []


@contextmanager
def _opened_table(file: File, cursor: Cursor) -> Iterator[_Table]:
    arrow = import_extra("pyarrow", "datasets", f"Reading {file.name}")
    with files.opened(file) as stream:
        if not stream.seekable():
            stream = io.BufferedReader(io.BytesIO(stream.read()))
        try:
            if files.format_of(file) == "parquet":
                parquet = import_extra("pyarrow.parquet", "datasets", f"Reading {file.name}").ParquetFile(stream)
                yield _Table(parquet.schema_arrow, _batches_by_row_group(parquet, cursor))
            elif stream.peek(6).startswith(b"ARROW1"):  # Arrow has a file format and a stream format, with one suffix.
                reader = arrow.ipc.open_file(stream)
                yield _Table(reader.schema, map(reader.get_batch, range(reader.num_record_batches)))
            else:
                reader = arrow.ipc.open_stream(stream)
                yield _Table(reader.schema, reader)
        except arrow.ArrowException as error:
            raise RecipeError(f"{file} cannot be read as a table: {first_line(error)}\nWrite it again.") from None


def _batches_by_row_group(parquet: Any, cursor: Cursor) -> Iterator[Any]:
    for group in range(cursor.offset, parquet.num_row_groups):
        yield from parquet.iter_batches(_ROWS_AT_ONCE, row_groups=[group])
        cursor.advance(group + 1, cursor.line + parquet.metadata.row_group(group).num_rows)
