"""Makes a trained answer begin as the template's generation prompt does.

A reasoning model's prompt often ends inside a thought, or after an empty one, while a finished chat is rendered
without those tags. The model would then be served a beginning that it was never trained on:

    generation prompt    <|Assistant|><think>\\n
    rendered chat        <|Assistant|>Blue.
    trained              <|Assistant|><think>\\n  and then, learned:  \\n</think>\\n\\nBlue.

An earlier answer has to stay as it is rendered, since that is how later turns are served. So where a template renders
those without the tags, each answer gets a sample of its own, in which it is the last.
"""

import functools
import re
from typing import NamedTuple

from optforge.data.chat.turns import RenderedChat, Turns
from optforge.data.records.conversation import Conversation
from optforge.data.records.loss_flags import Span
from optforge.data.records.messages import Message

_THOUGHT_TAG = re.compile(r"</?[\w:]*think\w*>|<\|channel>thought")
_OPENS_A_THOUGHT = re.compile(r"<([\w:]*think\w*)>\s*")
_LAST_TAG = re.compile(r"<[^<>]+>(?=\s*$)")
_TWO_ANSWERS = [{"role": role, "content": "Text"} for role in ("user", "assistant", "user", "assistant")]


class _Rewritten(NamedTuple):
    text: str  # of the whole chat
    answer: Span


class Openings:
    """Puts the opening of one template's generation prompt before each answer that lacks it.

    The opening is the part of the prompt that is about reasoning. It either opens a thought, as `<think>\\n` does, or
    holds an empty one, as `<think>\\n\\n</think>\\n\\n` does. Most templates have none, and then nothing changes.
    """

    def __init__(self, turns: Turns) -> None:
        self.turns = turns
        full_header = turns.format.header
        first_tag = _THOUGHT_TAG.search(full_header)
        split = first_tag.start() if first_tag else len(full_header)
        self._header = full_header[:split]
        self._opening = full_header[split:]

        open_tag = _OPENS_A_THOUGHT.fullmatch(self._opening)
        last_tag = _LAST_TAG.search(self._opening)
        self._leaves_thought_open = open_tag is not None
        self._closing_tag: str | None = None
        if open_tag:
            self._closing_tag = f"</{open_tag[1]}>"
        elif last_tag:
            self._closing_tag = last_tag[0]

    @functools.cached_property
    def needs_a_sample_for_each(self) -> bool:
        """Whether the template renders earlier answers without the opening, so that each needs a sample of its own."""
        if not self._opening:
            return False
        chat = self.turns.render(Conversation(_TWO_ANSWERS, learned=frozenset([1])))
        return self._with_opening(chat.text, chat.learned[0], reasoning="") is not None

    def as_served(self, conversation: Conversation, chat: RenderedChat) -> RenderedChat:
        """Returns the rendered chat with the prompt's opening before each learned answer."""
        if not self._opening:
            return chat
        text = chat.text
        learned = []
        for number, span in enumerate(chat.learned, 1):
            shift = len(text) - len(chat.text)  # The openings of earlier answers have moved this one.
            answer = Span(span.start + shift, span.stop + shift)
            is_last_message = number == len(chat.learned) and conversation.ends_in_learned_answer
            reasoning = _reasoning_of(conversation.messages[-1]) if is_last_message else ""
            rewritten = self._with_opening(text, answer, reasoning)
            if rewritten:
                text, answer = rewritten
            learned.append(answer)
        return RenderedChat(text, learned)

    def _with_opening(self, text: str, answer: Span, reasoning: str) -> _Rewritten | None:
        """Returns None if the answer begins as it should. `reasoning` fills a thought that the template left out."""
        header_end = self._end_of_header(text, answer.start)
        if header_end is None or self._closing_tag is None or text.startswith(self._opening, header_end):
            return None

        rendered = text[header_end : answer.stop]
        has_thought = self._closing_tag in rendered
        if has_thought and not self._leaves_thought_open:
            return None  # An answer with a thought follows the other prompt, which asks for one.
        if has_thought:
            learned = rendered.removeprefix(self._opening.rstrip())
        elif self._leaves_thought_open:
            learned = f"{reasoning}\n{self._closing_tag}\n\n" + rendered.lstrip("\n")
        else:
            learned = rendered.lstrip("\n")

        before = text[:header_end] + self._opening
        return _Rewritten(before + learned + text[answer.stop :], Span(len(before), len(before) + len(learned)))

    def _end_of_header(self, text: str, answer_start: int) -> int | None:
        """Returns where the opening belongs. A turn that goes on after a tool's result may have no header."""
        for length in range(len(self._opening), -1, -1):  # The text before the answer may hold a part of the opening.
            if text.endswith(self._header + self._opening[:length], 0, answer_start):
                return answer_start - length
        if text.startswith(self._header, answer_start):  # A template's generation tags may take in the header.
            return answer_start + len(self._header)
        return None


def _reasoning_of(message: Message) -> str:
    written_in_text = message["content"].rpartition("</think>")[0].replace("<think>", "", 1)
    return (message.get("reasoning_content") or written_in_text).strip()
