"""Works out what a record holds, and reads its fields with errors that say where."""

import warnings
from dataclasses import dataclass
from typing import Any, Literal

from optforge.data.files import Record
from optforge.errors import RecipeError, suggest
from optforge.interface import Interface
from optforge.recipe.job import DataSettings

_CHATS = ("messages", "conversations")
_PROMPTS = ("prompt", "question", "instruction")
_ANSWERS = ("answer", "completion", "response", "target", "output")
_TEXTS = ("text", "sentence", "content")
_LABELS = ("label", "labels", "class")
_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Columns:
    kind: Literal["text", "chat", "pair", "labelled"]
    source: str
    target: str = ""


def find_columns(first: Record, settings: DataSettings, interface: Interface) -> Columns:
    where, fields = first

    def column(given: str | None, usual: tuple[str, ...], key: str) -> str:
        name = given or next((name for wanted in usual for name in fields if str(name).lower() == wanted), None)
        if name is None or name not in fields:
            problem = f"there is no field '{name}'" if name else "no field has one of the usual names"
            raise RecipeError(f"{where}: {problem}. Set data.{key}. {suggest(name or '', fields)}")
        return name

    if interface.objective in ("classification", "image"):
        usual = ("image", "img") if interface.objective == "image" else _TEXTS
        return Columns(
            "labelled", column(settings.field, usual, "field"), column(settings.label_field, _LABELS, "label_field")
        )
    source = column(settings.field, _CHATS + _PROMPTS + _TEXTS, "field")
    if isinstance(fields[source], list):
        return Columns("chat", source)
    if settings.target_field or (source.lower() in _PROMPTS and not settings.field):
        return Columns("pair", source, column(settings.target_field, _ANSWERS, "target_field"))
    return Columns("text", source)


def value_of(record: Record, name: str) -> Any:
    where, fields = record
    if fields.get(name) is None:
        raise RecipeError(f"{where}: the field '{name}' is missing. Add it, or remove the record.")
    return fields[name]


def text_of(record: Record, name: str) -> str:
    value = value_of(record, name)
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise RecipeError(f"{record[0]}: '{name}' holds a {type(value).__name__}, not text. Name a text field.")
    text = str(value)
    if not text.isascii() and any("\ud800" <= character <= "\udfff" for character in text):
        raise RecipeError(f"{record[0]}: '{name}' has half of a surrogate pair, which is no character. Remove it.")
    return text.replace("\r\n", "\n")


def messages_of(record: Record, name: str) -> list[dict[str, str]]:
    where, turns, messages = record[0], value_of(record, name), []
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise RecipeError(f'{where}: \'{name}\' has to be a list of messages such as {{"role": ..., "content": ...}}.')
    for turn in turns:
        role_key, content_key = ("from", "value") if "from" in turn else ("role", "content")
        role = text_of((where, turn), role_key)
        messages.append({"role": _ROLES.get(role, role), "content": text_of((where, turn), content_key)})
    if not any(message["role"] == "assistant" for message in messages[1:]):
        raise RecipeError(f"{where}: the chat has no reply from the role 'assistant' to learn. Add one, or remove it.")
    return messages


def label_of(record: Record, name: str) -> int | str:
    value = value_of(record, name)
    text = str(int(value) if isinstance(value, bool) else value).strip()
    if text.removesuffix(".0").isdecimal():
        return int(text.removesuffix(".0"))
    if not isinstance(value, str) or not text or text.lstrip("-").replace(".", "").isdecimal():
        raise RecipeError(
            f"{record[0]}: the label {value!r} is neither a name nor a class number from 0 up. Correct it."
        )
    return text


def number_classes(labels: dict[int | str, str], interface: Interface) -> dict[int | str, int]:
    """Numbers stay. Names take the model's own numbers if it knows them all, and else count up in sorted order.

    `labels` says where each is found.
    """
    if all(isinstance(label, int) for label in labels):
        ids = {label: int(label) for label in labels}
    elif all(label in interface.class_ids for label in labels):
        ids = {label: interface.class_ids[str(label)] for label in labels}
    else:
        ids = {label: index for index, label in enumerate(sorted(labels, key=str))}
        if any(isinstance(label, int) for label in labels):  # more often a stray "n/a" than digits among letters
            name = next(label for label in labels if isinstance(label, str))
            warnings.warn(
                f"{labels[name]}: the label {name!r} is a name, and others are numbers. All count as names, which "
                f"makes {len(ids)} classes. If it stands for a missing label, remove the record.",
                stacklevel=2,
            )
    needed = max(ids.values()) + 1
    if interface.classes is not None and needed > interface.classes:
        raise RecipeError(
            f"The data has {needed} classes and the model {interface.classes}. Set model.classes={needed}."
        )
    return ids
