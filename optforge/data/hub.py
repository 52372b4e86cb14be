"""data=hf: hub and local sets, through the datasets library."""

import csv
import hashlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from optforge.data import files
from optforge.data.columns import Columns, label_of
from optforge.data.records import RecordSource
from optforge.data.samples import Batch, Samples
from optforge.errors import RecipeError, first_line, import_extra, suggest
from optforge.interface import Interface
from optforge.recipe.job import DataSettings
from optforge.runtime.cache import cached

_TABLES = (".csv", ".tsv", *files.JSON_SUFFIXES)
_VALIDATION_SPLITS = ("validation", "valid", "val", "test")


def load_splits(settings: DataSettings) -> tuple[Any, Any]:
    """The training and validation sets; either may be None."""
    train = validation = None
    if settings.path:
        splits = _load(settings.path, settings)
        train = _split(splits, settings.split, "split")
        name = settings.val_split or next((name for name in _VALIDATION_SPLITS if name in splits), None)
        if name and not settings.val_path and (settings.val_split or name != settings.split):
            validation = _split(splits, name, "val_split")
    if settings.val_path:
        splits = _load(settings.val_path, settings)
        validation = _split(splits, settings.val_split or next(iter(splits)), "val_split")
    return train, validation


def as_source(table: Any, name: str) -> RecordSource:
    if isinstance(table, RecordSource):
        return table
    digest = hashlib.sha256()
    for rows in table.with_format("arrow").iter(1000):
        digest.update(rows.combine_chunks().to_batches()[0].serialize())
    digest.update(repr(table.column_names).encode())
    return RecordSource(name, digest.hexdigest(), lambda: ((f"{name}, row {n}", row) for n, row in enumerate(table, 1)))


def _split(splits: Any, name: str, key: str) -> Any:
    if name not in splits:
        raise RecipeError(f"The data has no split '{name}'. Set data.{key}. {suggest(name, splits)}")
    return splits[name]


def _load(location: str, settings: DataSettings) -> Any:
    datasets = import_extra("datasets", "datasets", "data=hf")
    datasets.disable_progress_bars()
    path = Path(location).expanduser()
    if path.is_file() and path.suffix.lower() in _TABLES:
        # Read here, since the datasets readers guess types and encodings and cannot name the line that is wrong.
        read = files.read_json_records if path.suffix.lower() in files.JSON_SUFFIXES else _read_csv
        content = f"{files.content_hash([path])} {path.suffix.lower()} {settings.encoding}"
        return {"train": RecordSource(location, content, lambda: read(path, settings.encoding))}
    try:
        if path.is_file():
            if path.suffix.lower() != ".parquet":
                raise RecipeError(f"data=hf reads parquet, CSV and JSON files. For {path.name} use data=text.")
            return datasets.load_dataset("parquet", data_files=_literal(path))
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            saved = datasets.load_from_disk(str(path))
            return saved if isinstance(saved, dict) else {"train": saved}
        return datasets.load_dataset(_literal(path) if path.is_dir() else location, settings.name)
    except RecipeError:
        raise
    except Exception as error:  # the hub client, pyarrow and pandas each raise their own kinds
        raise RecipeError(
            f"data.path={location} cannot be loaded: {first_line(error.__cause__ or error)}\nCheck the path or hub id."
        ) from None


def _literal(path: Path) -> str:
    """datasets reads a path as a glob pattern, so one with brackets is reached through a link."""
    path = path.resolve()
    if not set("[]*?") & set(str(path)):
        return str(path)
    name = f"data{path.suffix if path.is_file() else ''}"

    def link(folder: Path) -> None:
        for file in [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]:
            place = folder / name / file.relative_to(path)
            place.parent.mkdir(parents=True, exist_ok=True)
            place.symlink_to(file)

    return str(cached(("link", path, sorted(path.rglob("*"))), link) / name)


def _read_csv(file: Path, encoding: str | None) -> Iterator[files.Record]:
    header = next((line for line in files.read_lines(file, encoding) if line.strip()), "")
    csv.field_size_limit(2**31 - 1)
    declared = header[4:5] if header.lower().startswith("sep=") else None  # Excel's way to name the separator
    lines = (line + "\n" for line in files.read_lines(file, encoding))
    reader = csv.reader(lines, delimiter=declared or max(",;\t|", key=header.count), strict=True, skipinitialspace=True)
    rows = (row for row in reader if any(cell.strip() for cell in row))
    try:
        if declared:
            next(rows)
        names = [name.strip() for name in next(rows, [])]
        for row in rows:
            where = f"{file}, line {reader.line_num}"
            if any(row[len(names) :]):
                raise RecipeError(
                    f"{where}: {len(row)} values under {len(names)} column names. Start the file with its header, and "
                    "quote text that has the separator in it."
                )
            yield where, {name: cell or None for name, cell in zip(names, row, strict=False)}
    except csv.Error as error:
        raise RecipeError(f"{file}, line {reader.line_num}: not valid CSV ({error}). Check its quotes.") from None


class Images(Samples):
    """Resized, cropped at the centre and normalised as the model was trained."""

    def __init__(self, table: Any, columns: Columns, classes: dict[Any, int], interface: Interface) -> None:
        self.table, self.columns, self.classes, self.interface = table, columns, classes, interface

    def __len__(self) -> int:
        return len(self.table)

    def batch(self, indices: Sequence[int]) -> Batch:
        from PIL import ImageOps

        images, labels, interface = [], [], self.interface
        for index in indices:
            try:
                row = self.table[index]
            except OSError as error:
                raise RecipeError(f"Image {index + 1} cannot be read: {first_line(error)}. Remove that file.") from None
            image = row[self.columns.source].convert("L" if interface.channels == 1 else "RGB")
            images.append(np.atleast_3d(ImageOps.fit(image, (interface.image_size,) * 2)))
            labels.append(self.classes[label_of((f"row {index + 1}", row), self.columns.target)])
        mean, std = (
            torch.tensor(values[: interface.channels]) for values in (interface.image_mean, interface.image_std)
        )
        pixels = (torch.from_numpy(np.stack(images)) / 255 - mean) / std
        return pixels.permute(0, 3, 1, 2).contiguous(), torch.tensor(labels)
