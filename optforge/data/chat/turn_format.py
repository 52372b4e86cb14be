"""The text that a chat template itself writes around an answer, found by rendering small chats.

For ChatML, the text between one question and the next is made of these parts:

    Sky?<|im_end|>\\n<|im_start|>assistant\\nBlue.<|im_end|>\\n<|im_start|>user\\nAnd at night?
        |-------------- prompt -----------|     |- closing -||- next header -|
                    |------- header ------|

The prompt is what generation puts after the question, so the model never has to write it. The closing belongs to the
answer, and is learned so that the model stops. The closing is told from the next header by rendering the answer
twice, once as the last message and once with another after it: what the two have in common is the closing.
"""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from optforge.data.chat.alignment import TAG, common_prefix_length
from optforge.data.chat.marks import end_marks_by_message, mark_text, take_out_marks, text_after_message_0, with_marks
from optforge.data.chat.template import TemplateRefusedError, render
from optforge.data.records.messages import Message, Tools
from optforge.interface import Tokenizer

QUESTION = {"role": "user", "content": "Question"}
ANSWER = {"role": "assistant", "content": "Answer"}


class Boundary(NamedTuple):
    """The template's text between an answer and the text of the next message."""

    closing: str
    next_header: str


class _Tails(NamedTuple):
    """What follows the text of an answer."""

    when_last: str
    when_followed: str  # up to the text of the next message


class TurnFormat:
    """How one chat template opens and closes the assistant's turns.

    Attributes:
        header: What the generation prompt adds to a question that is already closed.
        last_closing: What the template writes after an answer that is the last message.
        stray_header: The header of one more answer, which a few templates write even when they are not asked to.
        closing: The text that ends the last answer in training, without its outer white space.
        end_token: The token at which an answer is over, or None if `closing` holds no special token.
        end_text: The text of `end_token`.
        eos_text: The text of the tokenizer's end-of-text token.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Without tool calls, the template's own text depends on the roles alone. So a long chat costs few renderings.
        self._prompt_by_roles = functools.cache(lambda roles: self._prompt(_chat_of(roles)))
        self._boundary_by_roles = functools.cache(lambda roles: self.boundary(ANSWER, _chat_of(roles)))

        tails = self._tails(ANSWER, [QUESTION])
        prompt = self._prompt_by_roles(("user",))
        question_closing = text_after_message_0(render(tokenizer, with_marks([QUESTION])))
        self.header = prompt[common_prefix_length(prompt, question_closing) :]
        self.stray_header = _after_first_tag(prompt) if tails.when_last == prompt else ""
        self.last_closing = tails.when_last.removesuffix(self.stray_header)

        # GLM writes nothing after an answer. The tag of the next role is its end token.
        self._has_no_closing = not self.last_closing.strip()
        # gpt-oss closes an answer with <|end|>, but the last one with <|return|>.
        in_common = self.last_closing[: common_prefix_length(self.last_closing, tails.when_followed)]
        self._last_closing_differs = not in_common.strip()

        eos = tokenizer.special_id("eos")
        self.eos_text = "" if eos is None else tokenizer.decode([eos], special=True)
        self.closing = (self.last_closing + self.missing_end(ANSWER)).strip()
        self.end_token = self._find_end_token()
        self.end_text = "" if self.end_token is None else tokenizer.decode([self.end_token], special=True)

    def prompt_after(self, messages: list[Message], tools: Tools) -> str:
        """Returns what generation puts after the text of the last of these messages."""
        if any(message["role"] == "tool" for message in messages):
            return self._prompt(with_short_texts(messages), tools)
        return self._prompt_by_roles(_roles_of(messages))

    def boundary_before(self, following: list[Message], answer: Message, tools: Tools) -> Boundary:
        """Returns the text between an answer of a real chat and the messages that follow it."""
        if following[0]["role"] == "tool":
            return self.boundary(stand_in_for(answer, following[0]), with_short_texts(following), tools)
        return self._boundary_by_roles(_roles_of(following))

    def boundary(self, answer: Message, following: list[Message], tools: Tools = None) -> Boundary:
        """Renders the answer with the messages that follow it, and splits the text between them."""
        tails = self._tails(answer, following, tools)
        between = tails.when_followed
        last_closing = tails.when_last.removesuffix(self.stray_header)
        split = common_prefix_length(last_closing, between)

        # Where the last turn does not show the closing, the closing is the first tag after the answer.
        tag = None
        if self._has_no_closing:
            tag = re.match(rf"\s*(?:{TAG})", between[split:])
        elif self._last_closing_differs and split < len(last_closing):
            tag = re.match(rf"\s*(?:{TAG})\n?", between[split:])
        if tag:
            split += tag.end()
        return Boundary(between[:split], between[split:])

    def missing_end(self, last_answer: Message) -> str:
        """Returns the end token for a last turn that the template leaves without one, so that the model learns to stop.

        It is empty if the template writes one.
        """
        if self._has_no_closing:
            follower = {"role": "tool", "content": "Result"} if "tool_calls" in last_answer else QUESTION
            tails = self._tails(stand_in_for(last_answer, follower), [follower])
            next_header = tails.when_followed[common_prefix_length(tails.when_last, tails.when_followed) :]
            tag = re.match(rf"\s*(?:{TAG})", next_header)
            if tag:
                return tag[0]
        has_end = re.search(TAG, self.last_closing) or self.eos_text in self.last_closing
        return "" if has_end else self.eos_text

    def _find_end_token(self) -> int | None:
        """Takes the last special token of the closing that also ends earlier answers, or else its first one."""
        tokenizer = self._tokenizer
        ids = list(tokenizer.encode([self.closing])[0])
        # A closing of one token counts even if that was added to the tokenizer as a plain token.
        special = ids if len(ids) == 1 else [token for token in ids if self._is_special(token)]
        if not special:
            return None
        earlier_closing = self._boundary_by_roles(("user",)).closing
        for token in reversed(special):
            if tokenizer.decode([token], special=True) in earlier_closing:
                return token
        return special[0]

    def _is_special(self, token: int) -> bool:
        return not self._tokenizer.decode([token]) and bool(self._tokenizer.decode([token], special=True))

    def _prompt(self, messages: list[Message], tools: Tools = None) -> str:
        text, marks = take_out_marks(render(self._tokenizer, with_marks(messages), open_reply=True, tools=tools))
        last = last_end_mark(messages, range(len(messages)), end_marks_by_message(marks))
        return text[marks[last].position :]

    def _tails(self, answer: Message, following: list[Message], tools: Tools = None) -> _Tails:
        # The answer gets an end mark with the number 0, in its text or else in the arguments of its calls.
        marked_text = "Answer" + mark_text("end", 0)
        if answer.get("tool_calls"):
            arguments = {"arguments": {"key": marked_text}}
            calls = [call | {"function": call["function"] | arguments} for call in answer["tool_calls"]]
            marked_answer = answer | {"tool_calls": calls}
        else:
            marked_answer = answer | {"content": marked_text}
        marked_following = with_marks([QUESTION, answer, *following])[2:]

        as_last = render(self._tokenizer, [QUESTION, marked_answer], tools=tools)
        as_followed = render(self._tokenizer, [QUESTION, marked_answer, *marked_following], tools=tools)
        return _Tails(text_after_message_0(as_last), text_after_message_0(as_followed))


def last_end_mark(messages: Sequence[Message], indices: Sequence[int], end_marks: dict[int, int]) -> int:
    """Returns which mark ends the text of the messages at `indices`, given the result of `end_marks_by_message`.

    A system prompt counts only if there is no other message, since templates move system prompts about.
    """
    shown = [index for index in indices if index in end_marks]
    if not shown:
        role = messages[indices[-1]]["role"]
        raise TemplateRefusedError(f"it leaves out the role '{role:.30}'")
    in_place = [index for index in shown if messages[index]["role"] != "system"]
    return max(end_marks[index] for index in in_place or shown)


def stand_in_for(answer: Message, follower: Message) -> Message:
    """Returns a short answer after which `follower` is rendered as after the real one. Only tool calls matter."""
    if "tool_calls" in answer and follower["role"] == "tool":
        return {"role": "assistant", "content": "", "tool_calls": answer["tool_calls"]}
    return ANSWER


def with_short_texts(messages: Sequence[Message]) -> list[Message]:
    """Returns the messages with one word for the text of each that is not the assistant's."""
    return [message if message["role"] == "assistant" else message | {"content": "Text"} for message in messages]


def _roles_of(messages: Sequence[Message]) -> tuple[str, ...]:
    return tuple(message["role"] for message in messages)


def _chat_of(roles: Sequence[str]) -> list[Message]:
    return [{"role": role, "content": "Text"} for role in roles]


def _after_first_tag(text: str) -> str:
    found = re.fullmatch(rf".*?(?:{TAG})\n?(.*)", text, re.DOTALL)
    return found[1] if found and found[1].strip() else ""
