"""The record that every reader gives, and the rules that the readers share."""

import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from optforge.errors import RecipeError

MAX_RECORD = 50_000_000  # characters, which is ten times the longest context of any model


class Record(NamedTuple):
    """One object of a JSON file, or one row of a table."""

    where: str  # for messages, as in "chats.jsonl, line 7"
    values: dict[str, Any]  # by the name of their field
    folder: Path | zipfile.Path | None = None  # that of its file, from which the paths in it start

    @property
    def is_empty(self) -> bool:
        """Whether no field is filled. Such a record holds nothing that could be lost, like an empty line."""
        return all(map(is_null, self.values.values()))


def is_null(value: Any) -> bool:
    """Whether a value stands for a missing one. pandas writes those as NaN."""
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def without_nulls(value: Any) -> Any:
    """Drops the keys whose value is None, at any depth.

    Arrow gives each object every key that any row's object has, such as the arguments of all other tools.
    """
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def named_apart(names: Sequence[str]) -> list[str]:
    """Renames a repeated name to `name (2)`, so that neither value hides the other."""
    seen: dict[str, int] = {}
    apart = []
    for name in names:
        seen[name] = seen.get(name, 0) + 1
        apart.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return apart


def too_large(where: str) -> RecipeError:
    """Returns the error for a record of more than `MAX_RECORD` characters."""
    return RecipeError(
        f"{where}: the record is past the limit of {MAX_RECORD:,} characters. Split it into several records, one on "
        "each line, or save running text as a .txt file, which has no limit."
    )
