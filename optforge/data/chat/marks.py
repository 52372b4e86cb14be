"""Marks that pass through a chat template unchanged, and show where it has put each message.

A template is any Jinja program, so there is no way to ask it where a message went. We wrap the text of each message
that is not the assistant's in two marks, render the chat, and take the marks out again. Writing the marks of message 0
as [0> and <0]:

    rendered with marks    <user>[0>Sky?<0]<end><bot>Blue.<end>
    without them           <user>Sky?<end><bot>Blue.<end>
    marks                  Mark(6, "start", 0), Mark(10, "end", 0)

The assistant's messages get no marks, since templates cut them apart to look for reasoning.
"""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from optforge.data.records.messages import Message

Side = Literal["start", "end"]

# A mark holds nothing that a template would escape or trim, and a number that is unlikely to stand in real text.
_MARK = re.compile(r"@@739154(start|end)(\d+)@@")
_GENERATION_TAG = re.compile(r"\{%(?P<before>[-+]?)\s*(?P<end>end)?generation\s*(?P<after>[-+]?)%\}")


class Mark(NamedTuple):
    """Where the text of a message starts or ends in a rendered chat."""

    position: int  # in the text without marks
    side: Side
    message_index: int


class MarkedText(NamedTuple):
    """A rendered chat from which the marks have been taken out, and those marks in the order of the text."""

    text: str
    marks: list[Mark]


def mark_text(side: Side, message_index: int) -> str:
    """Returns the characters that stand for a mark."""
    return f"@@739154{side}{message_index}@@"


def with_marks(messages: Sequence[Message]) -> list[Message]:
    """Returns the messages with a mark on each side of their text, except for the assistant's."""
    marked = []
    for index, message in enumerate(messages):
        content = message["content"]
        is_empty_system_prompt = message["role"] == "system" and not content.strip()
        if message["role"] == "assistant" or is_empty_system_prompt:
            marked.append(message)
            continue
        # The marks go inside the outer white space, so that a template that trims a message can still do so.
        start = len(content) - len(content.lstrip())
        stop = start + len(content.strip())
        inside = mark_text("start", index) + content[start:stop] + mark_text("end", index)
        marked.append(message | {"content": content[:start] + inside + content[stop:]})
    return marked


def take_out_marks(rendered: str) -> MarkedText:
    """Removes the marks from a rendered chat, and notes where each of them stood."""
    marks = []
    removed = 0
    for found in _MARK.finditer(rendered):
        side: Side = "start" if found[1] == "start" else "end"
        marks.append(Mark(found.start() - removed, side, int(found[2])))
        removed += len(found[0])
    return MarkedText(_MARK.sub("", rendered), marks)


def text_after_message_0(rendered: str) -> str:
    """Returns the text from the last end mark of message 0 up to the next mark, or to the end if there is none."""
    rest = rendered.rpartition(mark_text("end", 0))[2]
    return _MARK.split(rest, maxsplit=1)[0]


def end_marks_by_message(marks: Sequence[Mark]) -> dict[int, int]:
    """Maps the index of each message that the template has shown to the index of its end mark in `marks`."""
    return {mark.message_index: number for number, mark in enumerate(marks) if mark.side == "end"}


def generation_tags_as_marks(template: str) -> str | None:
    """Rewrites a template so that it prints a mark at each `{% generation %}` and `{% endgeneration %}`.

    With these tags a template says itself what is learned. Returns None for a template that has none.
    """

    def as_mark(tag: re.Match[str]) -> str:
        # `with` keeps the scope that the tag gave its variables. The + or - on each side keeps its white space control.
        opening = "{%" + tag["before"]
        closing = tag["after"] + "%}"
        if tag["end"]:
            return opening + " endif %}" + mark_text("end", 0) + "{% endwith " + closing
        return opening + " with %}" + mark_text("start", 0) + "{% if true " + closing

    rewritten, count = _GENERATION_TAG.subn(as_mark, template)
    return rewritten if count else None
