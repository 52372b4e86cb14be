"""A chat template, made to show all of a conversation.

Many templates silently skip tools, calls or a system prompt. Small chats are rendered to find out what this one lacks,
and a Jinja preamble rewrites that as text. Being part of the template, the preamble is exported with the model.
"""

import functools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from optforge.data.notes import Notes
from optforge.data.records.columns import holds_text
from optforge.data.records.conversation import Conversation
from optforge.data.records.messages import REASONING, Message, with_reasoning
from optforge.errors import RecipeError, first_line
from optforge.interface import Tokenizer

_AS_TEXT = ("system prompts", "tools", "tool calls", "tool results", "reasoning")
_QUESTION = {"role": "user", "content": "ProbeQuestion"}
_ANSWER = {"role": "assistant", "content": "ProbeAnswer"}
_CALL = {"type": "function", "function": {"name": "probe_call", "arguments": {"city": "ProbeArgument"}}}
_RESULT = {"role": "tool", "name": "probe_call", "content": "ProbeResult"}
_CITY = {"type": "string", "description": "City"}
_PARAMETERS = {"type": "object", "properties": {"city": _CITY}, "required": ["city"]}
_TOOLS = [{"type": "function", "function": {"name": "probe_tool", "description": "Tool", "parameters": _PARAMETERS}}]
_OWN_KEYS = ("role", "content", "tool_calls", "tool_call_id", "id", "type", *REASONING)


class TemplateRefusedError(RecipeError):
    pass


def render(tokenizer: Tokenizer, messages: Sequence[Message], open_reply: bool = False, tools: Any = None) -> str:
    try:
        return tokenizer.render_chat(messages, open_reply, tools)
    except RecipeError:
        raise
    except Exception as error:  # a template raises what it likes
        line = f" (its line {error.lineno})" if hasattr(error, "lineno") else ""
        raise TemplateRefusedError(f"{first_line(error)}{line}") from None


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.own = tokenizer
        self._lacks: set[str] = set()
        if not self._adopt([_QUESTION, _ANSWER], ["ProbeQuestion", "ProbeAnswer"], ["plain content"]):
            try:
                render(self.own, [_QUESTION, _ANSWER])
                cause = "it does not show the messages"
            except TemplateRefusedError as error:
                cause = str(error).rstrip(".")
            raise RecipeError(f"The chat template fails on one question and answer: {cause}. Set data.template.")

    @functools.cached_property
    def fitted(self) -> Tokenizer:
        return self._with(self.lacks)

    def needs(self, conversation: Conversation) -> set[str]:
        """What the preamble has to rewrite of this conversation."""
        used = self._lacks & {"plain content"} | ({"tools"} if conversation.tools else set())
        for message in conversation.messages:
            used.update({"system": ["system prompts"], "tool": ["tool results"]}.get(message["role"], ()))
            used.update(("tool calls", "argument objects", "calls without ids") if "tool_calls" in message else ())
            used.update(["reasoning"] if "reasoning_content" in message else ())
        return used and used & self.lacks

    def tokenizer_for(self, conversation: Conversation) -> Tokenizer:
        return self.fitted if self.needs(conversation) else self.own

    def note_changes(self, conversation: Conversation, text: str, where: str, notes: Notes) -> None:
        """Names what was rewritten, and what is still missing from `text`."""
        if self.needs(conversation) & set(_AS_TEXT):
            lacking = ", ".join(name for name in _AS_TEXT if name in self.lacks)
            notes.remark(
                f"The chat template has no place for {lacking}, so what the data has of them is written into the "
                "messages' text; an export's template does the same. Set data.template for another form.",
                where,
            )
        last_question = max((n for n, m in enumerate(conversation.messages) if m["role"] == "user"), default=0)
        for index, message in enumerate(conversation.messages):
            for lost in _missing(message, text):
                if lost == "reasoning" and index not in conversation.learned:
                    continue  # generation would not see it either
                if lost == "reasoning" and index < last_question:
                    remark = "the reasoning of earlier answers. With data.turns=each, every answer is a last one."
                else:
                    role = f"{message['role']:.30}"
                    remark = f"the {lost} of a message of the role '{role}'. Set data.template to keep it."
                notes.remark(f"The chat template leaves out or rewrites {remark}", where)

    def _with(self, lacks: Iterable[str]) -> Tokenizer:
        if not lacks:
            return self.own
        state = f"namespace(lacks={json.dumps(sorted(lacks))}, messages=[], text=none, calls=0, results=0)"
        return self.own.with_template(f"{{%- set fitted = {state} %}}\n{_preamble()}{self.own.chat_template()}")

    @functools.cached_property
    def lacks(self) -> set[str]:
        chat = [_QUESTION, _ANSWER]
        self._adopt([{"role": "system", "content": "ProbeSystem"}, *chat], ["ProbeSystem"], ["system prompts"])
        self._adopt(chat, ["probe_tool"], ["tools"], tools=_TOOLS)
        calling: Any = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [_CALL]}, _RESULT, _ANSWER]
        self._adopt(
            calling,
            ["ProbeArgument", "ProbeResult", "ProbeAnswer"],
            *(["argument objects"], ["calls without ids"], ["tool calls"], ["tool calls", "tool results"]),
            tools=_TOOLS,
        )
        roles = "tool", "assistant"
        as_result, as_answer = (self._shown([*chat, _RESULT | {"role": role}], self._lacks) for role in roles)
        if as_result and as_result == as_answer:
            self._lacks.add("tool results")  # it takes every other role for the assistant
        if not re.search("reasoning_content|thinking", self.own.chat_template() or ""):
            self._adopt([_QUESTION, with_reasoning(_ANSWER, "ProbeThought")], ["ProbeThought"], ["reasoning"])
        return self._lacks

    def _adopt(self, chat: list[Message], words: list[str], *remedies: list[str], tools: Any = None) -> bool:
        """Takes the first remedy, if one is needed, under which the words are shown."""
        for remedy in ([], *remedies):
            text = self._shown(chat, self._lacks | set(remedy), tools)
            if all(word in text for word in words):
                self._lacks.update(remedy)
                return True
        return False

    def _shown(self, chat: list[Message], lacks: set[str], tools: Any = None) -> str:
        try:
            return render(self._with(lacks), chat, tools=tools)
        except TemplateRefusedError:
            return ""


@functools.cache
def _preamble() -> str:
    return Path(__file__).with_name("preamble.jinja").read_text(encoding="utf-8")


def _missing(message: Message, text: str) -> Iterator[str]:
    def shown(part: str) -> bool:
        return part.strip() in text or json.dumps(part.strip(), ensure_ascii=False)[1:-1] in text

    thought, _, said = message["content"].rpartition("</think>")
    if not shown(said):
        yield "text"
    if not shown(message.get("reasoning_content", "")) or not shown(thought.replace("<think>", "", 1)):
        yield "reasoning"
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        values = arguments.values() if isinstance(arguments, dict) else ()
        words = [word for value in values if isinstance(value, str) for word in re.findall(r"[A-Za-z0-9]+", value)[:3]]
        if not all(map(shown, [call["function"]["name"], *words])):
            yield "tool calls"
            break
    for key, value in message.items():
        named_result = key == "name" and message["role"] == "tool"
        if key not in _OWN_KEYS and not named_result and holds_text(value) and not shown(str(value)):
            yield f"'{key}'"
