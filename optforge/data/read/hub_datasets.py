"""What the datasets library loads: hub sets, saved sets and image folders."""

import hashlib
import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from optforge.data.read.files import File, format_of
from optforge.errors import RecipeError, first_line, import_extra
from optforge.recipe.data import DataSettings
from optforge.runtime.cache import cached


def is_saved(path: Path) -> bool:
    return (path / "dataset_dict.json").exists() or ((path / "state.json").exists() and any(path.glob("*.arrow")))


def load(location: str, settings: DataSettings) -> dict[str, Any]:
    """The tables, by split."""
    path = Path(location).expanduser()
    with _library(location) as datasets:
        if path.is_file():
            if format_of(path) != "parquet":
                raise RecipeError(
                    "An image model needs an image folder, with a subfolder for each class, or a parquet file."
                )
            return datasets.load_dataset("parquet", data_files=_literal(path))
        if is_saved(path):
            saved = datasets.load_from_disk(str(path))
            return saved if isinstance(saved, dict) else {"train": saved}
        return datasets.load_dataset(
            _literal(path) if path.is_dir() else location, settings.name, streaming=settings.streaming
        )


def declared_splits(folder: Path, settings: DataSettings) -> dict[str, list[File]]:
    """The files of each split, where the folder's dataset card lists them and they are of formats read here."""
    card = folder / "README.md"
    if not card.is_file() or not re.search(rb"^configs:", card.read_bytes(), re.MULTILINE):
        return {}
    if settings.kind == "text" and not importlib.util.find_spec("datasets"):
        return {}
    with suppress(RecipeError) if settings.kind == "text" else nullcontext(), _library(str(folder)) as datasets:
        listed = datasets.load_dataset_builder(_literal(folder), settings.name).config.data_files
        splits: dict[str, list[File]] = {str(split): [*map(Path, names)] for split, names in listed.items()}
        if all(format_of(file) for part in splits.values() for file in part):
            return splits
    return {}


def content_hash(table: Any) -> str:
    digest = hashlib.sha256(repr(table.column_names).encode())
    for rows in table.with_format("arrow").iter(1000):
        digest.update(rows.combine_chunks().to_batches()[0].serialize())
    return digest.hexdigest()


@contextmanager
def _library(location: str) -> Iterator[Any]:
    datasets = import_extra("datasets", "datasets", f"data.path={location}")
    datasets.disable_progress_bars()
    try:
        yield datasets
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
