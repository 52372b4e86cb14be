"""Works out what a record holds, and reads its fields with errors that say where."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from optforge.data.notes import Notes
from optforge.data.read import files
from optforge.data.read.files import Record
from optforge.errors import RecipeError, suggest
from optforge.recipe.data import DataSettings

CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "question", "instruction", "query", "problem", "input", "inputs")
ANSWERS = (
    *("answer", "completion", "response", "target", "output", "solution"),
    *("answers", "targets", "outputs", "generation", "answer_key"),
)
CHOSEN = ("chosen", "chosen_response", "chosen_messages", "preferred_output")
REJECTED = ("rejected", "rejected_response", "rejected_messages", "non_preferred_output")
SEGMENTS = "segments"  # of a text that has its own template written out
_TEXTS = ("text", "sentence", "content")
_LABELS = ("label", "labels", "class")
_TEXT_PAIRS = [("premise", "hypothesis"), ("text", "text_pair"), ("question", "sentence"), ("question", "passage")] + [
    (stem + first, stem + second)
    for stem in ("sentence", "question", "text")
    for first, second in (("1", "2"), ("_1", "_2"), ("_a", "_b"))
]
USUAL_NAMES = frozenset(
    (
        *CHATS,
        *PROMPTS,
        *ANSWERS,
        *CHOSEN,
        *REJECTED,
        *_TEXTS,
        *_LABELS,
        *(name for pair in _TEXT_PAIRS for name in pair),
    )
)
_MEDIA_NAME = re.compile(r"(image|img|picture|photo|video|audio|speech)s?([_ ]?(url|path|file|bytes|data)s?|_?\d+)?")
_MEDIA_VALUE = re.compile(r"data:(image|audio|video)/.*|.*\.(png|jpe?g|webp|gif|bmp|wav|mp3|flac|ogg|mp4)", re.I)
_SURROGATE = re.compile("[\ud800-\udfff]")
_LIST = re.compile(r"\s*\[\s*\{")
_LETTER = re.compile(r"[^\W\d_]")


@dataclass(frozen=True)
class Columns:
    """As the first record has them."""

    kind: Literal["text", "conversation", "labelled"]
    source: str
    target: str = ""
    second: str | None = None  # of a pair of texts to classify


class Fields:
    """A record that remembers which of its fields were read, so that the rest can be named."""

    def __init__(self, record: Record, ignored: Iterable[str] = ()) -> None:
        self.where = record[0]
        skipped = {_key(name) for name in ignored}
        self.values = {name: value for name, value in record[1].items() if _key(name) not in skipped}
        self._names = {_key(name): name for name in reversed(self.values)}
        self._used: set[str] = set()

    def find(self, *names: str | None, filled: bool = True) -> str | None:
        """The first of these that the record has, in any letter case."""
        found = (name if name in self.values else self._names.get(_key(name)) for name in names if name)
        return next((name for name in found if name and not (filled and _is_null(self.values[name]))), None)

    def column(self, given: str | None, usual: Iterable[str], key: str) -> str:
        names = [given] if given else list(usual)
        if name := self.find(*names) or self.find(*names, filled=False):
            return name
        problem = f"there is no field '{given}'" if given else f"no field is named {_either(names[:5])}"
        # Only a field that would be accepted is offered.
        unread = self.rest().items()
        offered = [name for name, value in unread if key == "label_field" or _is_readable(value)]
        if not offered and not given:
            raise RecipeError(
                f"{self.where}: {problem}, and no other field holds text or a list of messages. Write the records as "
                '{"prompt": ..., "answer": ...} or {"messages": [...]}.'
            )
        raise RecipeError(f"{self.where}: {problem}. Set data.{key}. {suggest(given or '', offered or self.values)}")

    def take(self, *names: str | None) -> Any:
        name = self.find(*names)
        if name is None:
            return None
        if f"{name} (2)" in self.values:
            raise RecipeError(f"{self.where}: two fields are named '{name}'. Rename or remove one.")
        self._used.add(name)
        return self.values[name]

    def value(self, name: str) -> Any:
        value = self.take(name)
        if value is None:
            state = " (empty, null or NaN)" if self.find(name, filled=False) else ""
            raise RecipeError(f"{self.where}: the field '{name}' is missing{state}. Add it, or remove the record.")
        return value

    def text(self, name: str) -> str:
        return as_text(self.value(name), name, self.where)

    def texts(self, *names: str | None) -> list[str]:
        """What these optional fields hold. One may hold several texts."""
        taken = {name: self.take(name) for name in map(self.find, names) if name}
        items = [(name, x) for name, value in taken.items() for x in (value if isinstance(value, list) else [value])]
        return [text for name, item in items if (text := as_text(item, name, self.where)).strip()]

    def rest(self) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if name not in self._used and not _is_null(value)}

    def note_unused(self, notes: Notes, shown: Sequence[str] = ()) -> None:
        """A field that only repeats one of the texts `shown` is not lost."""
        for name, value in self.rest().items():
            if holds_media(name, value):
                listed = name if name.isascii() and name.isidentifier() else "NAME"
                raise RecipeError(
                    f"{self.where}: '{name}' holds images, audio or video, and this job reads only text. To train on "
                    f"the text alone, set data.ignore_fields=[{listed}]"
                )
            if holds_text(value) and value not in shown:
                notes.pass_over(name, self.where)


def find_columns(first: Record, settings: DataSettings, objective: str) -> Columns:
    fields = Fields(first, settings.ignore_fields)
    if objective in ("classification", "image"):
        return _labelled(fields, settings, objective)
    preference = fields.find(*CHOSEN) and fields.find(*REJECTED)
    answered = settings.target_field or fields.find(*ANSWERS, filled=False) or preference
    usual = CHATS + (PROMPTS if answered else PROMPTS[:3]) + _TEXTS + (CHOSEN if preference else PROMPTS[3:])
    source = fields.column(settings.field, (*usual, SEGMENTS), "field")
    if is_chat(source, fields.values[source]) and not settings.target_field:
        return Columns("conversation", source)
    if preference and (settings.preferred or not settings.field) and not settings.target_field:
        return Columns("conversation", source)
    if settings.target_field or (_key(source) in PROMPTS and not settings.field):
        fields.take(source)  # so that it is not offered as the answer too
        return Columns("conversation", source, fields.column(settings.target_field, ANSWERS, "target_field"))
    return Columns("text", source)


def _labelled(fields: Fields, settings: DataSettings, objective: str) -> Columns:
    given = settings.field and _key(settings.field)
    pairs = (pair for pair in _TEXT_PAIRS if given in (None, pair[0]))
    first, second = next((pair for pair in pairs if all(fields.find(n, filled=False) for n in pair)), (None, None))
    source = fields.column(settings.field or first, ("image", "img") if objective == "image" else _TEXTS, "field")
    return Columns("labelled", source, fields.column(settings.label_field, _LABELS, "label_field"), second)


def is_chat(name: str, value: Any) -> bool:
    """A table's cell holds the list of messages as JSON text."""
    return isinstance(value, list) or (isinstance(value, str) and _key(name) in CHATS and bool(_LIST.match(value)))


def as_text(value: Any, name: str, where: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or _is_null(value):
        by_column = isinstance(value, dict) and "0" in value
        fix = 'Save the table with orient="records".' if by_column else "Name a text field."
        kind = "null or NaN" if _is_null(value) else f"a {type(value).__name__}"
        raise RecipeError(f"{where}: '{name}' holds {kind}, not text. {fix}")
    text = str(value)
    if len(text) > files.MAX_RECORD:
        raise files.too_large(where)
    if not text.isascii() and _SURROGATE.search(text):
        raise RecipeError(f"{where}: '{name}' has half of a surrogate pair, which is no character. Remove it.")
    return text.replace("\r\n", "\n")


def holds_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(holds_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_LETTER.search(value))


def holds_media(name: str, value: Any) -> bool:
    """By its name, or by holding a picture's or a sound's file. A `url` says where a text is from."""
    if isinstance(value, list):
        return any(holds_media(name, item) for item in value)
    if isinstance(value, bool | int | float) or value is None:
        return False
    is_named = _MEDIA_NAME.fullmatch(_key(name)) is not None
    if isinstance(value, str):
        may_be_file = (len(value) < 2**10 or value.startswith("data:")) and _key(name) not in ("url", "id", "source")
        is_file = may_be_file and _MEDIA_VALUE.fullmatch(value.strip()) is not None
        return is_file or (is_named and value.strip() not in ("", "[]"))
    if isinstance(value, dict):  # the datasets library stores a file as its bytes and its path
        return (is_named and bool(value)) or isinstance(value.get("bytes"), bytes) or "sampling_rate" in value
    return is_named or type(value).__module__.startswith(("PIL.", "torchcodec."))


def is_empty(record: Record) -> bool:
    return all(map(_is_null, record[1].values()))


def label_of(record: Record, name: str) -> int | str:
    value = Fields(record).value(name)
    text = str(int(value) if isinstance(value, bool) else value).strip()
    if text.removesuffix(".0").isdecimal() and len(text) < 10:
        return int(text.removesuffix(".0"))
    if not isinstance(value, str) or not text or text.lstrip("-").replace(".", "").isdecimal():
        raise RecipeError(
            f"{record[0]}: the label {value!r:.60} is neither a name nor a class number from 0 up. Correct it."
        )
    return text


def _is_readable(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(isinstance(turn, dict) and {"role", "from"} & set(turn) for turn in value)
    return isinstance(value, str | int | float) and not isinstance(value, bool)


def _key(name: str) -> str:
    return str(name).strip().lower()


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value - value != 0)  # NaN and the infinities


def _either(names: list[str]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}"
