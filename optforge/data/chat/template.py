"""Fits a chat template to conversations that hold more than it can show.

Many templates silently skip tools, tool calls or a system prompt. To find out what a template lacks, we render small
probe chats and look for their words in the text. A Jinja preamble (preamble.jinja) is then put before the template. It
rewrites the messages into ones that the template does show. For a template that lacks tool results:

    given        {"role": "tool", "content": "4"}
    rewritten    {"role": "user", "content": "<tool_response>\\n4\\n</tool_response>"}

The preamble is part of the template's text, so it is exported with the model, and a server renders chats as they were
trained.
"""

import functools
import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from optforge.data.records.conversation import Conversation
from optforge.data.records.messages import Message, Tools, with_reasoning
from optforge.errors import RecipeError, first_line
from optforge.interface import Tokenizer

# What a template may lack, under the names that preamble.jinja reads. It writes these five into the messages' text.
WRITTEN_AS_TEXT = ("system prompts", "tools", "tool calls", "tool results", "reasoning")
# These three are only a matter of form.
_PLAIN_CONTENT = "plain content"  # The template wants a list of typed parts, and not a string.
_ARGUMENT_OBJECTS = "argument objects"  # It wants the arguments of a call as JSON text.
_CALLS_WITHOUT_IDS = "calls without ids"  # It wants an id on each call and result.

_QUESTION = {"role": "user", "content": "ProbeQuestion"}
_ANSWER = {"role": "assistant", "content": "ProbeAnswer"}
_SYSTEM = {"role": "system", "content": "ProbeSystem"}
_CALL = {"type": "function", "function": {"name": "probe_call", "arguments": {"city": "ProbeArgument"}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "name": "probe_call", "content": "ProbeResult"}
_CITY = {"type": "string", "description": "City"}
_PARAMETERS = {"type": "object", "properties": {"city": _CITY}, "required": ["city"]}
_TOOLS = [{"type": "function", "function": {"name": "probe_tool", "description": "Tool", "parameters": _PARAMETERS}}]


class TemplateRefusedError(RecipeError):
    """A chat template has raised an error on a chat, or has rendered it so that its turns cannot be found."""


def render(tokenizer: Tokenizer, messages: Sequence[Message], open_reply: bool = False, tools: Tools = None) -> str:
    """Renders messages with the tokenizer's template. With `open_reply`, the text ends in the generation prompt."""
    try:
        return tokenizer.render_chat(messages, open_reply, tools)
    except RecipeError:
        raise
    except Exception as error:  # A template can raise any kind of error.
        line = f" (its line {error.lineno})" if hasattr(error, "lineno") else ""
        raise TemplateRefusedError(f"{first_line(error)}{line}") from None


class ChatTemplate:
    """A tokenizer's chat template, with what it lacks.

    Only the simplest chat is probed at first. The other probes run when a conversation holds more than questions and
    answers.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._found_lacking: set[str] = set()
        if not self._probe([_QUESTION, _ANSWER], ["ProbeQuestion", "ProbeAnswer"], remedies=[{_PLAIN_CONTENT}]):
            try:
                render(tokenizer, [_QUESTION, _ANSWER])
                cause = "it does not show the messages"
            except TemplateRefusedError as error:
                cause = str(error).rstrip(".")
            raise RecipeError(f"The chat template fails on one question and answer: {cause}. Set data.template.")

    def tokenizer_for(self, conversation: Conversation) -> Tokenizer:
        """Returns a tokenizer whose template shows all of the conversation. It has the preamble only if needed."""
        return self._fitted if self.rewrites_of(conversation) else self._tokenizer

    def rewrites_of(self, conversation: Conversation) -> set[str]:
        """Returns what the conversation holds and the template lacks, which the preamble has to rewrite."""
        used = self._found_lacking & {_PLAIN_CONTENT}
        if conversation.tools:
            used.add("tools")
        for message in conversation.messages:
            if message["role"] == "system":
                used.add("system prompts")
            if message["role"] == "tool":
                used.add("tool results")
            if "tool_calls" in message:
                used |= {"tool calls", _ARGUMENT_OBJECTS, _CALLS_WITHOUT_IDS}
            if "reasoning_content" in message:
                used.add("reasoning")
        if not used:
            return used  # This spares the probes.
        return used & self.lacks

    @functools.cached_property
    def lacks(self) -> set[str]:
        """Everything that the template has no place for. Each probe runs with the remedies of those before it."""
        self._probe([_SYSTEM, _QUESTION, _ANSWER], ["ProbeSystem"], remedies=[{"system prompts"}])
        self._probe([_QUESTION, _ANSWER], ["probe_tool"], remedies=[{"tools"}], tools=_TOOLS)
        self._probe(
            [_QUESTION, _CALLING, _RESULT, _ANSWER],
            ["ProbeArgument", "ProbeResult", "ProbeAnswer"],
            remedies=[{_ARGUMENT_OBJECTS}, {_CALLS_WITHOUT_IDS}, {"tool calls"}, {"tool calls", "tool results"}],
            tools=_TOOLS,
        )

        # Some templates take every role that they do not know for the assistant.
        as_result = self._rendered([_QUESTION, _ANSWER, _RESULT], self._found_lacking)
        as_answer = self._rendered([_QUESTION, _ANSWER, _RESULT | {"role": "assistant"}], self._found_lacking)
        if as_result and as_result == as_answer:
            self._found_lacking.add("tool results")

        # A template that mentions reasoning drops it on purpose, if it does.
        if not re.search("reasoning_content|thinking", self._tokenizer.chat_template() or ""):
            thinking = with_reasoning(_ANSWER, "ProbeThought")
            self._probe([_QUESTION, thinking], ["ProbeThought"], remedies=[{"reasoning"}])
        return self._found_lacking

    @functools.cached_property
    def _fitted(self) -> Tokenizer:
        return self._with_preamble(self.lacks)

    def _probe(self, chat: list[Message], words: list[str], remedies: list[set[str]], tools: Tools = None) -> bool:
        """Adopts the first remedy under which the rendered chat shows all the words, if it needs one.

        Returns whether the words are shown in the end.
        """
        for remedy in [set[str](), *remedies]:
            text = self._rendered(chat, self._found_lacking | remedy, tools)
            if all(word in text for word in words):
                self._found_lacking |= remedy
                return True
        return False

    def _rendered(self, chat: list[Message], lacks: set[str], tools: Tools = None) -> str:
        try:
            return render(self._with_preamble(lacks), chat, tools=tools)
        except TemplateRefusedError:
            return ""

    def _with_preamble(self, lacks: Collection[str]) -> Tokenizer:
        if not lacks:
            return self._tokenizer
        state = f"namespace(lacks={json.dumps(sorted(lacks))}, messages=[], text=none, calls=0, results=0)"
        first_statement = "{%- set fitted = " + state + " %}\n"
        return self._tokenizer.with_template(f"{first_statement}{_preamble()}{self._tokenizer.chat_template()}")


@functools.cache
def _preamble() -> str:
    return Path(__file__).with_name("preamble.jinja").read_text(encoding="utf-8")
