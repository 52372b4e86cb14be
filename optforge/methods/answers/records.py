"""Reads preference data: pairs of a chosen and a rejected answer, and single answers with a verdict.

data/records/ turns every form of a pair into the conversation of its chosen side. The rejected side is that same
conversation of the record with its two answers swapped, so both sides get the same system prompt, tools and history.
"""

import os
from dataclasses import replace
from typing import Any, NamedTuple

from optforge.data.field_names import CHATS, CHOSEN, PROMPTS, REJECTED, VERDICTS
from optforge.data.notes import Notes
from optforge.data.read.record import Record
from optforge.data.records.columns import is_preference_pair
from optforge.data.records.conversation import Conversation, is_transcript, split_turns
from optforge.data.records.fields import Fields
from optforge.data.records.forms import pairs_in_message_tree
from optforge.data.records.loss_flags import verdict_of
from optforge.data.tokens.encoder import Encoder
from optforge.errors import RecipeError


class Pair(NamedTuple):
    """Two conversations that begin alike. In each, what follows the prompt is learned."""

    chosen: Conversation
    rejected: Conversation
    margin: float = 0.0  # By how much the chosen one is better, where the record says.


class Judged(NamedTuple):
    """A conversation, and whether its answer is a good one."""

    conversation: Conversation
    is_good: bool


def read_pairs(record: Record, encoder: Encoder, notes: Notes) -> list[Pair]:
    """Returns a record's pair, or one for each question of a tree of messages that has ranked answers."""
    of_tree = pairs_in_message_tree(record)
    if of_tree is not None:
        if not of_tree:
            notes.leave_out("no question in its tree has two ranked answers", record.where)
        pairs = [_pair(encoder.fields_of(each, notes), encoder, notes) for each in of_tree]
        return [pair for pair in pairs if pair]

    fields = encoder.fields_of(record, notes)
    if not is_preference_pair(fields):
        raise _no_pair(fields)
    pair = _pair(fields, encoder, notes)
    return [pair] if pair else []


def read_judged(record: Record, encoder: Encoder, notes: Notes) -> list[Judged]:
    """Returns a record's last answer with its verdict. A pair gives a good answer and a bad one."""
    is_tree = pairs_in_message_tree(record) is not None
    if is_tree or is_preference_pair(encoder.fields_of(record, Notes())):
        judged = []
        for pair in read_pairs(record, encoder, notes):
            judged += [Judged(pair.chosen, is_good=True), Judged(pair.rejected, is_good=False)]
        return judged

    fields = encoder.fields_of(record, notes)
    name = fields.find(encoder.settings.label_field) if encoder.settings.label_field else fields.find(*VERDICTS)
    if name is None:
        raise RecipeError(
            f"{fields.where}: method=kto needs a true or false '{encoder.settings.label_field or 'label'}' beside each "
            "answer. Name that field with data.label_field. If all the answers are good ones, use method=sft."
        )
    is_good = verdict_of(fields.values[name])
    if is_good is None:
        raise RecipeError(f"{fields.where}: '{name}' is {fields.values[name]!r:.40}. Use true or false, or 1 or 0.")
    others = {key: value for key, value in fields.values.items() if key != name}
    conversation = encoder.read_conversation(Fields(record._replace(values=others)), notes)
    if conversation is None:
        return []
    [with_last_answer] = split_turns(conversation, "last")
    return [Judged(with_last_answer, is_good)]


def _pair(fields: Fields, encoder: Encoder, notes: Notes) -> Pair | None:
    """Returns None for a pair that is left out. `notes` then has the reason."""
    settings = encoder.settings
    if settings.target_field:
        raise RecipeError("data.target_field names one answer, and this method compares two. Drop it.")
    chosen_name = str(fields.find(*CHOSEN))
    rejected_name = str(fields.find(*REJECTED))
    values = fields.values
    if values[chosen_name] == values[rejected_name]:
        notes.leave_out("its two answers are the same", fields.where)
        return None
    margin = _take_margin(fields)

    has_prompt = fields.find(*CHATS, *PROMPTS) or encoder.columns.source not in (chosen_name, rejected_name)
    if not has_prompt and _is_plain_text(values[chosen_name]) and _is_plain_text(values[rejected_name]):
        pair = _texts_that_begin_alike(fields.text(chosen_name), fields.text(rejected_name), encoder)
        fields.note_unused(notes)
        return pair._replace(margin=margin)

    chosen = encoder.read_conversation(fields, notes)
    if chosen is None:
        return None
    swapped = values | {chosen_name: values[rejected_name], rejected_name: values[chosen_name]}
    rejected = encoder.read_conversation(Fields(Record(fields.where, swapped)), Notes())
    if rejected is None:
        notes.leave_out("its rejected answer is empty, or marked as not to be learned", fields.where)
        return None
    return Pair(chosen, rejected, margin)


def _take_margin(fields: Fields) -> float:
    margin = fields.take("margin")
    try:
        return 0.0 if margin is None else float(margin)
    except (TypeError, ValueError):
        raise RecipeError(f"{fields.where}: 'margin' is {margin!r:.40}. Use a number, or remove it.") from None


def _is_plain_text(value: Any) -> bool:
    return isinstance(value, str) and not is_transcript(value)


def _texts_that_begin_alike(chosen: str, rejected: str, encoder: Encoder) -> Pair:
    """With no prompt, the words that two texts begin with are the prompt: "The sky is" before " blue." or " green."."""
    common = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (These are texts, and not paths.)
    prompt = common[: max(0, common.rfind(" "), common.rfind("\n"))]
    tokenizer = encoder.tokenizer
    eos = tokenizer.special_id("eos")
    opening = tokenizer.decode(tokenizer.opening(), special=True)
    closing = "" if eos is None else tokenizer.decode([eos], special=True)
    base = Conversation([], learned=frozenset({1}), is_written_out=True)

    def side(text: str) -> Conversation:
        question = {"role": "user", "content": opening + prompt.removeprefix(opening)}
        answer = {"role": "assistant", "content": text[len(prompt) :].removesuffix(closing) + closing}
        return replace(base, messages=[question, answer])

    return Pair(side(chosen), side(rejected))


def _no_pair(fields: Fields) -> RecipeError:
    """Names the method that takes a record of this form."""
    verdict = fields.find(*VERDICTS)
    if fields.find(*CHOSEN, *REJECTED, filled=False):
        fix = "Give it both, or remove the record."
    elif verdict and verdict_of(fields.values[verdict]) is not None:
        fix = f"It has one answer, which '{verdict}' calls good or bad. Use method=kto."
    else:
        fix = "To learn its answers as they are, use method=sft."
    return RecipeError(f"{fields.where}: this method needs a 'chosen' and a 'rejected' answer in each record. {fix}")
