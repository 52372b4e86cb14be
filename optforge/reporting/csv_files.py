"""CSV files, which people open in spreadsheets."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from optforge.reporting.secrets import redacted


def write_csv(path: Path, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> Path:
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        csv.writer(file).writerows([_inert(cell) for cell in row] for row in redacted([columns, *rows]))
    return path


def _inert(cell: Any) -> Any:
    """A spreadsheet runs text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
