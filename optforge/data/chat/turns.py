"""Finds the assistant's turns in a rendered chat. They are the text that is learned.

The usual way is to render the first messages, then one more, and to take the difference. That fails for the many
templates that render an earlier turn otherwise than the last one, for example without its reasoning. So the chat is
rendered in full with marks around the other messages (see marks.py), written here as [0> and <0]:

    <user>[0>Sky?<0]<end><bot>Blue.<end><user>[2>At night?<2]<end><bot>Black.<end>
                    |--------- gap ----------|               |------- gap -------|
                    | prompt || learned||next|               | prompt || learned |

A turn lies in the gap between two marks, or between the last mark and the end. The gap also holds text of the
template's own, which turn_format.py knows. It begins with the *prompt*, which closes the question and opens the answer.
It ends with the header of the next message. What remains is learned: the answer and its *closing*, which is the end
token with any line break after it. In ChatML that is "Blue.<|im_end|>\\n".

A "mark" is always one of ours, and never the template's end token. A "reply" is one or more answers in a row.

A template that has Jinja's `{% generation %}` tags says itself what is learned, and its tags are followed. If only some
answers are to be learned, the gaps tell which of the tagged spans are theirs.

Every path ends in `Turns.render`, so a change to what is learned in all cases belongs there.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from optforge.data.chat.alignment import TAG, carry_spans, common_prefix_length
from optforge.data.chat.marks import (
    MarkedText,
    end_marks_by_message,
    generation_tags_as_marks,
    take_out_marks,
    with_marks,
)
from optforge.data.chat.template import TemplateRefusedError, render
from optforge.data.chat.turn_format import ANSWER, QUESTION, TurnFormat, last_end_mark, stand_in_for, with_short_texts
from optforge.data.records.conversation import Conversation
from optforge.data.records.loss_flags import Span
from optforge.data.records.messages import Message, Tools
from optforge.interface import Tokenizer


class RenderedChat(NamedTuple):
    """The text of a chat, and the spans of it that are learned."""

    text: str
    learned: list[Span]


class _Reply(NamedTuple):
    """One or more messages of the assistant in a row, and the other messages next to them. All are indices."""

    before: list[int]
    answers: list[int]
    after: list[int]


class Turns:
    """Renders conversations with one chat template, and finds their learned turns."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.format = TurnFormat(tokenizer)
        tag_marking_template = generation_tags_as_marks(tokenizer.chat_template() or "")
        self._tag_marker = tokenizer.with_template(tag_marking_template) if tag_marking_template else None

    def render(self, conversation: Conversation) -> RenderedChat:
        """Renders a conversation. The learned spans are those of the answers in `conversation.learned`."""
        messages = conversation.messages
        text = render(self.tokenizer, messages, tools=conversation.tools)
        tagged = self._spans_in_generation_tags(conversation, text)
        all_answers = {index for index, message in enumerate(messages) if message["role"] == "assistant"}
        if tagged and conversation.learned == all_answers:
            return self._closed(conversation, RenderedChat(text, tagged), has_tags=True)

        marked = take_out_marks(render(self.tokenizer, with_marks(messages), tools=conversation.tools))
        span_of_answer = self._answer_spans(conversation, marked)
        learned = [span for index, span in span_of_answer.items() if index in conversation.learned]
        # A template may trim or escape a message otherwise when it has marks, so the two texts can differ.
        learned = carry_spans(learned, marked.text, text)
        if tagged:  # The tags take in every answer, and only some are to be learned.
            learned = [span for span in tagged if any(map(span.overlaps, learned))]
        return self._closed(conversation, RenderedChat(text, learned), has_tags=bool(tagged))

    def _closed(self, conversation: Conversation, chat: RenderedChat, has_tags: bool) -> RenderedChat:
        """Adds the end token to a last answer that the template leaves without one, so that the model learns to stop.

        Generation tags are followed as they are, unless the template has no end token anywhere, as LLaVA's has none.
        """
        if not (conversation.ends_in_learned_answer and chat.learned):
            return chat
        end = self.format.missing_end(conversation.messages[-1])
        if not end or (has_tags and end != self.format.eos_text):
            return chat
        text = chat.text.removesuffix(self.format.stray_header) + end
        return RenderedChat(text, [*chat.learned[:-1], Span(chat.learned[-1].start, len(text))])

    def _spans_in_generation_tags(self, conversation: Conversation, text: str) -> list[Span]:
        if self._tag_marker is None:
            return []
        marked = take_out_marks(render(self._tag_marker, conversation.messages, tools=conversation.tools))
        starts = [mark.position for mark in marked.marks if mark.side == "start"]
        stops = [mark.position for mark in marked.marks if mark.side == "end"]
        spans = [Span(start, stop) for start, stop in zip(starts, stops, strict=False) if start < stop]
        return carry_spans(spans, marked.text, text)

    def _answer_spans(self, conversation: Conversation, marked: MarkedText) -> dict[int, Span]:
        """Returns the span of each answer in `marked.text`, by the index of its message."""
        messages = conversation.messages
        text = marked.text
        end_marks = end_marks_by_message(marked.marks)
        spans = {}
        for reply in _replies(messages):
            mark_before = last_end_mark(messages, reply.before, end_marks)
            start, stop = self._span_of_reply(reply, conversation, marked, mark_before)

            # Answers in a row have no mark between them. Each ends at the first closing after its own text.
            *earlier_answers, last_answer = reply.answers
            closing = self.format.last_closing
            for index in earlier_answers:
                content = messages[index]["content"].strip()
                content_start = text.find(content, start, stop)
                search_from = start if content_start < 0 else content_start + len(content)
                closing_start = text.find(closing, search_from, stop)
                is_learned_alike = (index in conversation.learned) == (last_answer in conversation.learned)
                if closing_start < 0 and content_start >= 0 and not is_learned_alike:
                    raise TemplateRefusedError("it joins two answers, of which only one is to be learned")
                # With no closing of its own, this answer becomes a part of the next one's span.
                end = start if closing_start < 0 else closing_start + len(closing)
                spans[index] = Span(start, end)
                start = end + common_prefix_length(text[end:stop], self.format.header)

            if start >= stop and last_answer in conversation.learned:
                raise TemplateRefusedError("it leaves out an answer")
            spans[last_answer] = Span(start, stop)
        return spans

    def _span_of_reply(self, reply: _Reply, conversation: Conversation, marked: MarkedText, mark_before: int) -> Span:
        """Takes the gap after the mark with the index `mark_before`, and trims the template's own text off it."""
        messages = conversation.messages
        text = marked.text
        left = marked.marks[mark_before]
        right = marked.marks[mark_before + 1] if mark_before + 1 < len(marked.marks) else None
        start = left.position
        stop = right.position if right else len(text)

        prompt = self.format.prompt_after(_short_chat_before(reply, messages), conversation.tools)
        start += self._prompt_length(text[start:stop], prompt, question=messages[left.message_index]["content"])

        if right and reply.after:
            stop = start + self._length_without_next_header(
                text[start:stop],
                answer=messages[reply.answers[-1]],
                following=[messages[index] for index in reply.after],
                next_text=messages[right.message_index]["content"],
                tools=conversation.tools,
            )
        elif text.endswith(self.format.stray_header, 0, stop):
            stop -= len(self.format.stray_header)

        # A space at the end belongs to the token of the next word.
        return Span(start, start + len(text[start:stop].rstrip(" ")))

    def _prompt_length(self, gap: str, prompt: str, question: str) -> int:
        """Returns how much of the beginning of `gap` comes before the turn."""
        # The white space at the end of the question lies outside its marks, and so in the gap.
        trailing_space = question[len(question.rstrip()) :] if question.strip() else ""
        spaces = [space for space in _renderings_of(trailing_space) if gap.startswith(space)]
        # Skip that white space in the form after which most of the prompt follows.
        candidates = [(common_prefix_length(gap[len(space) :], prompt), len(space)) for space in spaces]
        matched, skipped = max(candidates)
        if matched == len(prompt):
            return skipped + matched

        header = self.format.header
        if not matched and header.strip() and header in gap:
            # The template closes an earlier question with other text than the last one, so look for the header.
            return gap.index(header) + len(header)
        # The prompt and the turn differ from here on, as when the prompt adds an empty <think></think> and the turn has
        # real reasoning. That reasoning is learned, with its opening tag.
        return skipped + len(prompt[:matched].removesuffix("<think>"))

    def _length_without_next_header(
        self, gap: str, answer: Message, following: list[Message], next_text: str, tools: Tools
    ) -> int:
        """Returns where the turn ends in `gap`, which reaches up to the start mark in the text `next_text`."""
        closing, next_header = self.format.boundary_before(following, answer, tools)
        leading_space = next_text[: len(next_text) - len(next_text.lstrip())]
        for space in _renderings_of(leading_space):
            if not gap.endswith(next_header + space):
                continue
            if tools and not gap.endswith(closing + next_header + space):
                # Mistral lists the tools before the last question's header, and they are no part of the answer.
                header_with_tools = self.format.boundary(ANSWER, with_short_texts(following), tools).next_header
                if gap.endswith(header_with_tools + space):
                    next_header = header_with_tools
            return len(gap) - len(next_header + space)

        # The next header is not the usual one, so the turn ends at the last tag of its closing.
        tags = re.findall(TAG, closing)
        end = tags[-1] if tags else closing.strip()
        if not end or end not in gap:
            raise TemplateRefusedError("the end of an answer cannot be told from the message after it")
        return gap.rindex(end) + len(end)


def _replies(messages: list[Message]) -> Iterator[_Reply]:
    """Yields each run of the assistant's messages, except one that opens the chat and so answers nothing."""
    groups = itertools.groupby(range(len(messages)), key=lambda index: messages[index]["role"] == "assistant")
    runs = [list(indices) for _, indices in groups]
    for number in range(1, len(runs)):
        if messages[runs[number][0]]["role"] == "assistant":
            after = runs[number + 1] if number + 1 < len(runs) else []
            yield _Reply(before=runs[number - 1], answers=runs[number], after=after)


def _short_chat_before(reply: _Reply, messages: list[Message]) -> list[Message]:
    """Returns the messages just before a reply, with one short exchange in place of all that are earlier."""
    just_before = [messages[index] for index in reply.before]
    if reply.before[0] == 0:
        return just_before
    previous_answer = messages[reply.before[0] - 1]
    return [QUESTION, stand_in_for(previous_answer, just_before[0]), *just_before]


def _renderings_of(space: str) -> tuple[str, str, str]:
    """A template may keep the outer white space of a message, escape it as JSON, or trim it."""
    return space, json.dumps(space)[1:-1], ""
