"""Prompts for generation, made as training made them."""

from optforge.data.chat.images import as_typed_parts
from optforge.data.chat.template import ChatTemplate, TemplateRefusedError, render
from optforge.data.chat.turn_format import TurnFormat
from optforge.data.records.conversation import Conversation
from optforge.data.records.image_places import IMAGE
from optforge.data.records.messages import Tools, read_tools
from optforge.errors import RecipeError
from optforge.interface import Tokenizer


def text_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """Tokenizes a text as the beginning of a document: with BOS if the tokenizer adds one, and with no end token."""
    ids = list(tokenizer.encode([text])[0])
    return missing_opening(tokenizer, ids) + ids


def missing_opening(tokenizer: Tokenizer, ids: list[int]) -> list[int]:
    """Returns the BOS that the tokenizer adds, unless these tokens have it written out.

    A processor adds it to a chat too, and a tokenizer does not. So it opens every chat of a model that reads images.
    """
    opening = tokenizer.opening()
    return [] if ids[: len(opening)] == opening else opening


def question_ids(
    tokenizer: Tokenizer, question: str, system: str | None = None, tools: Tools | str = None
) -> list[int]:
    """Returns the tokens that training put before the first learned token of an answer to this question.

    They are the chat template's generation prompt. Without a template, each message is a line of its own. `tools` is
    a list of functions, or JSON text that holds one.
    """
    text = question_text(tokenizer, question, system, tools)
    return list(tokenizer.encode([text])[0]) if tokenizer.chat_template() else text_ids(tokenizer, text)


def question_text(tokenizer: Tokenizer, question: str, system: str | None = None, tools: Tools | str = None) -> str:
    """Returns the text of `question_ids`. Each `IMAGE` in the question becomes the template's placeholder."""
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": question})
    conversation = Conversation(messages, tools=read_tools(tools, "generate.tools"))
    if not tokenizer.chat_template():
        if conversation.tools or IMAGE in question:
            needing = "Tools" if conversation.tools else "Images"
            raise RecipeError(f"{needing} need a chat template, and the tokenizer has none. Set data.template.")
        texts = [message["content"] for message in messages]
        lines = [text if text[-1:].isspace() else text + "\n" for text in texts]
        return "".join(lines)
    try:
        fitted = ChatTemplate(tokenizer).tokenizer_for(conversation)
        return render(fitted, list(map(as_typed_parts, messages)), open_reply=True, tools=conversation.tools)
    except TemplateRefusedError as error:
        raise RecipeError(f"The chat template refuses the prompt: {error}") from None


def end_of_turn(tokenizer: Tokenizer) -> int | None:
    """Returns the token with which the chat template closes an answer, or None if there is no such token."""
    return _turn_format(tokenizer).end_token if tokenizer.chat_template() else None


def closing_text(tokenizer: Tokenizer) -> str:
    """Returns the text with which the chat template closes an answer. It is empty without a template."""
    return _turn_format(tokenizer).closing if tokenizer.chat_template() else ""


def _turn_format(tokenizer: Tokenizer) -> TurnFormat:
    return TurnFormat(ChatTemplate(tokenizer).tokenizer_for(Conversation([])))
