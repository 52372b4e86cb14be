"""Puts the images into a chat that has been rendered as plain text.

The rest of this package finds the learned spans in a chat whose images are only the word `IMAGE`. A template has its
own way to show an image, which it uses for a typed part, and it may move the image within its message or trim the text
around it. So each message with images is rendered once more as typed parts, and whatever that changes is spliced in:

    as text           USER: What is{IMAGE}this? ASSISTANT: «A cat.»
    as typed parts    USER: <image>\\nWhat is this? ASSISTANT: «A cat.»

The answers are the same in both, so their spans only move.
"""

from collections.abc import Sequence
from typing import NamedTuple

from optforge.data.chat.template import TemplateRefusedError, render
from optforge.data.records.conversation import Conversation
from optforge.data.records.image_places import IMAGE
from optforge.data.records.loss_flags import Span
from optforge.data.records.messages import Message
from optforge.interface import Tokenizer


class SpannedText(NamedTuple):
    """A rendered chat, with what is learned of it and what is not learned within that."""

    text: str
    learned: list[Span]
    unlearned: list[Span]


def as_typed_parts(message: Message) -> Message:
    """Returns a message that has images in the form of transformers, and any other as it is."""
    if IMAGE not in message["content"]:
        return message
    parts = []
    for number, text in enumerate(message["content"].split(IMAGE)):
        if number:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return message | {"content": parts}


def with_images_shown(tokenizer: Tokenizer, conversation: Conversation, chat: SpannedText) -> SpannedText:
    """Returns the chat with the template's placeholders for its images. `tokenizer` has the template that made it."""
    messages = list(conversation.messages)
    before = render(tokenizer, messages, tools=conversation.tools)
    for index, message in enumerate(conversation.messages):
        count = message["content"].count(IMAGE)
        if not count:
            continue
        messages[index] = as_typed_parts(message)
        after = render(tokenizer, messages, tools=conversation.tools)
        if before.count(IMAGE) - after.count(IMAGE) != count:
            raise TemplateRefusedError(f"it leaves out the images of the role '{message['role']:.30}'")
        chat = _spliced(chat, before, after)
        before = after
    return chat


def _spliced(chat: SpannedText, before: str, after: str) -> SpannedText:
    """Makes in `chat` the change that turns `before` into `after`. It takes in the first `IMAGE` that is left."""
    same_start = _same_characters(before, after)
    same_end = _same_characters(before[same_start:][::-1], after[same_start:][::-1])
    old = before[same_start : len(before) - same_end]
    new = after[same_start : len(after) - same_end]

    # The trained text may have more than the template wrote, such as the opening of an earlier answer.
    start = same_start + chat.text.find(IMAGE) - before.find(IMAGE)
    changed = Span(start, start + len(old))
    if not chat.text.startswith(old, start) or any(map(changed.overlaps, chat.learned)):
        raise TemplateRefusedError("an image changes how it writes the answers")

    def moved(spans: Sequence[Span]) -> list[Span]:
        shift = len(new) - len(old)
        return [Span(span.start + shift, span.stop + shift) if span.start > start else span for span in spans]

    text = chat.text[: changed.start] + new + chat.text[changed.stop :]
    return SpannedText(text, moved(chat.learned), moved(chat.unlearned))


def _same_characters(first: str, second: str) -> int:
    """Returns the length of the two texts' common beginning."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
