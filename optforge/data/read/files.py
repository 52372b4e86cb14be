"""The one place that opens users' files and turns their bytes into text."""

import bz2
import gzip
import hashlib
import io
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any

import zstandard

from optforge.data.read.position import ReadPosition
from optforge.errors import RecipeError, first_line, import_extra

File = Path | zipfile.Path
Record = tuple[str, dict[str, Any]]  # where it is, for messages, and its fields

MAX_RECORD = 50_000_000  # characters: ten times the longest context of any model
FORMATS = {
    **dict.fromkeys(("", ".txt", ".text", ".md", ".rst", ".raw", ".tokens"), "text"),
    **dict.fromkeys((".jsonl", ".json", ".ndjson", ".jl", ".jsonlines", ".ldjson"), "json"),
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
}
_DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys((".gz", ".gzip"), gzip.open),
    **dict.fromkeys((".xz", ".lzma"), lzma.open),
    **dict.fromkeys((".zst", ".zstd"), lambda stream: io.BufferedReader(_ZstdReader(stream))),
    ".bz2": bz2.open,
    ".lz4": lambda stream: import_extra("lz4.frame", "datasets", "A .lz4 file").open(stream),
}
_DAMAGE = (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile, zstandard.ZstdError)
_SIGNATURES = {
    b"\x1f\x8b": "compressed with gzip. End its name in .gz.",
    b"BZh": "compressed with bzip2. End its name in .bz2.",
    b"\xfd7zX": "compressed with xz. End its name in .xz.",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. End its name in .zst.",
    b"PAR1": "a parquet file. End its name in .parquet.",
    b"PK\x03\x04": "a zip archive or an Office file. End an archive's name in .zip; save a sheet as CSV UTF-8.",
    b"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV UTF-8 or as plain text.",
    b"%PDF": "a PDF. Extract its text first.",
}
_CHUNK = 2**16
_NOT_TEXT = re.compile("[\x00\udc80-\udcff]")


def format_of(file: File) -> str | None:
    """By the name, under any compression. None for a suffix that is not ours."""
    name = PurePath(file.name.lower())
    if name.suffix in _DECOMPRESSORS:
        name = PurePath(name.stem)
    if name.suffix == ".txt" and (inner := FORMATS.get(PurePath(name.stem).suffix)):
        return inner  # Notepad saves chats.jsonl as chats.jsonl.txt
    return FORMATS.get(name.suffix)


def content_hash(files: Sequence[File]) -> str:
    digests = []
    for file in files:
        with opened(file, decompress=False) as stream:
            digests.append(f"{hashlib.file_digest(stream, 'sha256').hexdigest()} {format_of(file)}")
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()


@contextmanager
def opened(file: File, decompress: bool = True) -> Iterator[Any]:
    decompressor = _DECOMPRESSORS.get(PurePath(file.name.lower()).suffix) if decompress else None
    try:
        stream = file.open("rb")
    except (OSError, RuntimeError) as error:  # the second is zipfile's, for a password or an unknown method
        cause = getattr(error, "strerror", None) or first_line(error)
        raise RecipeError(f"{file} cannot be read: {cause}. Check the path and its permissions.") from None
    try:
        with stream:
            yield decompressor(stream) if decompressor else stream
    except _DAMAGE as error:
        raise RecipeError(
            f"{file} is cut short, damaged, or not what its name says ({first_line(error)}). Copy it again."
        ) from None


def size_of(file: File) -> int:
    return file.stat().st_size if isinstance(file, Path) else file.root.getinfo(file.at).file_size


def read_chunks(file: File, encoding: str | None, tape: ReadPosition | None = None) -> Iterator[str]:
    """The text in small parts, with no byte order mark and with plain newlines."""
    with opened(file) as stream:
        head, line = stream.peek(4)[:4], tape.line if tape else 1
        marked = json.detect_encoding(head)  # it gives one of these three names for a byte order mark alone
        encoding = marked if marked in ("utf-8-sig", "utf-16", "utf-32") else encoding or "utf-8"
        try:
            text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
            for chunk in _from_tape(text, tape) if tape else iter(lambda: text.read(_CHUNK), ""):
                if bad := _NOT_TEXT.search(chunk):
                    line += chunk.count("\n", 0, bad.start())
                    raise RecipeError(f"{file}, line {line}: {_why_not_text(bad.group(), encoding, head)}")
                line += chunk.count("\n")
                yield chunk
        except LookupError:
            raise RecipeError(
                f"data.encoding={encoding} is not known. Use a name such as cp1252 or utf-16-le."
            ) from None
        except UnicodeError as error:
            raise RecipeError(f"{file}, after line {line}: not valid {encoding} ({error}). Save it as UTF-8.") from None


def _from_tape(text: io.TextIOWrapper, tape: ReadPosition) -> Iterator[str]:
    """A compressed file has to be unpacked up to the tape's position."""
    tape.delivered, cookie = tape.anchors[0]
    start = tape.position
    if cookie:
        text.seek(cookie)
    while chunk := text.read(_CHUNK):
        wanted, tape.delivered = chunk[max(0, start - tape.delivered) :], tape.delivered + len(chunk)
        if text.seekable():
            tape.anchors.append((tape.delivered, text.tell()))
        if wanted:
            yield wanted


def read_lines(file: File, encoding: str | None, tape: ReadPosition | None = None) -> Iterator[str]:
    parts: list[str] = []
    number = tape.line if tape else 1
    for chunk in read_chunks(file, encoding, tape):
        *ended, rest = chunk.split("\n")
        for part in ended:
            yield "".join([*parts, part, "\n"])
            parts, number = [], number + 1
        parts.append(rest)
        if len(parts) * _CHUNK > MAX_RECORD and sum(map(len, parts)) > MAX_RECORD:
            raise too_large(f"{file}, line {number}")
    yield "".join(parts)


def too_large(where: str) -> RecipeError:
    return RecipeError(
        f"{where}: the record is past the limit of {MAX_RECORD:,} characters. Split it into several records, one on "
        "each line, or save running text as a .txt file, which has no limit."
    )


def named_apart(names: Sequence[str]) -> list[str]:
    """A repeated name becomes `name (2)`, so that neither value hides the other."""
    seen: dict[str, int] = {}
    apart = []
    for name in names:
        seen[name] = seen.get(name, 0) + 1
        apart.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return apart


def _why_not_text(character: str, encoding: str, head: bytes) -> str:
    if what := next((what for signature, what in _SIGNATURES.items() if head.startswith(signature)), None):
        return f"the file is {what}"
    if character == "\x00":
        return (
            "a NUL byte, which text does not hold. Remove it, or for UTF-16 with no byte order mark set "
            "data.encoding=utf-16-le."
        )
    byte = ord(character) - 0xDC00
    return f"the byte 0x{byte:02x} is not valid {encoding}. For Windows-1252, set data.encoding=cp1252."


class _ZstdReader(io.RawIOBase):
    """zstandard's own reader takes a file that is cut short for a whole one."""

    def __init__(self, stream: Any) -> None:
        self._parts, self._rest = self._decompressed(stream), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(filter(None, self._parts), b""))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size

    @staticmethod
    def _decompressed(stream: Any) -> Iterator[bytes]:
        decompressor, frame = zstandard.ZstdDecompressor(max_window_size=2**31), None
        while block := stream.read(2**10):  # small, since a block can grow 30,000 times
            while block:
                frame = frame or decompressor.decompressobj()
                yield frame.decompress(block)
                block, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
        if frame:
            raise EOFError("it ends inside a frame")
