"""Prompts for generation, made as training made them."""

from typing import Any

from optforge.data.chat.template import ChatTemplate, TemplateRefusedError, render
from optforge.data.chat.turns import Turns
from optforge.data.records.conversation import Conversation
from optforge.data.records.messages import read_tools
from optforge.errors import RecipeError
from optforge.interface import Tokenizer


def text_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """As a document of running text begins: with BOS if the tokenizer has one, and with no closing token."""
    opening = tokenizer.opening()
    ids = list(tokenizer.encode([text])[0])
    return ids if ids[: len(opening)] == opening else opening + ids  # the user may have written it out


def question_ids(tokenizer: Tokenizer, question: str, system: str | None = None, tools: Any = None) -> list[int]:
    """What training put before the first learned token: the chat template's text, or else a line of its own."""
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": question})
    conversation = Conversation(messages, tools=read_tools(tools, "generate.tools"))
    if not tokenizer.chat_template():
        if conversation.tools:
            raise RecipeError("Tools need a chat template, and the tokenizer has none. Set data.template.")
        lines = (message["content"] for message in messages)
        return text_ids(tokenizer, "".join(line if line[-1:].isspace() else line + "\n" for line in lines))
    try:
        text = render(ChatTemplate(tokenizer).tokenizer_for(conversation), messages, True, conversation.tools)
    except TemplateRefusedError as error:
        raise RecipeError(f"The chat template refuses the prompt: {error}") from None
    return list(tokenizer.encode([text])[0])


def end_of_turn(tokenizer: Tokenizer) -> int | None:
    """The token with which the chat template closes an answer, if it is one token."""
    return _turns(tokenizer).end_token if tokenizer.chat_template() else None


def closing_text(tokenizer: Tokenizer) -> str:
    """The text with which the chat template closes an answer."""
    return _turns(tokenizer).closing if tokenizer.chat_template() else ""


def _turns(tokenizer: Tokenizer) -> Turns:
    return Turns(ChatTemplate(tokenizer).tokenizer_for(Conversation([])))
