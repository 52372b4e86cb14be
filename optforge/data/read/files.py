"""The one place that opens users' files and turns their bytes into text.

xopen decompresses, and Python's codecs decode. What is left here is the position in the text, and errors that name the
file and the line.
"""

import codecs
import hashlib
import io
import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import IO, Any

from xopen import xopen

from optforge.data.read.position import Anchor, Cursor
from optforge.data.read.record import MAX_RECORD, too_large
from optforge.errors import RecipeError, first_line

File = Path | zipfile.Path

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
_COMPRESSIONS = {".gz": "gz", ".gzip": "gz", ".xz": "xz", ".lzma": "xz", ".zst": "zst", ".zstd": "zst", ".bz2": "bz2"}
_WITH_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")
_CHUNK = 2**16  # bytes
# The error handler "surrogateescape" turns each byte that cannot be decoded into one of these surrogates.
_NOT_TEXT = re.compile("[\x00\udc80-\udcff]")


def format_of(file: File) -> str | None:
    """Returns the format that a file's name gives, under any compression, or None for a suffix that is not known."""
    name = PurePath(file.name.lower())
    if name.suffix in _COMPRESSIONS:
        name = PurePath(name.stem)
    inner_suffix = PurePath(name.stem).suffix
    if name.suffix == ".txt" and inner_suffix in FORMATS:
        return FORMATS[inner_suffix]  # Notepad saves chats.jsonl as chats.jsonl.txt.
    return FORMATS.get(name.suffix)


def is_plain(file: File) -> bool:
    """Whether a file is read as running text, and not as records."""
    return format_of(file) in ("text", None)


def size_of(file: File) -> int:
    """Returns a file's size in bytes, as it is stored."""
    return file.stat().st_size if isinstance(file, Path) else file.root.getinfo(file.at).file_size


def content_hash(files: Sequence[File]) -> str:
    """Returns a hash of the files' bytes and formats, which does not depend on where they lie."""
    digests = []
    for file in files:
        with _opened_as_stored(file) as stream:
            digests.append(f"{hashlib.file_digest(stream, 'sha256').hexdigest()} {format_of(file)}")
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()


@contextmanager
def opened(file: File) -> Iterator[Any]:
    """Opens a file for reading bytes, and decompresses it."""
    compression = _COMPRESSIONS.get(PurePath(file.name.lower()).suffix)
    with _opened_as_stored(file) as stored, xopen(stored, "rb", threads=0, format=compression) as stream:
        yield stream


def read_chunks(file: File, encoding: str | None, cursor: Cursor | None = None, lookback: int = 0) -> Iterator[str]:
    """Yields a file's text in small chunks, with no byte order mark and with plain newlines.

    Args:
        file: The file to read.
        encoding: The encoding of a file that has no byte order mark. None is UTF-8.
        cursor: Where to start. It is given an anchor for each chunk.
        lookback: How many characters before the cursor to start, at most `PIECE_MARGIN`.
    """
    cursor = cursor or Cursor()
    start = max(0, cursor.offset - lookback)
    anchor = cursor.anchors[0]
    with opened(file) as stream:
        detected = json.detect_encoding(stream.peek(4)[:4])
        encoding = detected if detected in _WITH_BYTE_ORDER_MARK else (encoding or "utf-8")
        decoder = _decoder_for(encoding)
        if anchor.byte:
            stream.seek(anchor.byte)  # A compressed file is unpacked up to there.
            decoder.setstate((b"", anchor.decoder_state))

        bytes_read = anchor.byte
        while True:
            block = stream.read(_CHUNK - bytes_read % _CHUNK)  # The anchors do not depend on where reading began.
            try:
                chunk = decoder.decode(block, final=not block)
            except UnicodeError as error:
                raise RecipeError(
                    f"{file}, after line {anchor.line}: not valid {encoding} ({error}). Save it as UTF-8."
                ) from None
            _check_is_text(chunk, file, anchor.line, encoding)
            wanted = chunk[max(0, start - anchor.character) :]

            bytes_read += len(block)
            undecoded, state = decoder.getstate()
            next_line = anchor.line + chunk.count("\n")
            anchor = Anchor(anchor.character + len(chunk), bytes_read - len(undecoded), next_line, state)
            cursor.anchors.append(anchor)
            if wanted:
                yield wanted
            if not block:
                return


def read_lines(file: File, encoding: str | None, cursor: Cursor | None = None) -> Iterator[str]:
    """Yields a file's lines with their newlines. A line of more than `MAX_RECORD` characters is refused."""
    cursor = cursor or Cursor()
    number = cursor.line
    unfinished: list[str] = []
    unfinished_length = 0
    for chunk in read_chunks(file, encoding, cursor):
        *line_ends, rest = chunk.split("\n")
        for line_end in line_ends:
            yield "".join([*unfinished, line_end, "\n"])
            number += 1
            unfinished = []
            unfinished_length = 0
        unfinished.append(rest)
        unfinished_length += len(rest)
        if unfinished_length > MAX_RECORD:
            raise too_large(f"{file}, line {number}")
    yield "".join(unfinished)


@contextmanager
def _opened_as_stored(file: File) -> Iterator[Any]:
    try:
        stream: IO[bytes] = file.open("rb")
    except (OSError, RuntimeError) as error:  # zipfile raises the second for a password or an unknown method.
        cause = getattr(error, "strerror", None) or first_line(error)
        raise RecipeError(f"{file} cannot be read: {cause}. Check the path and its permissions.") from None
    try:
        with stream:
            yield stream
    except (RecipeError, MemoryError):
        raise
    except Exception as error:  # Each library that xopen may choose raises its own kinds of error.
        raise RecipeError(
            f"{file} is cut short, damaged, or not what its name says ({first_line(error)}). Copy it again."
        ) from error


def _decoder_for(encoding: str) -> io.IncrementalNewlineDecoder:
    try:
        "".encode(encoding)  # This also refuses the codecs that are not for text, such as hex.
    except LookupError:
        raise RecipeError(f"data.encoding={encoding} is not known. Use a name such as cp1252 or utf-16-le.") from None
    return io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("surrogateescape"), translate=True)


def _check_is_text(chunk: str, file: File, line_of_chunk: int, encoding: str) -> None:
    found = _NOT_TEXT.search(chunk)
    if not found:
        return
    if found[0] == "\x00":
        problem = (
            "a NUL byte, which text does not hold. Remove it, or for UTF-16 with no byte order mark set "
            "data.encoding=utf-16-le."
        )
    else:
        byte = ord(found[0]) - 0xDC00
        problem = f"the byte 0x{byte:02x} is not valid {encoding}. For Windows-1252, set data.encoding=cp1252."
    line = line_of_chunk + chunk.count("\n", 0, found.start())
    raise RecipeError(
        f"{file}, line {line}: {problem} If it is no text file, end its name in .parquet or .zip, or save a sheet "
        "as CSV UTF-8 and a document as plain text."
    )
