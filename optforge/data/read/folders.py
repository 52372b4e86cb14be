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
_ABOUT_THE_DATA = re.compile(
    r"(read_?me|licen[cs]e|copying)([-_.].*)?|(notice|citation|changelog|dataset_?card)(\.md|\.txt|\.rst|\.cff)?"
    r"|(config|state|dataset_(info|infos|dict))\.json",
    re.IGNORECASE,
)
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_NOT_READ = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods", ".numbers"), "a workbook. Save its sheet as CSV UTF-8."),
    **dict.fromkeys((".tar", ".tgz", ".7z", ".rar"), "an archive. Unpack it, and give the folder."),
}


@dataclass
class Listing:
    splits: dict[str, list[File]] = field(default_factory=dict)
    passed_over: dict[File, str] = field(default_factory=dict)  # with the reason


def list_files(path: Path) -> Listing:
    """A file that is named alone is read whatever its name says of a split."""
    if not path.is_dir() and path.suffix.lower() != ".zip":
        if what := next((_NOT_READ[end] for end in map(str.lower, path.suffixes[-2:]) if end in _NOT_READ), None):
            raise RecipeError(f"{path} is {what}")
        return Listing({UNSPLIT: [path]})
    found = dict(_walk(path if path.is_dir() else _archive(path), ()))
    if not path.is_dir() and len(found) == 1:
        return Listing({UNSPLIT: list(found)})
    listing = Listing()
    for file in found:
        if _is_about(file):
            listing.passed_over[file] = "about the data"
        elif not format_of(file):
            listing.passed_over[file] = "not a format of data; name it alone to read it"
    data = {file: parts for file, parts in found.items() if file not in listing.passed_over}
    has_train = any(_split_of(parts, loosely=False) == "train" for parts in data.values())
    for file, parts in data.items():
        listing.splits.setdefault(_split_of(parts, has_train or format_of(file) != "text"), []).append(file)
    return listing


def _walk(folder: File, above: tuple[str, ...]) -> Iterator[tuple[File, tuple[str, ...]]]:
    entries = [entry for entry in folder.iterdir() if not entry.name.startswith((".", "__MACOSX", "~$"))]
    only_archives = not any(entry.is_dir() or (format_of(entry) and not _is_about(entry)) for entry in entries)
    for entry in sorted(entries, key=lambda entry: entry.name):
        parts, name = (*above, entry.name), PurePath(entry.name.lower())
        if entry.is_dir():
            if not (isinstance(entry, Path) and entry.is_symlink()):
                yield from _walk(entry, parts)
        elif isinstance(entry, Path) and name.suffix == ".zip" and (only_archives or _split_of(parts[-1:], False)):
            yield from _walk(_archive(entry), parts)  # other archives beside data are most often its download
        else:
            yield entry, parts


def _is_about(file: File) -> bool:
    return bool(_ABOUT_THE_DATA.fullmatch(file.name))


def _archive(path: Path) -> zipfile.Path:
    try:
        return zipfile.Path(path)
    except (OSError, zipfile.BadZipFile) as error:
        raise RecipeError(f"{path} cannot be opened: {error}. Copy it again.") from None


def _split_of(parts: tuple[str, ...], loosely: bool) -> str:
    """A folder's name counts before its files'. Among documents, `unit-test-guide.md` is no test split."""
    for part in parts:
        if shard := _SHARD.match(part):
            return SPLIT_NAMES.get(shard[1], shard[1] if re.search("train|val|test", shard[1]) else UNSPLIT)
        pieces = [re.findall("[a-z]+", piece) for piece in part.lower().split(".")]
        words = [word for piece in pieces for word in (piece if loosely else piece[-1:])]
        named = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
        if named:
            return next(split for split in ("test", "validation", "train") if split in named)
    return UNSPLIT
