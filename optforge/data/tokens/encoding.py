"""One record becomes tokens and labels. Nothing here touches a file or a cache."""

import bisect
import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from optforge.data.chat.openings import Openings
from optforge.data.chat.template import ChatTemplate, TemplateRefusedError
from optforge.data.chat.turns import Turns
from optforge.data.notes import Notes
from optforge.data.read.files import Record
from optforge.data.records.columns import Columns, Fields, label_of
from optforge.data.records.conversation import Conversation, read_conversation, split_turns
from optforge.data.records.forms import in_usual_form
from optforge.data.records.labels import Classes
from optforge.data.records.marks import Span, unlearned_spans
from optforge.errors import RecipeError
from optforge.interface import IGNORE, Tokenizer
from optforge.recipe.data import DataSettings

# Tokenizing takes a hundred times a text's size in memory, so only this much is read of a text that will be cut.
_CHARACTERS_AT_LEAST = 2**20
_CHARACTERS_A_TOKEN = 32


@dataclass(frozen=True)
class Example:
    """For a causal model the labels are shifted. A classifier's are its class, and where the second text starts."""

    ids: list[int]
    labels: list[int]
    length: int  # the seq_len that would hold it whole


class Encoder:
    def __init__(
        self, columns: Columns, classes: Classes, settings: DataSettings, tokenizer: Tokenizer, objective: str,
        seq_len: int,
    ) -> None:  # fmt: skip
        self.columns, self.classes, self.settings = columns, classes, settings
        self.tokenizer, self.objective, self.seq_len = tokenizer, objective, seq_len
        self.template = tokenizer.chat_template() if objective == "causal" else None  # with any preamble, once used
        self._reach = max(_CHARACTERS_AT_LEAST, seq_len * _CHARACTERS_A_TOKEN)
        self._openings: Any = functools.cache(lambda tokenizer: Openings(Turns(tokenizer)))
        if objective == "masked":
            raise RecipeError("A masked model trains on plain text. Name its column with data.field, and no target.")

    def __call__(self, record: Record, notes: Notes) -> list[Example]:
        """None for a record that is left out, and several for a chat whose answers each get a sample."""
        if self.columns.kind == "labelled":
            return [self._labelled(record, Fields(record, self.settings.ignore_fields), notes)]
        fields = Fields(in_usual_form(record, self.settings, notes), self.settings.ignore_fields)
        conversation = read_conversation(fields, self.columns, self.settings, notes)
        if conversation is None:
            return []
        turns = self.settings.turns
        if turns == "all" and self.template and len(conversation.learned) > 1 and not conversation.is_written_out:
            with _refused_by_template(fields.where):
                if self._openings(self._chat_template.tokenizer_for(conversation)).needs_a_sample_for_each:
                    turns = "each"
        return [self.encode(part, fields.where, notes) for part in split_turns(conversation, turns)]

    def encode(self, conversation: Conversation, where: str, notes: Notes) -> Example:
        for message in conversation.messages:
            notes.check_accents(message["content"], where)
        if self.objective == "seq2seq" and (conversation.pieces or conversation.is_written_out):
            raise RecipeError(f"{where}: only a causal model can learn a part of a text. Mark whole messages.")
        if conversation.is_written_out:
            ids, labels, unread = self._written_out(conversation, where)
        elif self.template:
            text, spans = self._through_template(conversation, where, notes)
            ids, labels, unread = self._labelled_spans(
                text, spans, where, self._unlearned(conversation, text, spans, where)
            )
        elif conversation.is_chat or conversation.tools or any("tool_calls" in m for m in conversation.messages):
            fix = "Set data.template to a Jinja file or a chat model's name."
            raise RecipeError(
                f"{where}: chats and tools need a chat template, and "
                + (f"the tokenizer has none. {fix}" if self.objective == "causal" else "a causal model. Use one.")
            )
        elif self.objective == "seq2seq":
            *asked, answer = map(_plain_text, conversation.messages)
            (ids, _, length), (labels, _, answer_length) = self._framed("\n".join(asked)), self._framed(answer)
            return Example(ids, labels, max(length, answer_length))
        else:
            ids, labels, unread = self._joined(conversation, where)
        return Example(ids[:-1][: self.seq_len], labels[1:][: self.seq_len], len(ids) - 1 + unread)

    @functools.cached_property
    def _chat_template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def _through_template(self, conversation: Conversation, where: str, notes: Notes) -> tuple[str, list[Span]]:
        tokenizer = self._chat_template.tokenizer_for(conversation)
        with _refused_by_template(where):
            openings = self._openings(tokenizer)
            turns = openings.turns
            text, spans = openings.as_served(conversation, *turns(conversation))
        if tokenizer is not self.tokenizer:
            self.template = tokenizer.chat_template()
        self._chat_template.note_changes(conversation, text, where, notes)
        if turns.closing and turns.end_token is None:
            notes.remark(
                f"The chat template ends an answer with {turns.closing!r}, which is no single token, so other programs "
                "will not stop generating there. Add it to the tokenizer, or end answers with eos_token.",
                where,
            )
        elif spans and turns.closing and not any(turns.end_text in text[a:b] for a, b in spans[-2:]):
            notes.remark(
                "The chat template's generation marks leave out the end token, so the model does not learn to stop. "
                "Move it inside them, in a copy given as data.template.",
                where,
            )
        return text, spans

    def _unlearned(self, conversation: Conversation, text: str, spans: list[Span], where: str) -> list[Span]:
        """The parts of its answers that are marked as not to be learned, in its text with those learned spans."""
        found = []
        for index in sorted(conversation.learned & conversation.pieces.keys()):
            turns = self._openings(self._chat_template.tokenizer_for(conversation)).turns
            _, of_all = turns(conversation)
            _, of_this = turns(replace(conversation, learned=frozenset([index])))
            own = [span for span, (start, _) in zip(spans, of_all, strict=True) if start in dict(of_this)]
            found += unlearned_spans(conversation.pieces[index], text, (own[0][0], own[-1][1]), where)
        return found

    def _written_out(self, conversation: Conversation, where: str) -> tuple[list[int], list[int], int]:
        text = ""
        spans = []
        for index, message in enumerate(conversation.messages):
            if index in conversation.learned:
                spans.append((len(text), len(text) + len(message["content"])))
            text += message["content"]
        return self._labelled_spans(text, spans, where)

    def _joined(self, conversation: Conversation, where: str) -> tuple[list[int], list[int], int]:
        """With no template, each message is a line, and the end-of-text token closes an answer."""
        end = self.tokenizer.special_id("eos")
        ids = self.tokenizer.opening()
        labels, unread, prompt = [IGNORE] * len(ids), 0, ""
        for index, message in enumerate(conversation.messages):
            said = _plain_text(message)
            if index and (prompt or end is None):
                prompt += "" if prompt[-1:].isspace() or said[:1].isspace() else "\n"
            if message["role"] != "assistant":
                prompt += said
                continue
            learned = index in conversation.learned
            answer = len(prompt), len(prompt + said)
            unlearned = unlearned_spans(conversation.pieces.get(index, ()), prompt + said, answer, where)
            more = self._labelled_spans(prompt + said, [answer] if learned else [], where, unlearned)
            closing = [] if end is None else [end]
            if ids and ids == self.tokenizer.opening() == more[0][: len(ids)]:  # the prompt has its BOS written out
                ids, labels = [], []
            ids, labels = ids + more[0] + closing, labels + more[1] + [t if learned else IGNORE for t in closing]
            unread, prompt = unread + more[2], ""
        return ids, labels, unread

    def _labelled_spans(
        self, text: str, spans: Sequence[Span], where: str, unlearned: Sequence[Span] = ()
    ) -> tuple[list[int], list[int], int]:
        """Tokens, their labels, and an estimate of how many more lie out of reach."""
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise RecipeError(f"{where}: it has half of a surrogate pair, which is no character. Remove it.")
        ids, ends = self.tokenizer.encode_with_ends(text[: self._reach])
        ids = list(ids)
        ends = list(ends)
        for start, _ in spans:
            self._end_prompt_at(start, text, ids, ends)
        labels = [IGNORE] * len(ids)
        for start, stop in spans:
            first, last = bisect.bisect_right(ends, start), bisect.bisect_right(ends, stop)
            if first < len(ids) and first and ends[first - 1] < start and not text[start : ends[first]].strip():
                first += 1  # white space that began in the prompt, which generation could not give
            if 0 < last < len(ids) and text[ends[last - 1] : stop].strip():
                last += 1  # it holds the end of the turn, and more
            labels[first:last] = ids[first:last]
        for start, stop in unlearned:
            first = bisect.bisect_right(ends, start)
            last = max(bisect.bisect_right(ends, stop), bisect.bisect_left(ends, stop) + 1)  # any token that touches it
            labels[first:last] = [IGNORE] * len(labels[first:last])
        return ids, labels, max(0, len(text) - self._reach) * len(ids) // self._reach

    def _end_prompt_at(self, start: int, text: str, ids: list[int], ends: list[int]) -> None:
        """Splits a token that runs from the white space at a prompt's end into its answer, in place.

        Generation tokenizes the prompt alone, so there that white space is a token of its own.
        """
        place = bisect.bisect_right(ends, start)
        if not 0 < place < len(ids) or ends[place - 1] == start or text[ends[place - 1] : start].strip():
            return
        halves = text[ends[place - 1] : start], text[start : ends[place]]
        before, after = (list(each) for each in self.tokenizer.encode(halves))
        if self.tokenizer.decode(before + after) == "".join(halves):  # some tokenizers put a space before each text
            ids[place : place + 1] = before + after
            ends[place : place + 1] = [start] * len(before) + [ends[place]] * len(after)

    def _framed(self, first: str, second: str | None = None) -> tuple[list[int], list[int], int]:
        ids, types, length = self.tokenizer.encode_framed(
            first[: self._reach], second and second[: self._reach], self.seq_len
        )
        return ids, types, max(length, length * len(first) // self._reach)

    def _labelled(self, record: Record, fields: Fields, notes: Notes) -> Example:
        text, columns = fields.text(self.columns.source), self.columns
        others = [fields.text(columns.second)] if columns.second else []
        others += fields.texts(*self.settings.context_fields)
        fields.take(columns.target)
        fields.note_unused(notes, [text])
        notes.check_accents(text, fields.where)
        ids, types, length = self._framed(text, "\n".join(dict.fromkeys(others)) if others else None)
        return Example(ids, [self.classes.numbers[label_of(record, columns.target)], types.count(0)], length)


@contextmanager
def _refused_by_template(where: str) -> Iterator[None]:
    try:
        yield
    except TemplateRefusedError as error:
        raise RecipeError(
            f"{where}: the chat template refuses this record: {str(error).rstrip('.')}. Correct the record, or set "
            "data.template."
        ) from None


def _plain_text(message: dict[str, str]) -> str:
    reasoning = message.get("reasoning_content")
    return f"<think>\n{reasoning}\n</think>\n\n{message['content']}" if reasoning else message["content"]
