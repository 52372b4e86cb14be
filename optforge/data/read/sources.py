"""From data.path and data.val_path to what is trained on and what is validated on."""

import itertools
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optforge.data.notes import Notes
from optforge.data.read import files, tables
from optforge.data.read import hub_datasets as hub
from optforge.data.read.files import File, Record, format_of
from optforge.data.read.folders import SPLIT_NAMES, UNSPLIT, list_files
from optforge.data.read.json_records import read_json
from optforge.data.read.position import ReadPosition
from optforge.data.records.columns import is_empty
from optforge.errors import RecipeError, suggest
from optforge.recipe.data import DataSettings


@dataclass(frozen=True)
class Source:
    """One split: files that are read here, or a table of the datasets library."""

    name: str
    files: tuple[File, ...] = ()
    encoding: str | None = None
    table: Any = None
    named: tuple[str, ...] = ()  # the fields that the user has named

    @property
    def plain_files(self) -> list[File]:
        return [file for file in self.files if is_plain(file)]

    def content(self) -> tuple[object, ...]:
        """Changes when the data does, or the names by which notes refer to its records."""
        if self.table is not None:
            return self.name, hub.content_hash(self.table)
        return files.content_hash(self.files), self.encoding, [str(file) for file in self.files if not is_plain(file)]

    def records(self, notes: Notes) -> Iterator[Record]:
        for number, row in enumerate(self.table or (), 1):
            record = f"{self.name}, row {number}", {key: tables.without_nulls(value) for key, value in row.items()}
            if len(row) == 1 or not is_empty(record):  # a column of labels is read alone, and has to be complete
                yield record
        for file in self.files:
            yield from self.records_in(file, notes)

    def records_in(self, file: File, notes: Notes, tape: ReadPosition | None = None) -> Iterator[Record]:
        """An empty record holds nothing that could be lost, so it is passed over as an empty line is."""
        if is_plain(file):
            return iter(())
        if format_of(file) == "json":
            records = read_json(file, self.encoding, tape)
        elif format_of(file) in ("csv", "tsv"):
            records = tables.read_csv(file, self.encoding, notes, tape, self.named)
        else:
            records = tables.read_arrow(file, tape)
        return itertools.filterfalse(is_empty, records)

    def class_names(self, column: str) -> list[str]:
        """The names that are stored beside a column of class numbers."""
        if self.table is not None:
            return list(getattr(self.table.features.get(column), "names", ()))
        stored = (tables.class_names(file) for file in self.files if format_of(file) in ("parquet", "arrow"))
        return next(stored, {}).get(column, [])


def is_plain(file: File) -> bool:
    return format_of(file) in ("text", None)


def find_sources(settings: DataSettings, images: bool) -> tuple[Source | None, Source | None]:
    train = validation = None
    passed_over: dict[Any, str] = {}
    offered: list[tuple[str, Source]] = []
    if settings.path:
        splits = _splits(settings.path, settings, images, passed_over)
        offered += splits.items()
        if settings.split == "train" and not settings.val_split and splits.keys() == {"validation", "test"}:
            warnings.warn(
                f"{settings.path} has no train split, so its validation split takes that place.", stacklevel=2
            )
            splits["train"] = splits.pop("validation")
        train = _split(splits, settings.split, settings.path, "split")
        if settings.val_split and not settings.val_path:
            validation = _split(splits, settings.val_split, settings.path, "val_split")
        elif (held_out := _held_out(splits)) is not train:
            validation = held_out
    if settings.val_path:
        splits = _splits(settings.val_path, settings, images, passed_over)
        offered += splits.items()
        validation = _held_out(splits) or next(iter(splits.values()))
        if settings.val_split:
            validation = _split(splits, settings.val_split, settings.val_path, "val_split")
    passed_over |= {file: f"the {split} split" for split, source in offered for file in source.files}
    used = {file for source in (train, validation) if source for file in source.files}
    warn_of_files({file: why for file, why in passed_over.items() if file not in used})
    return train, validation


def warn_of_files(passed_over: Mapping[File, str]) -> None:
    by_reason: dict[str, list[str]] = {}
    for file, why in passed_over.items():
        by_reason.setdefault(why, []).append(file.name)
    listed = [
        f"{', '.join(names[:3])}{f' and {len(names) - 3:,} more' if names[3:] else ''} ({why})"
        for why, names in by_reason.items()
    ]
    if listed:
        warnings.warn(f"Not read: {'; '.join(listed)}.", stacklevel=2)


def _splits(location: str, settings: DataSettings, images: bool, passed_over: dict[Any, str]) -> dict[str, Source]:
    path = Path(location).expanduser()
    found: dict[str, list[File]] = {}
    if (path.exists() or settings.kind == "text") and not images and not hub.is_saved(path):
        listing = list_files(path)
        found = hub.declared_splits(path, settings) or _with_unsplit(listing.splits, passed_over)
        if found:
            passed_over |= listing.passed_over
        elif settings.kind == "text" or all(why == "about the data" for why in listing.passed_over.values()):
            suffixes = ", ".join(filter(None, files.FORMATS))
            raise RecipeError(f"{path} holds no data. A folder is searched for {suffixes} files, but for its README.")
    if not found:
        loaded = hub.load(location, settings)
        names = {split: location if split == "train" else f"{location} ({split})" for split in loaded}
        return {split: Source(names[split], table=table) for split, table in loaded.items()}

    def name(split: str) -> str:
        if len(found[split]) == 1:
            return str(found[split][0])
        return location if split == "train" else f"{location} ({split})"

    named = tuple(filter(None, (settings.field, settings.target_field, settings.label_field)))
    return {split: Source(name(split), tuple(part), settings.encoding, named=named) for split, part in found.items()}


def _with_unsplit(splits: dict[str, list[File]], passed_over: dict[Any, str]) -> dict[str, list[File]]:
    """Files of no split are the training data, unless records are named as that."""
    unsplit, train = splits.pop(UNSPLIT, []), splits.get("train", [])
    if not all(map(is_plain, train)):
        passed_over |= dict.fromkeys(unsplit, "its name has no 'train' in it, as others have")
    elif unsplit:
        splits["train"] = sorted(train + unsplit, key=lambda file: Path(str(file)))
    return splits


def _split(splits: Mapping[str, Source], name: str, location: str, key: str) -> Source:
    if source := splits.get(name) or splits.get(SPLIT_NAMES.get(name, name)):
        return source
    raise RecipeError(f"{location} has no split '{name}'. Name a file of it, or set data.{key}. {suggest('', splits)}")


def _held_out(splits: Mapping[str, Source]) -> Source | None:
    return next((splits[name] for name in ("validation", "valid", "val", "dev", "test") if name in splits), None)
