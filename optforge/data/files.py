"""The one place that reads users' text files, whatever saved them."""

import codecs
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from optforge.errors import RecipeError

Record = tuple[str, dict[str, Any]]  # where it is, for messages, and its fields

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TEXT_SUFFIXES = ("", ".txt", ".text", ".md", ".rst", ".raw", ".tokens")
_CHUNK = 2**16
_MARKS = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = re.compile("[\x00\udc80-\udcff]")


def list_files(location: str) -> list[Path]:
    path = Path(location).expanduser()
    if not path.is_dir():
        if path.suffix.lower() in (".csv", ".tsv", ".parquet"):
            raise RecipeError(f"{path} is a table. Read it with data=hf.")
        return [path]
    wanted = _TEXT_SUFFIXES + JSON_SUFFIXES
    visible = (file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
    files = sorted(file for file in visible if file.is_file() and file.suffix.lower() in wanted)
    if not files:
        raise RecipeError(f"{path} holds no text. A folder is searched for {', '.join(filter(None, wanted))} files.")
    return files


def content_hash(files: list[Path]) -> str:
    digests = []
    for file in files:
        with _opened(file) as stream:
            digests.append(
                f"{hashlib.file_digest(stream, 'sha256').hexdigest()} {file.suffix.lower() in JSON_SUFFIXES}"
            )
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()


def read_chunks(file: Path, encoding: str | None) -> Iterator[str]:
    """The text in small parts, with no byte order mark and with plain newlines."""
    with _opened(file) as stream:
        head = stream.read(4)
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), encoding or "utf-8")
    line = 1
    try:
        with file.open(encoding=encoding, errors="surrogateescape") as text:
            while chunk := text.read(_CHUNK):
                if bad := _NOT_TEXT.search(chunk):
                    line += chunk.count("\n", 0, bad.start())
                    raise RecipeError(f"{file}, line {line}: {_why_not_text(bad.group(), encoding)}")
                line += chunk.count("\n")
                yield chunk
    except LookupError:
        raise RecipeError(f"data.encoding={encoding} is not known. Use a name such as cp1252 or utf-16-le.") from None
    except UnicodeError as error:
        raise RecipeError(f"{file}, after line {line}: not valid {encoding} ({error}). Save it as UTF-8.") from None


def read_lines(file: Path, encoding: str | None) -> Iterator[str]:
    parts: list[str] = []
    for chunk in read_chunks(file, encoding):
        *ended, rest = chunk.split("\n")
        for part in ended:
            yield "".join([*parts, part])
            parts = []
        parts.append(rest)
    yield "".join(parts)


def read_json_records(file: Path, encoding: str | None) -> Iterator[Record]:
    """JSON Lines, or one JSON list of records."""
    start = next((line.strip() for line in read_lines(file, encoding) if line.strip()), "")
    if start.startswith("["):
        for number, value in enumerate(_parsed("".join(read_chunks(file, encoding)), file, 0), 1):
            yield _record(f"{file}, record {number}", value)
        return
    for number, line in enumerate(read_lines(file, encoding)):
        if line.strip():
            yield _record(f"{file}, line {number + 1}", _parsed(line.lstrip("\ufeff"), file, number))


def _parsed(text: str, file: Path, lines_before: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise RecipeError(
            f"{file}, line {lines_before + error.lineno}: not valid JSON ({error.msg}, column {error.colno}). "
            "Put one JSON object on each line."
        ) from None


def _record(where: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise RecipeError(
            f'{where}: a record has to be an object such as {{"text": "..."}}, not a {type(value).__name__}.'
        )
    return where, value


def _why_not_text(character: str, encoding: str) -> str:
    if character == "\x00":
        return "a NUL byte, so it is binary, or UTF-16 with no byte order mark. For that, set data.encoding=utf-16-le."
    byte = ord(character) - 0xDC00
    return f"the byte 0x{byte:02x} is not valid {encoding}. For Windows-1252, set data.encoding=cp1252."


def _opened(file: Path) -> Any:
    try:
        return file.open("rb")
    except OSError as error:
        raise RecipeError(f"{file} cannot be read: {error.strerror}. Check the path and its permissions.") from None
