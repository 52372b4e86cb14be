"""The flags by which a record, a message or a part of a message says that it is not to be learned.

Each tool has its own name for the flag, such as `"weight": 0` or `"train": false`. A message that is learned only in
part keeps a list of its parts:

    [{"text": "Red? No,", "train": false}, {"text": " blue."}]    ->    Red? No,« blue.»

Once its chat is rendered, each part is looked up in the text of that answer, in order, and the tokens that touch an
unlearned part lose their labels.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from optforge.data.field_names import CHOSEN, VERDICTS
from optforge.data.notes import Notes
from optforge.data.read.record import Record
from optforge.data.records.fields import Fields
from optforge.errors import RecipeError
from optforge.recipe.data import DataSettings

_TRUE_IF_LEARNED = ("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "train", "training", "trainable")
_TRUE_IF_MASKED = ("masked",)
_RANGES = ("train_detail", "training_detail")
_WORDS = {"true": True, "false": False}
_FLAGS = _WORDS | {"1": True, "1.0": True, "0": False, "0.0": False}
_VERDICTS_ON_ANSWERS = _FLAGS | {"-1": False}


class Span(NamedTuple):
    """The characters `text[start:stop]` of some text."""

    start: int
    stop: int

    def overlaps(self, other: "Span") -> bool:
        """Whether the two have a character in common."""
        return self.start < other.stop and other.start < self.stop


class MessagePart(NamedTuple):
    """A part of a message's text or of its reasoning."""

    text: str
    is_learned: bool | None  # None if it has no flag, and follows its message
    is_reasoning: bool = False


def take_flag(fields: Fields) -> bool | None:
    """Returns whether a message or a part is to be learned, or None if it does not say. Any flag against it counts."""
    votes = []
    for name in (*_TRUE_IF_LEARNED, *_TRUE_IF_MASKED):
        value = fields.take(name)
        if value is None:
            continue
        flag = _FLAGS.get(_spelling_of(value))
        if flag is None:
            raise RecipeError(
                f"{fields.where}: a message has the {name} {value!r:.40}. Use 1 to learn it and 0 not to."
            )
        votes.append(flag if name in _TRUE_IF_LEARNED else not flag)
    return all(votes) if votes else None


def take_ranges(fields: Fields, content: str) -> list[MessagePart]:
    """Splits a message by Axolotl's ranges of characters, which include their end. What none covers is not learned."""
    ranges = fields.take(*_RANGES)
    if not ranges:
        return []
    parts = []
    position = 0
    try:
        for entry in sorted(ranges, key=lambda each: each["begin_offset"]):
            start = max(position, entry["begin_offset"])
            stop = max(start, entry["end_offset"] + 1)
            parts.append(MessagePart(content[position:start], is_learned=False))
            parts.append(MessagePart(content[start:stop], take_flag(Fields(Record(fields.where, entry)))))
            position = stop
    except (KeyError, TypeError):
        raise RecipeError(
            f"{fields.where}: 'train_detail' has to be a list such as "
            '[{"begin_offset": 0, "end_offset": 8, "train": false}].'
        ) from None
    parts.append(MessagePart(content[position:], is_learned=False))
    return parts


def is_to_be_learned(fields: Fields, settings: DataSettings, notes: Notes, has_answer: bool) -> bool:
    """Whether a whole record is learned, which a flag or the label of KTO's data may deny. `notes` gets the reason.

    Beside plain text, a label of 0 or 1 is more often a class. So it is a verdict only if the record `has_answer`.
    """
    flag = _take_flag_against_record(fields)
    if flag:
        notes.leave_out(f"'{flag}' marks it as not to be learned", fields.where)
        return False

    name = fields.find(*VERDICTS)
    if name is None or name == fields.find(settings.target_field):
        return True
    value = fields.values[name]
    verdicts = _VERDICTS_ON_ANSWERS if has_answer or settings.preferred else _WORDS
    is_good = verdicts.get(_spelling_of(value))
    if is_good is None:
        if settings.preferred and not fields.find(*CHOSEN):
            raise RecipeError(f"{fields.where}: data.preferred needs a true or false '{name}', not {value!r:.40}.")
        return True

    fields.take(name)
    if is_good:
        return True
    if not settings.preferred:
        raise RecipeError(
            f"{fields.where}: '{name}' is {str(value).lower()}, which in preference data marks a bad answer. Use "
            "method=kto to learn from both kinds, or data.preferred=true to train on the good answers alone. (If the "
            "label means something else, list it in data.ignore_fields.)"
        )
    notes.leave_out("it is labelled as bad", fields.where)
    return False


def verdict_of(value: Any) -> bool | None:
    """Returns whether a label calls its answer good, or None if it is no such label."""
    return _VERDICTS_ON_ANSWERS.get(_spelling_of(value))


def unlearned_spans(parts: Sequence[MessagePart], text: str, answer: Span, where: str) -> list[Span]:
    """Finds the unlearned parts of a message in `text`, in which the message has the span `answer`."""
    position = answer.start
    spans = []
    for part in parts:
        wanted = part.text.strip()
        start = text.find(wanted, position, answer.stop)
        if start < 0 and not part.is_learned and not part.is_reasoning:  # A template may drop the reasoning.
            raise RecipeError(
                f"{where}: the chat template rewrites a part of an answer that is marked as not to be learned, so "
                "its tokens cannot be found. Mark the whole message, or set data.template."
            )
        if start >= 0 and wanted:
            position = start + len(wanted)
            if not part.is_learned:
                spans.append(Span(start, position))
    return spans


def _take_flag_against_record(fields: Fields) -> str | None:
    """Returns the name of a field that says false. In a record, a value such as 0.7 may mean anything, and stays."""
    unread = fields.rest()
    for name in filter(None, map(fields.find, _TRUE_IF_LEARNED)):
        if name not in unread or _spelling_of(unread[name]) not in _FLAGS:
            continue
        if not _FLAGS[_spelling_of(fields.take(name))]:
            return name
    return None


def _spelling_of(value: Any) -> str:
    return str(value).strip().lower()
