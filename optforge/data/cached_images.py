"""What the cache keeps of the images of chats.

    images.jsonl       a line for each sample, which is empty if it has no images
    image_lines.bin    the offset of each of those lines
    images.bin         the bytes of the images that were embedded in records, one after the other
    files.json         the image files that the samples name, with a hash of their sizes and times

An image that has a file of its own stays there. The cache's key cannot cover those files, since only reading the
records finds them. So an entry is checked against files.json when it is opened.
"""

import functools
import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from optforge.data.image_batches import ChatImages
from optforge.data.read.image_files import ImageFile


class ImageWriter:
    """Stores the images of each sample in turn. `first` names the first record that has any."""

    def __init__(self, lines: IO[bytes], offsets: IO[bytes], embedded: IO[bytes]) -> None:
        self.first: str | None = None
        self.paths: dict[str, None] = {}
        self._lines = lines
        self._offsets = offsets
        self._embedded = embedded

    def add(self, chat: ChatImages | None) -> bytes:
        """Stores the images of the next sample, and returns hashes of their bytes."""
        self._offsets.write(np.int64(self._lines.tell()).tobytes())
        if chat is None:
            self._lines.write(b"\n")
            return b""
        self.first = self.first or chat.where
        stored = chat._asdict() | {"files": [self._stored(file) for file in chat.files]}
        self._lines.write(json.dumps(stored).encode() + b"\n")
        return b"".join(hashlib.sha256(file.read()).digest() for file in chat.files)

    def _stored(self, file: ImageFile) -> dict[str, object]:
        if file.path is not None:
            self.paths[str(file.path)] = None
            return {"name": file.name, "path": str(file.path)}
        start = self._embedded.tell()
        self._embedded.write(file.content)
        return {"name": file.name, "part": [start, self._embedded.tell()]}


@contextmanager
def writing_images(folder: Path) -> Iterator[ImageWriter]:
    """Opens the files for the images of an entry of the cache."""
    with (
        (folder / "images.jsonl").open("wb") as lines,
        (folder / "image_lines.bin").open("wb") as offsets,
        (folder / "images.bin").open("wb") as embedded,
    ):
        writer = ImageWriter(lines, offsets, embedded)
        yield writer
    (folder / "files.json").write_text(json.dumps({"paths": list(writer.paths), "state": _state_of(writer.paths)}))


def state_if_changed(folder: Path) -> str | None:
    """Returns a hash of the state of an entry's image files, if any has changed since the entry was written."""
    listing = folder / "files.json"
    if not listing.exists():
        return None
    stored = json.loads(listing.read_text())
    state = _state_of(stored["paths"])
    return None if state == stored["state"] else state


class ImageReader:
    """Reads the images of the samples in one entry of the cache."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __getitem__(self, index: int) -> ChatImages | None:
        with (self._folder / "images.jsonl").open("rb") as lines:
            lines.seek(int(self._offsets[index]))
            line = lines.readline()
        if not line.strip():
            return None
        stored = json.loads(line)
        stored["files"] = tuple(self._file(**file) for file in stored["files"])
        stored["added"] = tuple(stored["added"])
        return ChatImages(**stored)

    def _file(self, name: str, path: str | None = None, part: list[int] | None = None) -> ImageFile:
        if part is None:
            return ImageFile(name, Path(str(path)))
        start, stop = part
        return ImageFile(name, self._folder / "images.bin", (start, stop))

    @functools.cached_property
    def _offsets(self) -> np.ndarray:
        return np.fromfile(self._folder / "image_lines.bin", dtype=np.int64)


def _state_of(paths: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        try:
            status = Path(path).stat()
            digest.update(f"{status.st_size} {status.st_mtime_ns};".encode())
        except OSError:
            digest.update(b"missing;")
    return digest.hexdigest()
