"""CSV files, which people open in spreadsheets."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from optforge.reporting.secrets import redacted


def write_csv(path: Path, columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> Path:
    """Writes a table without its secrets, and returns `path`."""
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        writer = csv.writer(file)
        for row in redacted([columns, *rows]):
            writer.writerow([_without_formula(cell) for cell in row])
    return path


def _without_formula(cell: Any) -> Any:
    """Puts an apostrophe before text that starts like a formula, which a spreadsheet would run."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell
