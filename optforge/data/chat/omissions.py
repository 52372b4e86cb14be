"""Tells the user what a chat template has rewritten or left out of their records."""

import json
import re
from collections.abc import Iterator
from typing import Any

from optforge.data.chat.template import WRITTEN_AS_TEXT, ChatTemplate
from optforge.data.chat.turn_format import TurnFormat
from optforge.data.chat.turns import RenderedChat
from optforge.data.notes import Notes
from optforge.data.records.conversation import Conversation
from optforge.data.records.fields import holds_text
from optforge.data.records.messages import REASONING, Message

_STANDARD_KEYS = ("role", "content", "tool_calls", "tool_call_id", "id", "type", *REASONING)


def note_rewrites(template: ChatTemplate, conversation: Conversation, where: str, notes: Notes) -> None:
    """Notes that the preamble has written parts of the conversation into the text of its messages."""
    if template.rewrites_of(conversation) & set(WRITTEN_AS_TEXT):
        lacking = ", ".join(name for name in WRITTEN_AS_TEXT if name in template.lacks)
        notes.remark(
            f"The chat template has no place for {lacking}, so what the data has of them is written into the "
            "messages' text; an export's template does the same. Set data.template for another form.",
            where,
        )


def note_omissions(conversation: Conversation, text: str, where: str, notes: Notes) -> None:
    """Notes each part of a message that is missing from the rendered `text`."""
    questions = [index for index, message in enumerate(conversation.messages) if message["role"] == "user"]
    last_question = max(questions, default=0)
    for index, message in enumerate(conversation.messages):
        for part in _missing_parts(message, text):
            if part == "reasoning" and index not in conversation.learned:
                continue  # Generation would not see it either.
            if part == "reasoning" and index < last_question:
                remark = "the reasoning of earlier answers. With data.turns=each, every answer is a last one."
            else:
                role = f"{message['role']:.30}"
                remark = f"the {part} of a message of the role '{role}'. Set data.template to keep it."
            notes.remark(f"The chat template leaves out or rewrites {remark}", where)


def note_missing_end_token(turn_format: TurnFormat, chat: RenderedChat, where: str, notes: Notes) -> None:
    """Notes a template under which the model would not learn to stop, or other programs would not stop it."""
    if not turn_format.closing:
        return
    last_turns = [chat.text[span.start : span.stop] for span in chat.learned[-2:]]
    if turn_format.end_token is None:
        notes.remark(
            f"The chat template ends an answer with {turn_format.closing!r}, which is no single token, so other "
            "programs will not stop generating there. Add it to the tokenizer, or end answers with eos_token.",
            where,
        )
    elif last_turns and not any(turn_format.end_text in turn for turn in last_turns):
        notes.remark(
            "The chat template's generation marks leave out the end token, so the model does not learn to stop. "
            "Move it inside them, in a copy given as data.template.",
            where,
        )


def _missing_parts(message: Message, text: str) -> Iterator[str]:
    written_thought, _, said = message["content"].rpartition("</think>")
    if not _is_shown(said, text):
        yield "text"
    thoughts = [message.get("reasoning_content", ""), written_thought.replace("<think>", "", 1)]
    if not all(_is_shown(thought, text) for thought in thoughts):
        yield "reasoning"
    words = [word for call in message.get("tool_calls", ()) for word in _words_of(call["function"])]
    if not all(_is_shown(word, text) for word in words):
        yield "tool calls"
    for key, value in message.items():
        is_standard = key in _STANDARD_KEYS or (key == "name" and message["role"] == "tool")
        if not is_standard and holds_text(value) and not _is_shown(str(value), text):
            yield f"'{key}'"


def _words_of(function: dict[str, Any]) -> list[str]:
    """Returns a call's name and a few words of each argument, which any way of writing the call has to show."""
    words = [function["name"]]
    if isinstance(function["arguments"], dict):
        for value in function["arguments"].values():
            if isinstance(value, str):
                words += re.findall(r"[A-Za-z0-9]+", value)[:3]
    return words


def _is_shown(part: str, text: str) -> bool:
    """Whether the text holds the part, as it is or escaped as JSON."""
    part = part.strip()
    return part in text or json.dumps(part, ensure_ascii=False)[1:-1] in text
