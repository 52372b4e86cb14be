"""Reads the fields of a record, with errors that say where the record is."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from optforge.data.notes import Notes
from optforge.data.read.record import MAX_RECORD, Record, is_null, too_large
from optforge.errors import RecipeError

_MEDIA_NAME = re.compile(r"(image|img|picture|photo|video|audio|speech)s?([_ ]?(url|path|file|bytes|data)s?|_?\d+)?")
_MEDIA_VALUE = re.compile(r"data:(image|audio|video)/.*|.*\.(png|jpe?g|webp|gif|bmp|wav|mp3|flac|ogg|mp4)", re.I)
_SOUND = re.compile(r"audio|speech|sampling_rate|\.(wav|mp3|flac|ogg)\b", re.I)
_VIDEO = re.compile(r"video|\.mp4\b", re.I)
_LONGEST_PATH = 2**10
_NAMES_OF_AN_ORIGIN = ("url", "id", "source")  # These say where a text is from, even if that is a picture.
_SURROGATE = re.compile("[\ud800-\udfff]")
_LETTER = re.compile(r"[^\W\d_]")


class Fields:
    """The fields of a record, or of an object inside one.

    It remembers which fields have been taken, so that the user can be told of text that was not used. Names match in
    any letter case, and a name of None matches nothing, so that an optional setting can be passed as it is.
    """

    def __init__(self, record: Record, ignored: Iterable[str] = ()) -> None:
        self.where = record.where
        self.folder = record.folder
        ignored_names = {folded(name) for name in ignored}
        self.values = {name: value for name, value in record.values.items() if folded(name) not in ignored_names}
        self._spellings = {folded(name): name for name in reversed(self.values)}  # The first spelling wins.
        self._taken: set[str] = set()

    def find(self, *names: str | None, filled: bool = True) -> str | None:
        """Returns the first of these names that the record has, as the record spells it.

        A field that is null counts only if `filled` is false.
        """
        for name in filter(None, names):
            spelling = name if name in self.values else self._spellings.get(folded(name))
            if spelling and not (filled and is_null(self.values[spelling])):
                return spelling
        return None

    def take(self, *names: str | None) -> Any:
        """Returns the value of the first of these fields that is filled, or None if none is."""
        name = self.find(*names)
        if name is None:
            return None
        if f"{name} (2)" in self.values:  # The readers rename a repeated field in this way.
            raise RecipeError(f"{self.where}: two fields are named '{name}'. Rename or remove one.")
        self._taken.add(name)
        return self.values[name]

    def value(self, name: str) -> Any:
        """Takes a field that has to be there."""
        value = self.take(name)
        if value is None:
            state = " (empty, null or NaN)" if self.find(name, filled=False) else ""
            raise RecipeError(f"{self.where}: the field '{name}' is missing{state}. Add it, or remove the record.")
        return value

    def text(self, name: str) -> str:
        """Takes a field that has to be there, and to hold text."""
        return as_text(self.value(name), name, self.where)

    def texts(self, *names: str | None) -> list[str]:
        """Takes those of these fields that are there, and returns their texts. A field may hold a list of texts."""
        texts = []
        for name in dict.fromkeys(filter(None, map(self.find, names))):
            for item in as_list(self.take(name)):
                text = as_text(item, name, self.where)
                if text.strip():
                    texts.append(text)
        return texts

    def rest(self) -> dict[str, Any]:
        """Returns the filled fields that have not been taken."""
        return {name: value for name, value in self.values.items() if name not in self._taken and not is_null(value)}

    def note_unused(self, notes: Notes, shown: Sequence[str] = ()) -> None:
        """Notes the fields that hold text and were not taken, and refuses those that hold media.

        A field that only repeats one of the texts in `shown` is not lost, and so is not noted.
        """
        for name, value in self.rest().items():
            if holds_media(name, value):
                listed = name if name.isascii() and name.isidentifier() else "NAME"
                raise RecipeError(
                    f"{self.where}: '{name}' holds {_why_not_read(name, value)} To train without it, set "
                    f"data.ignore_fields=[{listed}]"
                )
            if holds_text(value) and value not in shown:
                notes.note_unused_field(name, self.where)


def sound_or_video_in(described: str) -> str | None:
    """Says why audio or video is refused, if that is what a field's name, a file's name or a part's type describes."""
    if _SOUND.search(described):
        return "audio, which is not read from files. Bring it with data=custom, through the model's own processor."
    if _VIDEO.search(described):
        return "video, which is not read from files. Give some of its frames as images, or bring it with data=custom."
    return None


def _why_not_read(name: str, value: Any) -> str:
    first = as_list(value)[0]
    if isinstance(first, dict):
        first = [*first, first.get("path")]
    described = name if "image" in folded(name) else f"{name} {first!s:.200}"
    return sound_or_video_in(described) or (
        "images, which are read only for a chat or a prompt with its answer, and only from one field. That is "
        "'images', 'image' or data.image_field."
    )


def folded(name: str) -> str:
    """Returns the form of a field's name in which names are compared."""
    return str(name).strip().lower()


def as_list(value: Any) -> list[Any]:
    """Returns a copy of a list, or a list of any other value."""
    return list(value) if isinstance(value, list) else [value]


def as_text(value: Any, name: str, where: str) -> str:
    """Returns the text of the field `name`, with plain newlines. A number counts as text, and all else is refused."""
    if isinstance(value, bool) or not isinstance(value, str | int | float) or is_null(value):
        is_pandas_column = isinstance(value, dict) and "0" in value
        fix = 'Save the table with orient="records".' if is_pandas_column else "Name a text field."
        kind = "null or NaN" if is_null(value) else f"a {type(value).__name__}"
        raise RecipeError(f"{where}: '{name}' holds {kind}, not text. {fix}")
    text = str(value)
    if len(text) > MAX_RECORD:
        raise too_large(where)
    if has_surrogate(text):
        raise RecipeError(f"{where}: '{name}' has half of a surrogate pair, which is no character. Remove it.")
    return text.replace("\r\n", "\n")


def has_surrogate(text: str) -> bool:
    """Whether the text has half of a surrogate pair, which JSON can hold and no tokenizer can read."""
    return not text.isascii() and _SURROGATE.search(text) is not None


def holds_text(value: Any) -> bool:
    """Whether there is a letter anywhere in the value. Ids, scores and dates have none."""
    if isinstance(value, dict):
        return any(map(holds_text, value.values()))
    if isinstance(value, list):
        return any(map(holds_text, value))
    return isinstance(value, str) and bool(_LETTER.search(value))


def holds_media(name: str, value: Any) -> bool:
    """Whether a field holds an image, a sound or a video, judging by its name or by the file that it holds."""
    if isinstance(value, list):
        return any(holds_media(name, item) for item in value)
    if isinstance(value, bool | int | float) or value is None:
        return False
    has_media_name = _MEDIA_NAME.fullmatch(folded(name)) is not None
    if isinstance(value, str):
        if has_media_name and value.strip() not in ("", "[]"):
            return True
        may_be_file = len(value) < _LONGEST_PATH or value.startswith("data:")
        return may_be_file and folded(name) not in _NAMES_OF_AN_ORIGIN and bool(_MEDIA_VALUE.fullmatch(value.strip()))
    if isinstance(value, dict):  # The datasets library stores a file as its bytes and its path.
        return (has_media_name and bool(value)) or isinstance(value.get("bytes"), bytes) or "sampling_rate" in value
    return has_media_name or type(value).__module__.startswith(("PIL.", "torchcodec."))
