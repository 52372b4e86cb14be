"""Which files of a folder or an archive are data, and of which split."""

import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from optforge.data.read.files import File, format_of
from optforge.errors import RecipeError

UNSPLIT = ""
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
ABOUT_THE_DATA = "about the data"  # the reason for which a README or a licence is not read

_NAME_OF_METADATA = re.compile(
    r"(read_?me|licen[cs]e|copying)([-_.].*)?|(notice|citation|changelog|dataset_?card)(\.md|\.txt|\.rst|\.cff)?"
    r"|(config|state|dataset_(info|infos|dict))\.json",
    re.IGNORECASE,
)
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_NOT_READ = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods", ".numbers"), "a workbook. Save its sheet as CSV UTF-8."),
    **dict.fromkeys((".tar", ".tgz", ".7z", ".rar"), "an archive. Unpack it, and give the folder."),
    ".lz4": "compressed with LZ4. Unpack it, or compress it as .zst or .gz.",
}


@dataclass
class Listing:
    """The data files at one path by their split, and the other files with the reason for which they are not read."""

    splits: dict[str, list[File]] = field(default_factory=dict)
    passed_over: dict[File, str] = field(default_factory=dict)


def list_files(path: Path) -> Listing:
    """Lists a folder, a zip archive or one file. A file that is named alone is read whatever its split."""
    if not path.is_dir() and path.suffix.lower() != ".zip":
        for suffix in path.suffixes[-2:]:
            if suffix.lower() in _NOT_READ:
                raise RecipeError(f"{path} is {_NOT_READ[suffix.lower()]}")
        return Listing({UNSPLIT: [path]})

    names_of = dict(_walk(path if path.is_dir() else _open_archive(path), ()))
    if not path.is_dir() and len(names_of) == 1:
        return Listing({UNSPLIT: list(names_of)})

    listing = Listing()
    data_files = []
    for file in names_of:
        if _is_metadata(file):
            listing.passed_over[file] = ABOUT_THE_DATA
        elif not format_of(file):
            listing.passed_over[file] = "not a format of data; name it alone to read it"
        else:
            data_files.append(file)
    has_train = any(_split_of(names_of[file], any_word=False) == "train" for file in data_files)
    for file in data_files:
        split = _split_of(names_of[file], any_word=has_train or format_of(file) != "text")
        listing.splits.setdefault(split, []).append(file)
    return listing


def _walk(folder: File, above: tuple[str, ...]) -> Iterator[tuple[File, tuple[str, ...]]]:
    """Yields each file under a folder, with the names on the way to it. `above` has those that lead to the folder."""
    entries = [entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX", "~$"))]
    has_unpacked_data = any(entry.is_dir() or (format_of(entry) and not _is_metadata(entry)) for entry in entries)
    for entry in sorted(entries, key=lambda entry: entry.name):
        names = (*above, entry.name)
        if entry.is_dir():
            if not (isinstance(entry, Path) and entry.is_symlink()):
                yield from _walk(entry, names)
            continue
        # An archive beside unpacked data is most often its download, unless it is named as a split.
        is_archive = PurePath(entry.name.lower()).suffix == ".zip"
        is_data_archive = is_archive and (not has_unpacked_data or _split_of((entry.name,), any_word=False) != UNSPLIT)
        if is_data_archive and isinstance(entry, Path):
            yield from _walk(_open_archive(entry), names)
        else:
            yield entry, names


def _is_metadata(file: File) -> bool:
    return bool(_NAME_OF_METADATA.fullmatch(file.name))


def _open_archive(path: Path) -> zipfile.Path:
    try:
        return zipfile.Path(path)
    except (OSError, zipfile.BadZipFile) as error:
        raise RecipeError(f"{path} cannot be opened: {error}. Copy it again.") from None


def _split_of(names: tuple[str, ...], any_word: bool) -> str:
    """Returns the split that the names on the way to a file give. A folder's name counts before those of its files.

    Without `any_word`, only the last word before a dot counts: among documents, `unit-test-guide.md` is no test split.
    """
    for name in names:
        shard = _SHARD.match(name)
        if shard and shard[1] in SPLIT_NAMES:
            return SPLIT_NAMES[shard[1]]
        if shard:  # A hub set may have splits of its own, such as train_sft.
            return shard[1] if re.search("train|val|test", shard[1]) else UNSPLIT

        words = []
        for between_dots in name.lower().split("."):
            found = re.findall("[a-z]+", between_dots)
            words += found if any_word else found[-1:]
        named = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
        for split in ("test", "validation", "train"):
            if split in named:
                return split
    return UNSPLIT
