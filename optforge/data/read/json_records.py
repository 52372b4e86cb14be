"""Records of a JSON file, one at a time: JSON Lines, a list, or a list inside an object."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from optforge.data.read import files
from optforge.data.read.files import File, Record
from optforge.data.read.position import ReadPosition
from optforge.errors import RecipeError

MAX_DEPTH = 100
_WRAPPERS = ("data", "records", "rows", "examples", "instances", "items")
_SPACE = re.compile("[\\s\ufeff]*")  # files that were joined have a byte order mark each


def read_json(file: File, encoding: str | None, tape: ReadPosition | None = None) -> Iterator[Record]:
    cursor, first = _Cursor(file, encoding, tape), not (tape and tape.position)
    if (tape and tape.number) or (first and cursor.take("[")):
        yield from _listed(cursor, tape.number if tape else 0)
        return
    while cursor.next_character():
        where, value = cursor.where, cursor.value()
        if first and (key := _wrapper_key(value)) and not cursor.next_character():
            yield from _unwrapped(f"{file}, '{key}'", value[key])
        else:
            yield _record(where, value)
        first = False
        cursor.passed()


def parse_json(text: str, where: str) -> Any:
    """JSON that a field holds as text. Raises JSONDecodeError for text that is something else."""
    value, end = _parsed(text.strip(), 0, where)
    if end < len(text.strip()):
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def _listed(cursor: "_Cursor", number: int) -> Iterator[Record]:
    while not cursor.take("]"):
        number += 1
        where, value = f"{cursor.where}, record {number}", cursor.value()
        if isinstance(value, str | list):
            value = {"text" if isinstance(value, str) else "messages": value}
        yield _record(where, value)
        if not cursor.take(",") and cursor.next_character() != "]":
            raise RecipeError(
                f"{cursor.where}: not valid JSON (a comma or the closing ] has to follow record {number}). "
                "Check whether the file is cut short."
            )
        cursor.passed(number)
    if cursor.next_character():
        raise RecipeError(
            f"{cursor.where}: more follows the end of the list. Put one JSON object on each line; for a chat that is "
            '{"messages": [...]}.'
        )


def _wrapper_key(value: Any) -> str | None:
    for key in _WRAPPERS if isinstance(value, dict) and "text" not in value else ():
        items = value.get(key)
        if items and isinstance(items, list) and isinstance(items[0], dict) and not {"role", "from"} & set(items[0]):
            return key
    return None


def _unwrapped(where: str, items: list[Any]) -> Iterator[Record]:
    for number, item in enumerate(items, 1):
        place, fields = _record(f"{where}, record {number}", item)
        try:  # SQuAD, as it is published
            questions = [(part["context"], dict(q)) for part in fields["paragraphs"] for q in part["qas"]]
        except (KeyError, TypeError, ValueError):
            yield place, fields
        else:
            shared = {key: value for key, value in fields.items() if key != "paragraphs"}
            yield from ((place, {**shared, "context": context, **question}) for context, question in questions)


def _record(where: str, value: Any) -> Record:
    if value is None:
        return where, {}
    if not isinstance(value, dict):
        raise RecipeError(
            f'{where}: a record has to be an object such as {{"text": "..."}}, not a {type(value).__name__}.'
        )
    return where, value


class _Cursor:
    """Holds little more of the file than the value at hand."""

    def __init__(self, file: File, encoding: str | None, tape: ReadPosition | None) -> None:
        self.file, self.chunks, self.tape = file, files.read_chunks(file, encoding, tape), tape
        self.text, self.position, self.line = "", 0, tape.line if tape else 1

    def passed(self, number: int = 0) -> None:
        if self.tape:
            self.tape.passed(self.tape.delivered - len(self.text) + self.position, self.line, number)

    @property
    def where(self) -> str:
        return f"{self.file}, line {self.line}"

    def next_character(self) -> str:
        """Moves past white space. Empty at the end of the file."""
        while True:
            self._move(_SPACE.match(self.text, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self.text) or not self._read_more():
                return self.text[self.position : self.position + 1]

    def take(self, character: str) -> bool:
        found = self.next_character() == character
        self.position += found
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _parsed(self.text, self.position, self.where)
            except json.JSONDecodeError as error:
                ran_out = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if ran_out and len(self.text) - self.position > files.MAX_RECORD:
                    raise files.too_large(self.where) from None
                if not (ran_out and self._read_more()):
                    raise self._syntax_error(error) from None
            else:
                if end - self.position > files.MAX_RECORD:
                    raise files.too_large(self.where)
                self._move(end)
                return value

    def _move(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long value is parsed only a few times."""
        parts, size = [self.text[self.position :]], 0
        for chunk in self.chunks:
            parts.append(chunk)
            size += len(chunk)
            if size >= min(len(parts[0]), files.MAX_RECORD + 1 - len(parts[0])):
                break
        if size:
            self.text, self.position = "".join(parts), 0
        return size > 0

    def _syntax_error(self, error: json.JSONDecodeError) -> RecipeError:
        lines = self.text.count("\n", self.position, error.pos)
        place = f" on line {self.line + lines}" if lines else ""
        near = self.text[error.pos : error.pos + 20].partition("\n")[0]
        return RecipeError(
            f"{self.where}: not valid JSON ({error.msg.removesuffix(' at')}{place}, at "
            f"{repr(near) if near else 'the end of the line'}). JSON has double quotes, and no comments, code fences "
            "or commas at the end."
        )


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) == len(pairs) or all(fields[key] == value for key, value in pairs):
        return fields
    return dict(zip(files.named_apart([key for key, _ in pairs]), (value for _, value in pairs), strict=True))


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def _parsed(text: str, start: int, where: str) -> tuple[Any, int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
        if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH and _too_deep(value):
            raise RecursionError
    except RecursionError:
        raise RecipeError(f"{where}: the record is nested past the limit of {MAX_DEPTH} levels. Flatten it.") from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise RecipeError(
            f"{where}: a number is past the limit of {sys.get_int_max_str_digits():,} digits. Put it in quotes."
        ) from None
    return value, end


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        if not level:
            return False
        level = [child for children in level for child in children]
    return True
