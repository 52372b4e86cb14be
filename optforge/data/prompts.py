"""A question as a model that was trained on answers expects it."""

from optforge.interface import Tokenizer


def question_ids(tokenizer: Tokenizer, question: str) -> list[int]:
    """What training put before the first learned token: the chat template's text, or else a line of its own."""
    if tokenizer.chat_template():
        return list(tokenizer.encode([tokenizer.render_chat([{"role": "user", "content": question}], True)])[0])
    return list(tokenizer.encode([question + "\n"], special=True)[0])


def end_of_turn(tokenizer: Tokenizer) -> int | None:
    """The token with which the chat template closes an answer, if it has one."""
    if not tokenizer.chat_template():
        return None
    chat = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]
    closing = tokenizer.encode([tokenizer.render_chat(chat, False).rpartition("Answer")[2].strip()])[0]
    return closing[0] if closing and not tokenizer.decode(closing[:1]) else None
