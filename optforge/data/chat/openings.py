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

from optforge.data.chat.turns import Turns
from optforge.data.records.conversation import Conversation
from optforge.data.records.marks import Span

_THOUGHT_TAG = re.compile(r"</?[\w:]*think\w*>|<\|channel>thought")
_OPENS_A_THOUGHT = re.compile(r"<([\w:]*think\w*)>\s*")
_LAST_TAG = re.compile(r"<[^<>]+>(?=\s*$)")
_TWO_ANSWERS = [{"role": role, "content": "Text"} for role in ("user", "assistant", "user", "assistant")]


class Openings:
    def __init__(self, turns: Turns) -> None:
        self.turns = turns
        tag = _THOUGHT_TAG.search(turns.header)
        cut = tag.start() if tag else len(turns.header)
        self._header = turns.header[:cut]
        self._opening = turns.header[cut:]  # the part of the generation prompt that is about reasoning
        opened = _OPENS_A_THOUGHT.fullmatch(self._opening)
        last_tag = _LAST_TAG.search(self._opening)
        self._is_open = opened is not None
        self._closing_tag = f"</{opened[1]}>" if opened else last_tag and last_tag[0]

    @functools.cached_property
    def needs_a_sample_for_each(self) -> bool:
        if not self._opening:
            return False
        text, spans = self.turns(Conversation(_TWO_ANSWERS, frozenset([1])))
        return self._opened(text, spans[0], "") is not None

    def as_served(self, conversation: Conversation, text: str, spans: list[Span]) -> tuple[str, list[Span]]:
        """The rendered chat and its learned spans, with the prompt's opening before each answer."""
        if not self._opening:
            return text, spans
        moved = []
        shift = 0
        for number, (start, stop) in enumerate(spans, 1):
            is_last_message = number == len(spans) and len(conversation.messages) - 1 in conversation.learned
            reasoning = _reasoning_of(conversation.messages[-1]) if is_last_message else ""
            span = start + shift, stop + shift
            if changed := self._opened(text, span, reasoning):
                shift += len(changed[0]) - len(text)
                text, span = changed
            moved.append(span)
        return text, moved

    def _opened(self, text: str, span: Span, reasoning: str) -> tuple[str, Span] | None:
        """None if the answer begins as it should. `reasoning` goes into a thought that the template has left out."""
        place = self._place_of_opening(text, span[0])
        if place is None or self._closing_tag is None or text.startswith(self._opening, place):
            return None
        answer = text[place : span[1]]
        if self._closing_tag not in answer:
            thought = f"{reasoning}\n{self._closing_tag}\n\n" if self._is_open else ""
            learned = thought + answer.lstrip("\n")
        elif self._is_open:
            learned = answer.removeprefix(self._opening.rstrip())
        else:
            return None  # it has a thought, so it follows the prompt that asks for one
        start = place + len(self._opening)
        return text[:place] + self._opening + learned + text[span[1] :], (start, start + len(learned))

    def _place_of_opening(self, text: str, start: int) -> int | None:
        """Just after the answer's header. A turn that goes on after a tool's result may have none."""
        for length in range(len(self._opening), -1, -1):
            if text.endswith(self._header + self._opening[:length], 0, start):
                return start - length
        return start + len(self._header) if text.startswith(self._header, start) else None


def _reasoning_of(message: dict[str, str]) -> str:
    written_out = message["content"].rpartition("</think>")[0].replace("<think>", "", 1)
    return (message.get("reasoning_content") or written_out).strip()
