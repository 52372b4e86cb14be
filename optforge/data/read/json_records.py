"""The records of a JSON file, one at a time: JSON Lines, a list, or a list inside an object.

Python's json module does all the parsing. Its `raw_decode` reads one value from the front of a text, so this file only
keeps a window of the text and steps from one record to the next. That gives each record a line for messages, and a
position from which a stream can go on. A streaming parser such as ijson gives neither, and refuses pandas' NaN.
"""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from optforge.data.read import files
from optforge.data.read.files import File
from optforge.data.read.position import Cursor
from optforge.data.read.record import MAX_RECORD, Record, named_apart, too_large
from optforge.errors import RecipeError

MAX_DEPTH = 100
_WRAPPER_KEYS = ("data", "records", "rows", "examples", "instances", "items")
_NOT_SPACE = re.compile("[^\\s\ufeff]")  # Files that were joined have a byte order mark each.
_LONGEST_ATOM = 16  # characters. An error this near to the window's end may be a number or an escape that it cuts.


def read_json(file: File, encoding: str | None, cursor: Cursor | None = None) -> Iterator[Record]:
    """Yields a file's records from the cursor on."""
    cursor = cursor or Cursor()
    window = _Window(file, encoding, cursor)
    is_first = cursor.offset == 0
    if cursor.list_items or (is_first and window.take("[")):
        yield from _list_items(window, cursor)
        return
    while window.next_character():
        where = window.where
        value = window.take_value()
        wrapper_key = _wrapper_key(value) if is_first else None
        if wrapper_key and not window.next_character():
            yield from _unwrapped(f"{file}, '{wrapper_key}'", value[wrapper_key])
        else:
            yield _record(where, value)
        is_first = False
        cursor.advance(window.offset, window.line)


def parse_json(text: str, where: str) -> Any:
    """Parses JSON that a field holds as text. Raises JSONDecodeError for text that is something else."""
    stripped = text.strip()
    value, end = _parse_value(stripped, 0, where)
    if end < len(stripped):
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def _list_items(window: "_Window", cursor: Cursor) -> Iterator[Record]:
    number = cursor.list_items
    while not window.take("]"):
        number += 1
        where = f"{window.where}, record {number}"
        value = window.take_value()
        if isinstance(value, str):
            value = {"text": value}
        elif isinstance(value, list):
            value = {"messages": value}
        yield _record(where, value)
        if not window.take(",") and window.next_character() != "]":
            raise RecipeError(
                f"{window.where}: not valid JSON (a comma or the closing ] has to follow record {number}). "
                "Check whether the file is cut short."
            )
        cursor.advance(window.offset, window.line, list_items=number)
    if window.next_character():
        raise RecipeError(
            f"{window.where}: more follows the end of the list. Put one JSON object on each line; for a chat that is "
            '{"messages": [...]}.'
        )


def _wrapper_key(value: Any) -> str | None:
    """Returns the key under which an object holds a list of records, if it does. A list of messages is one chat."""
    if not isinstance(value, dict) or "text" in value:
        return None
    for key in _WRAPPER_KEYS:
        items = value.get(key)
        if items and isinstance(items, list) and isinstance(items[0], dict) and not {"role", "from"} & set(items[0]):
            return key
    return None


def _unwrapped(where: str, items: list[Any]) -> Iterator[Record]:
    for number, item in enumerate(items, 1):
        record = _record(f"{where}, record {number}", item)
        questions = _squad_questions(record)
        yield from [record] if questions is None else questions


def _squad_questions(article: Record) -> list[Record] | None:
    """Returns a record for each question on an article of SQuAD's published file, or None for any other record."""
    about_article = {key: value for key, value in article.values.items() if key != "paragraphs"}
    questions = []
    try:
        for paragraph in article.values["paragraphs"]:
            for question in paragraph["qas"]:
                values = about_article | {"context": paragraph["context"]} | dict(question)
                questions.append(Record(article.where, values))
    except (KeyError, TypeError, ValueError):
        return None
    return questions


def _record(where: str, value: Any) -> Record:
    if value is None:
        return Record(where, {})
    if not isinstance(value, dict):
        raise RecipeError(
            f'{where}: a record has to be an object such as {{"text": "..."}}, not a {type(value).__name__}.'
        )
    return Record(where, value)


class _Window:
    """The part of a file that is being parsed. It holds little more than the value at hand."""

    def __init__(self, file: File, encoding: str | None, cursor: Cursor) -> None:
        self.offset = cursor.offset  # of the next character, in the file
        self.line = cursor.line
        self._file = file
        self._chunks = files.read_chunks(file, encoding, cursor)
        self._text = ""
        self._index = 0  # of the next character, in `_text`

    @property
    def where(self) -> str:
        return f"{self._file}, line {self.line}"

    def next_character(self) -> str:
        """Moves past white space, and returns the character there. It is empty at the end of the file."""
        while True:
            found = _NOT_SPACE.search(self._text, self._index)
            if found:
                self._move_to(found.start())
                return found[0]
            self._move_to(len(self._text))
            if not self._read_more():
                return ""

    def take(self, character: str) -> bool:
        """Moves past the next character if it is this one, and returns whether it was."""
        if self.next_character() != character:
            return False
        self._move_to(self._index + 1)
        return True

    def take_value(self) -> Any:
        """Parses the next value, and reads on for as long as the window ends inside it."""
        while True:
            try:
                value, end = _parse_value(self._text, self._index, self.where)
                break
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_ATOM
                if may_be_cut and len(self._text) - self._index > MAX_RECORD:
                    raise too_large(self.where) from None
                if not may_be_cut or not self._read_more():
                    raise self._syntax_error(error) from None
        if end - self._index > MAX_RECORD:
            raise too_large(self.where)
        self._move_to(end)
        return value

    def _move_to(self, index: int) -> None:
        self.line += self._text.count("\n", self._index, index)
        self.offset += index - self._index
        self._index = index

    def _read_more(self) -> bool:
        """Doubles the unparsed text, so that a long value is parsed only a few times. Returns False at the end."""
        unparsed = self._text[self._index :]
        wanted = min(len(unparsed), MAX_RECORD + 1 - len(unparsed))
        chunks = []
        added = 0
        for chunk in self._chunks:
            chunks.append(chunk)
            added += len(chunk)
            if added >= wanted:
                break
        if not added:
            return False
        self._text = "".join([unparsed, *chunks])
        self._index = 0
        return True

    def _syntax_error(self, error: json.JSONDecodeError) -> RecipeError:
        lines_further = self._text.count("\n", self._index, error.pos)
        place = f" on line {self.line + lines_further}" if lines_further else ""
        near = self._text[error.pos : error.pos + 20].partition("\n")[0]
        shown = repr(near) if near else "the end of the line"
        return RecipeError(
            f"{self.where}: not valid JSON ({error.msg.removesuffix(' at')}{place}, at {shown}). JSON has double "
            "quotes, and no comments, code fences or commas at the end."
        )


class _Parsed(NamedTuple):
    value: Any
    end: int


def _object_with_every_key(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """json would keep only the last value of a repeated key."""
    fields = dict(pairs)
    if len(fields) == len(pairs) or all(fields[key] == value for key, value in pairs):
        return fields
    keys = named_apart([key for key, _ in pairs])
    return dict(zip(keys, [value for _, value in pairs], strict=True))


_DECODER = json.JSONDecoder(object_pairs_hook=_object_with_every_key)


def _parse_value(text: str, start: int, where: str) -> _Parsed:
    try:
        value, end = _DECODER.raw_decode(text, start)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise _too_deep(where) from None
    except ValueError:
        raise RecipeError(
            f"{where}: a number is past the limit of {sys.get_int_max_str_digits():,} digits. Put it in quotes."
        ) from None
    brackets = text.count("[", start, end) + text.count("{", start, end)
    if brackets > MAX_DEPTH and _depth_of(value) > MAX_DEPTH:
        raise _too_deep(where)
    return _Parsed(value, end)


def _depth_of(value: Any) -> int:
    depth = 0
    containers = [value] if isinstance(value, dict | list) else []
    while containers:
        depth += 1
        children: list[Any] = []
        for container in containers:
            children += container.values() if isinstance(container, dict) else container
        containers = [child for child in children if isinstance(child, dict | list)]
    return depth


def _too_deep(where: str) -> RecipeError:
    return RecipeError(f"{where}: the record is nested past the limit of {MAX_DEPTH} levels. Flatten it.")
