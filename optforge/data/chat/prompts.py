"""Prompts for generation, made as training made them."""

from optforge.data.chat.template import ChatTemplate, TemplateRefusedError, render
from optforge.data.chat.turn_format import TurnFormat
from optforge.data.records.conversation import Conversation
from optforge.data.records.messages import Tools, read_tools
from optforge.errors import RecipeError
from optforge.interface import Tokenizer


def text_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """Tokenizes a text as the beginning of a document: with BOS if the tokenizer adds one, and with no end token."""
    opening = tokenizer.opening()
    ids = list(tokenizer.encode([text])[0])
    has_opening = ids[: len(opening)] == opening  # The user may have written it out.
    return ids if has_opening else opening + ids


def question_ids(
    tokenizer: Tokenizer, question: str, system: str | None = None, tools: Tools | str = None
) -> list[int]:
    """Returns the tokens that training put before the first learned token of an answer to this question.

    They are the chat template's generation prompt. Without a template, each message is a line of its own. `tools` is
    a list of functions, or JSON text that holds one.
    """
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": question})
    conversation = Conversation(messages, tools=read_tools(tools, "generate.tools"))
    if not tokenizer.chat_template():
        if conversation.tools:
            raise RecipeError("Tools need a chat template, and the tokenizer has none. Set data.template.")
        texts = [message["content"] for message in messages]
        lines = [text if text[-1:].isspace() else text + "\n" for text in texts]
        return text_ids(tokenizer, "".join(lines))
    try:
        fitted = ChatTemplate(tokenizer).tokenizer_for(conversation)
        text = render(fitted, messages, open_reply=True, tools=conversation.tools)
    except TemplateRefusedError as error:
        raise RecipeError(f"The chat template refuses the prompt: {error}") from None
    return list(tokenizer.encode([text])[0])


def end_of_turn(tokenizer: Tokenizer) -> int | None:
    """Returns the token with which the chat template closes an answer, or None if there is no such token."""
    return _turn_format(tokenizer).end_token if tokenizer.chat_template() else None


def closing_text(tokenizer: Tokenizer) -> str:
    """Returns the text with which the chat template closes an answer. It is empty without a template."""
    return _turn_format(tokenizer).closing if tokenizer.chat_template() else ""


def _turn_format(tokenizer: Tokenizer) -> TurnFormat:
    return TurnFormat(ChatTemplate(tokenizer).tokenizer_for(Conversation([])))
