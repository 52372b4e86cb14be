"""From `data.path` and `data.val_path` to what is trained on and what is validated on."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from optforge.data.read import hub_datasets
from optforge.data.read.files import FORMATS, File, is_plain
from optforge.data.read.folders import ABOUT_THE_DATA, SPLIT_NAMES, UNSPLIT, list_files
from optforge.data.read.image_files import IMAGE_SUFFIXES
from optforge.data.read.source import Source
from optforge.errors import RecipeError, suggest
from optforge.recipe.data import DataSettings

_VALIDATION_SPLITS = ("validation", "valid", "val", "dev", "test")  # The first that a set has is taken.


class Sources(NamedTuple):
    """The two splits that a job uses. `train` is None where only `data.val_path` is given."""

    train: Source | None
    validation: Source | None


class _Found(NamedTuple):
    """What lies at one location."""

    splits: dict[str, Source]
    passed_over: dict[File, str]  # with the reason


def find_sources(settings: DataSettings, images: bool, chats_with_images: bool = False) -> Sources:
    """Picks the splits, and warns of the files that are not read.

    Args:
        settings: The job's `data.*`.
        images: Whether the data is labelled images, which the datasets library loads.
        chats_with_images: Whether records may name image files, which then count as read.
    """
    train = None
    validation = None
    found = []
    if settings.path:
        found.append(_find(settings.path, settings, images))
        splits = dict(found[-1].splits)
        if settings.split == "train" and not settings.val_split and splits.keys() == {"validation", "test"}:
            warnings.warn(
                f"{settings.path} has no train split, so its validation split takes that place.", stacklevel=2
            )
            splits["train"] = splits.pop("validation")
        train = _named_split(splits, settings.split, settings.path, "split")
        if settings.val_split and not settings.val_path:
            validation = _named_split(splits, settings.val_split, settings.path, "val_split")
        elif _validation_split(splits) is not train:
            validation = _validation_split(splits)

    if settings.val_path:
        found.append(_find(settings.val_path, settings, images))
        splits = found[-1].splits
        if settings.val_split:
            validation = _named_split(splits, settings.val_split, settings.val_path, "val_split")
        else:
            validation = _validation_split(splits) or next(iter(splits.values()))

    sources = Sources(train, validation)
    not_read = _files_not_read(found, sources)
    if chats_with_images:
        not_read = {file: reason for file, reason in not_read.items() if not file.name.lower().endswith(IMAGE_SUFFIXES)}
    warn_of_files(not_read)
    return sources


def warn_of_files(passed_over: Mapping[File, str]) -> None:
    """Names the files that are not read, grouped by the reason, in one warning."""
    names_by_reason: dict[str, list[str]] = {}
    for file, reason in passed_over.items():
        names_by_reason.setdefault(reason, []).append(file.name)
    groups = []
    for reason, names in names_by_reason.items():
        more = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
        groups.append(f"{', '.join(names[:3])}{more} ({reason})")
    if groups:
        warnings.warn(f"Not read: {'; '.join(groups)}.", stacklevel=2)


def _files_not_read(found: list[_Found], used: Sources) -> dict[File, str]:
    reasons: dict[File, str] = {}
    for location in found:
        reasons |= location.passed_over
    for location in found:
        for split, source in location.splits.items():
            reasons |= dict.fromkeys(source.files, f"the {split} split")
    used_files = {file for source in used if source for file in source.files}
    return {file: reason for file, reason in reasons.items() if file not in used_files}


def _find(location: str, settings: DataSettings, images: bool) -> _Found:
    path = Path(location).expanduser()
    is_local = path.exists() or settings.kind == "text"
    if is_local and not images and not hub_datasets.is_saved(path):
        found = _find_files(location, settings)
        if found.splits:
            return found
        # Under data=hf, the datasets library may know a format that is not read here.
        if settings.kind == "text" or all(reason == ABOUT_THE_DATA for reason in found.passed_over.values()):
            suffixes = ", ".join(filter(None, FORMATS))
            raise RecipeError(f"{path} holds no data. A folder is searched for {suffixes} files, but for its README.")
    tables = hub_datasets.load(location, settings)
    folder = path if path.is_dir() else None
    sources = {
        split: Source(_split_name(location, split), table=table, folder=folder) for split, table in tables.items()
    }
    return _Found(sources, {})


def _find_files(location: str, settings: DataSettings) -> _Found:
    path = Path(location).expanduser()
    listing = list_files(path)
    passed_over: dict[File, str] = {}
    files_by_split = hub_datasets.declared_splits(path, settings)
    if not files_by_split:
        # Files of no split are training data, unless there are records that are named as that.
        files_by_split = listing.splits
        unsplit = files_by_split.pop(UNSPLIT, [])
        named_train = files_by_split.get("train", [])
        if not all(map(is_plain, named_train)):
            passed_over = dict.fromkeys(unsplit, "its name has no 'train' in it, as others have")
        elif unsplit:
            files_by_split["train"] = sorted(named_train + unsplit, key=lambda file: Path(str(file)))

    named_fields = tuple(filter(None, (settings.field, settings.target_field, settings.label_field)))
    splits = {}
    for split, files in files_by_split.items():
        name = str(files[0]) if len(files) == 1 else _split_name(location, split)
        splits[split] = Source(name, tuple(files), settings.encoding, named=named_fields)
    return _Found(splits, passed_over | listing.passed_over)


def _split_name(location: str, split: str) -> str:
    return location if split == "train" else f"{location} ({split})"


def _named_split(splits: Mapping[str, Source], name: str, location: str, key: str) -> Source:
    source = splits.get(name) or splits.get(SPLIT_NAMES.get(name, name))
    if source is None:
        raise RecipeError(
            f"{location} has no split '{name}'. Name a file of it, or set data.{key}. {suggest('', splits)}"
        )
    return source


def _validation_split(splits: Mapping[str, Source]) -> Source | None:
    return next((splits[name] for name in _VALIDATION_SPLITS if name in splits), None)
