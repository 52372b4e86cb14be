"""One record, of any common form, becomes one conversation."""

import itertools
import re
from dataclasses import dataclass, field, replace
from typing import Any

from optforge.data.notes import Notes
from optforge.data.records.columns import (
    ANSWERS,
    CHATS,
    CHOSEN,
    PROMPTS,
    REJECTED,
    SEGMENTS,
    Columns,
    Fields,
    as_text,
    is_chat,
)
from optforge.data.records.marks import Piece, mark_against_record
from optforge.data.records.messages import (
    REASONING,
    Message,
    ends_in_answer,
    read_messages,
    read_tools,
    unpacked,
    with_reasoning,
)
from optforge.errors import RecipeError
from optforge.recipe.data import DataSettings

_TRANSCRIPT_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_SYSTEM = ("system", "system_prompt", "system_message")
_VERDICTS = {"true": True, "false": False}
_VERDICTS_ON_ANSWERS = _VERDICTS | {"1": True, "1.0": True, "0": False, "0.0": False, "-1": False}


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    learned: frozenset[int] = frozenset()  # the answers with a loss, by their place among the messages
    tools: list[dict[str, Any]] | None = None
    is_chat: bool = False  # stored as messages, and not as a prompt with its answer
    pieces: dict[int, list[Piece]] = field(default_factory=dict)  # of the answers that are learned only in part
    is_written_out: bool = False  # its messages have their own marks of turns, and need no template


def read_conversation(fields: Fields, columns: Columns, settings: DataSettings, notes: Notes) -> Conversation | None:
    """None for a record that is left out; `notes` has the reason."""
    where = fields.where
    source = fields.find(settings.field) if settings.field else fields.find(*CHATS, *PROMPTS, columns.source)
    source = source or columns.source
    if source.strip().lower() == SEGMENTS:
        return _segments(fields, source, notes)
    if fields.find(*CHOSEN) and fields.find(*REJECTED) and not _names_an_answer(settings):
        messages = _preferred(fields, source, settings)
    else:
        messages = _prompt(fields, source, settings)
        target = settings.target_field or fields.find(*ANSWERS, columns.target) or columns.target
        chat = is_chat(source, fields.values.get(source))
        # Beside a finished chat, a field such as `answer` is no further turn.
        if not chat or settings.target_field or (fields.find(target) and not ends_in_answer(messages)):
            messages = _as_context(messages) if chat else messages
            messages += _answer(fields, target or "answer", notes)
    if not is_good(fields, settings, notes, on_answer=True):
        return None
    messages = _with_context(_history(fields) + messages, fields, settings)
    tools = read_tools(fields.take("tools", "functions"), where)
    if set(REASONING) & set(settings.ignore_fields):
        messages = [{key: value for key, value in m.items() if key not in REASONING} for m in messages]
    fields.note_unused(notes, [message["content"] for message in messages])
    wanted = [message.pop("learn", True) and message["role"] == "assistant" for message in messages]
    pieces = {index: message.pop("pieces") for index, message in enumerate(messages) if "pieces" in message}
    opening = sum(1 for _ in itertools.takewhile(lambda message: message["role"] == "assistant", messages))
    answers = [index for index in range(opening, len(messages)) if wanted[index]]
    learned = frozenset(index for index in answers if _says_something(messages[index]))
    if not learned:
        roles = ", ".join(dict.fromkeys(message["role"] for message in messages)) or "none"
        reason = f"it has no reply from the role 'assistant' to learn (its roles: {roles:.60})"
        if answers:
            reason = "its answer is empty"
        elif any(message["role"] == "assistant" for message in messages[opening:]):
            reason = "its answers are marked as not to be learned"
        notes.leave_out(reason, where)
        return None
    return Conversation(messages, learned, tools, is_chat(source, fields.values.get(source)), pieces)


def split_turns(conversation: Conversation, turns: str) -> list[Conversation]:
    """What data.turns makes of it. An answer reaches from one message of the user to the next, over any tool calls."""
    if turns == "all" or conversation.is_written_out:
        return [conversation]
    messages = conversation.messages
    asked = list(itertools.accumulate(message["role"] == "user" for message in messages))
    answers = [list(group) for _, group in itertools.groupby(sorted(conversation.learned), key=asked.__getitem__)]
    kept = answers if turns == "each" else answers[-1:]
    return [replace(conversation, messages=messages[: each[-1] + 1], learned=frozenset(each)) for each in kept]


def is_good(fields: Fields, settings: DataSettings, notes: Notes, on_answer: bool) -> bool:
    """Whether no label marks the record as bad. Beside plain text, 0 and 1 are more often classes."""
    if mark := mark_against_record(fields):
        notes.leave_out(f"'{mark}' marks it as not to be learned", fields.where)
        return False
    name = fields.find("label", "kto_tag")
    if name is None or name == fields.find(settings.target_field):
        return True
    value = fields.values[name]
    verdict = (_VERDICTS_ON_ANSWERS if on_answer or settings.preferred else _VERDICTS).get(str(value).strip().lower())
    if verdict is None:
        if settings.preferred and not fields.find(*CHOSEN):
            raise RecipeError(f"{fields.where}: data.preferred needs a true or false '{name}', not {value!r:.40}.")
        return True
    fields.take(name)
    if not verdict and not settings.preferred:
        raise RecipeError(
            f"{fields.where}: '{name}' is {str(value).lower()}, which in preference data marks a bad answer. Set "
            "data.preferred=true to train on the good answers alone. (If the label means something else, list it in "
            "data.ignore_fields.)"
        )
    if not verdict:
        notes.leave_out("it is labelled as bad", fields.where)
    return verdict


def _segments(fields: Fields, source: str, notes: Notes) -> Conversation | None:
    """Axolotl's form for a text with no template, in which a true label marks what is learned."""
    segments = unpacked(fields.value(source), source, fields.where)
    is_list = isinstance(segments, list) and all(isinstance(segment, dict) for segment in segments)
    if not is_list or not all(isinstance(segment.get("label"), bool) for segment in segments):
        raise RecipeError(f'{fields.where}: \'{source}\' has to be a list such as [{{"label": true, "text": "..."}}].')
    texts = [Fields((fields.where, segment)).text("text") for segment in segments]
    fields.note_unused(notes)
    learned = frozenset(index for index, segment in enumerate(segments) if segment["label"])
    if not learned:
        notes.leave_out("no segment of it has a true label", fields.where)
        return None
    messages = [
        {"role": "assistant" if index in learned else "user", "content": text} for index, text in enumerate(texts)
    ]
    return Conversation(messages, learned, is_written_out=True)


def _names_an_answer(settings: DataSettings) -> bool:
    return bool(settings.target_field) or (str(settings.field).lower() in CHOSEN + REJECTED and not settings.preferred)


def _prompt(fields: Fields, source: str, settings: DataSettings) -> list[Message]:
    if is_chat(source, fields.values.get(source)):
        return read_messages(fields.value(source), source, fields.where)
    asked = fields.text(source)
    taken = {source, fields.find(settings.target_field), *map(fields.find, settings.context_fields)}
    sides = ("instruction", "context", "passage"), ("input",)
    before, after = (fields.texts(*(name for name in names if fields.find(name) not in taken)) for names in sides)
    if source.strip().lower() == "instruction":  # the task leads, and what it is about follows
        before, after = [], before + after
    parts = dict.fromkeys(part for part in (*before, asked, *after) if part)
    return [{"role": "user", "content": "\n\n".join(parts)}]


def _answer(fields: Fields, target: str, notes: Notes) -> list[Message]:
    value = fields.value(target)
    if isinstance(value, dict) and not {"role", "from"} & set(value) and "text" in value:  # SQuAD
        value = value["text"]
    if isinstance(value, list) and not any(isinstance(item, dict) and {"role", "from"} & set(item) for item in value):
        texts = [as_text(item.get("text") if isinstance(item, dict) else item, target, fields.where) for item in value]
        if len(set(texts)) > 1:
            notes.remark(f"'{target}' lists several answers, and only the first is learned.", fields.where)
        value = texts[0] if texts else ""
    if isinstance(value, dict | list) and (isinstance(value, list) or {"role", "from"} & set(value)):
        return read_messages(value, target, fields.where)
    answer = {"role": "assistant", "content": as_text(value, target, fields.where)}
    thoughts = [name for name in map(fields.find, REASONING) if isinstance(fields.rest().get(name or ""), str)]
    return [with_reasoning(answer, "\n".join(fields.texts(*thoughts)))]


def _preferred(fields: Fields, source: str, settings: DataSettings) -> list[Message]:
    names = str(fields.find(*CHOSEN)), str(fields.find(*REJECTED))
    if not settings.preferred:
        raise RecipeError(
            f"{fields.where}: '{names[0]}' and '{names[1]}' are preference data, which has a bad answer beside each "
            "good one. Set data.preferred=true to train on the good answers alone."
        )
    prompt = _prompt(fields, source, settings) if source not in names and fields.find(source) else []
    chosen, rejected = ((not prompt and _transcript(fields.value(n))) or _answer(fields, n, Notes()) for n in names)
    if chosen and chosen[0]["role"] == "assistant":
        if not prompt:
            raise RecipeError(f"{fields.where}: '{names[0]}' has no prompt beside it. Name that with data.field.")
        return _as_context(prompt) + chosen
    # Both hold the whole chat, and the prompt is what they share.
    shared = sum(
        1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(chosen[:-1], rejected, strict=False))
    )
    return _as_context(chosen[:shared]) + chosen[shared:]


def _transcript(value: Any) -> list[Message]:
    """The turns of a text such as "Human: ... Assistant: ..."."""
    if not isinstance(value, str) or not _TRANSCRIPT_TURN.match(value):
        return []
    _, *parts = _TRANSCRIPT_TURN.split(value)
    roles = {"Human": "user", "Assistant": "assistant"}
    return [{"role": roles[role], "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]


def _history(fields: Fields) -> list[Message]:
    name = fields.find("history")
    history = fields.values[name] if name else None
    if isinstance(history, str) and history.lstrip().startswith("["):
        history = unpacked(history, "history", fields.where)
    if not isinstance(history, list) or not all(isinstance(turn, dict | list) for turn in history):
        return []  # it is then named as a field that is not used
    fields.take(name)
    turns: list[Any] = []
    for turn in history:
        if isinstance(turn, list) and len(turn) != 2:
            raise RecipeError(f"{fields.where}: each entry of 'history' has to be a pair, [question, answer].")
        pair = zip(("user", "assistant"), turn, strict=True)
        turns += [turn] if isinstance(turn, dict) else [{"role": role, "content": text} for role, text in pair]
    return read_messages(turns, "history", fields.where)


def _with_context(messages: list[Message], fields: Fields, settings: DataSettings) -> list[Message]:
    """Adds data.context_fields to the first question, and a system prompt that has a field of its own."""
    asking = next((message for message in messages if message["role"] == "user"), None)
    if asking and (context := fields.texts(*settings.context_fields)):
        asking["content"] = "\n\n".join([*context, asking["content"]])
    unread = fields.rest()
    system = fields.texts(*(name for name in map(fields.find, _SYSTEM) if name in unread))
    if not system:
        return messages
    own = [messages.pop(0)["content"]] if messages and messages[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join(dict.fromkeys(filter(None, system + own)))}, *messages]


def _as_context(messages: list[Message]) -> list[Message]:
    return [message | {"learn": False} for message in messages]


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip() or "tool_calls" in message or "reasoning_content" in message)
