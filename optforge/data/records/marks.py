"""The marks by which a record, a message or a part of a message says that it is not to be learned.

A message that is learned only in part becomes a list of pieces. Once its chat is rendered, each piece is looked up
in the text of that answer, in order, and the tokens that touch an unlearned piece lose their labels.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from optforge.data.records.columns import Fields
from optforge.errors import RecipeError

Span = tuple[int, int]

_WHETHER_LEARNED = ("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "train", "training", "trainable")
_WHETHER_MASKED = ("masked",)
_DETAILS = ("train_detail", "training_detail")
_MEANINGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


class Piece(NamedTuple):
    text: str
    is_learned: bool | None  # None if it has no mark, and follows its message
    is_reasoning: bool = False


def take_mark(fields: Fields) -> bool | None:
    """Whether a message or a part is to be learned, or None if it does not say. Any mark against it counts."""
    answers = []
    for name in (*_WHETHER_LEARNED, *_WHETHER_MASKED):
        value = fields.take(name)
        if value is None:
            continue
        meaning = _meaning_of(value)
        if meaning is None:
            raise RecipeError(
                f"{fields.where}: a message has the {name} {value!r:.40}. Use 1 to learn it and 0 not to."
            )
        answers.append(meaning if name in _WHETHER_LEARNED else not meaning)
    return all(answers) if answers else None


def mark_against_record(fields: Fields) -> str | None:
    """The name of the field that marks a whole record as not to be learned. Other values there may mean anything."""
    unread = fields.rest()
    for name in map(fields.find, _WHETHER_LEARNED):
        if name in unread and _meaning_of(unread[name]) is not None and not _meaning_of(fields.take(name)):
            return name
    return None


def take_details(fields: Fields, content: str) -> list[Piece]:
    """From Axolotl's ranges of characters, which include their end. What no range covers is not learned."""
    details = fields.take(*_DETAILS)
    if not details:
        return []
    pieces = []
    position = 0
    try:
        for detail in sorted(details, key=lambda each: each["begin_offset"]):
            start = max(position, detail["begin_offset"])
            pieces.append(Piece(content[position:start], False))
            position = max(start, detail["end_offset"] + 1)
            pieces.append(Piece(content[start:position], take_mark(Fields((fields.where, detail)))))
    except (KeyError, TypeError):
        raise RecipeError(
            f"{fields.where}: 'train_detail' has to be a list such as "
            '[{"begin_offset": 0, "end_offset": 8, "train": false}].'
        ) from None
    return [*pieces, Piece(content[position:], False)]


def unlearned_spans(pieces: Sequence[Piece], text: str, answer: Span, where: str) -> list[Span]:
    """Where the unlearned pieces lie in `text`, of which `answer` is their message."""
    position, end = answer
    spans = []
    for piece in pieces:
        wanted = piece.text.strip()
        start = text.find(wanted, position, end)
        if start < 0 and not piece.is_learned and not piece.is_reasoning:  # a template may drop the reasoning
            raise RecipeError(
                f"{where}: the chat template rewrites a part of an answer that is marked as not to be learned, so "
                "its tokens cannot be found. Mark the whole message, or set data.template."
            )
        if start >= 0 and wanted:
            position = start + len(wanted)
            if not piece.is_learned:
                spans.append((start, position))
    return spans


def _meaning_of(value: Any) -> bool | None:
    return _MEANINGS.get(str(value).strip().lower())
