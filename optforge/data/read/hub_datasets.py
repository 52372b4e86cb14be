"""What the datasets library loads: hub sets, saved sets and image folders."""

import hashlib
import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from optforge.data.read.files import File, format_of
from optforge.errors import RecipeError, first_line, import_extra
from optforge.recipe.data import DataSettings
from optforge.runtime.cache import cached


def is_saved(path: Path) -> bool:
    """Whether a folder was written by `save_to_disk`."""
    return (path / "dataset_dict.json").exists() or ((path / "state.json").exists() and any(path.glob("*.arrow")))


def load(location: str, settings: DataSettings) -> dict[str, Any]:
    """Returns the tables at a path or a hub id, by split."""
    path = Path(location).expanduser()
    with _library(location) as datasets:
        if path.is_file():
            if format_of(path) != "parquet":
                raise RecipeError(
                    "An image model needs an image folder, with a subfolder for each class, or a parquet file."
                )
            return datasets.load_dataset("parquet", data_files=_without_glob_characters(path))
        if is_saved(path):
            saved = datasets.load_from_disk(str(path))
            return saved if isinstance(saved, dict) else {"train": saved}
        name = _without_glob_characters(path) if path.is_dir() else location
        return datasets.load_dataset(name, settings.name, streaming=settings.streaming)


def declared_splits(folder: Path, settings: DataSettings) -> dict[str, list[File]]:
    """Returns the files of each split, if the folder's dataset card lists them and all are of formats read here."""
    card = folder / "README.md"
    if not card.is_file() or not re.search(rb"^configs:", card.read_bytes(), re.MULTILINE):
        return {}
    # data=text works without the datasets library, so there a card that cannot be read is passed over.
    is_optional = settings.kind == "text"
    if is_optional and not importlib.util.find_spec("datasets"):
        return {}
    try:
        with _library(str(folder)) as datasets:
            builder = datasets.load_dataset_builder(_without_glob_characters(folder), settings.name)
            listed = builder.config.data_files
            splits: dict[str, list[File]] = {str(split): [*map(Path, names)] for split, names in listed.items()}
    except RecipeError:
        if is_optional:
            return {}
        raise
    can_be_read = all(format_of(file) for files in splits.values() for file in files)
    return splits if can_be_read else {}


def as_stored(table: Any) -> Any:
    """Returns a table whose rows are plain values, with each image or sound as its bytes and its path.

    The library would decode those as it reads a row, and would fetch any whose path is a URL.
    """
    table = table.with_format(None)  # This is a copy, with its own features.
    if table.features is not None:
        table.info.features = table.features.copy()
        _turn_decoding_off(table.info.features)
    return table


def content_hash(table: Any) -> str:
    """Returns a hash of a table's columns and rows."""
    digest = hashlib.sha256(repr(table.column_names).encode())
    for rows in table.with_format("arrow").iter(1000):
        digest.update(rows.combine_chunks().to_batches()[0].serialize())
    return digest.hexdigest()


def _turn_decoding_off(feature: Any) -> None:
    if isinstance(feature, dict):
        for inner in feature.values():
            _turn_decoding_off(inner)
    elif hasattr(feature, "feature"):  # It is a list.
        _turn_decoding_off(feature.feature)
    elif hasattr(feature, "embed_storage") and hasattr(feature, "decode"):  # It is a file of some kind.
        feature.decode = False


@contextmanager
def _library(location: str) -> Iterator[Any]:
    """Yields the datasets module, and turns its errors into refusals."""
    datasets = import_extra("datasets", "datasets", f"data.path={location}")
    datasets.disable_progress_bars()
    try:
        yield datasets
    except RecipeError:
        raise
    except Exception as error:  # The hub client, pyarrow and pandas each raise their own kinds.
        raise RecipeError(
            f"data.path={location} cannot be loaded: {first_line(error.__cause__ or error)}\nCheck the path or hub id."
        ) from None


def _without_glob_characters(path: Path) -> str:
    """datasets reads a path as a glob pattern, so one with brackets is reached through links in the cache."""
    path = path.resolve()
    if not set("[]*?") & set(str(path)):
        return str(path)
    name = f"data{path.suffix}" if path.is_file() else "data"
    entries = sorted(path.rglob("*"))
    files = [path] if path.is_file() else [entry for entry in entries if entry.is_file()]

    def make_links(folder: Path) -> None:
        for file in files:
            link = folder / name / file.relative_to(path)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)

    return str(cached(("link", path, entries), make_links) / name)
