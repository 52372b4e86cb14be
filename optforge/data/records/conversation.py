"""From a record of any common form to one conversation.

A chat, a prompt with its answer, an Alpaca record and the chosen side of a preference pair all become the same thing:

    {"system": "Be brief.", "instruction": "Translate.", "input": "Hi", "output": "Salut"}

    messages    system "Be brief.", user "Translate.\\n\\nHi", assistant "Salut"
    learned     {2}
"""

import itertools
import re
from dataclasses import dataclass, field, replace
from typing import Any

from optforge.data.field_names import ANSWERS, CHATS, CHOSEN, PROMPTS, REJECTED, SEGMENTS
from optforge.data.notes import Notes
from optforge.data.read.record import Record
from optforge.data.records.columns import Columns, is_chat, is_message, is_preference_pair
from optforge.data.records.fields import Fields, as_text, folded
from optforge.data.records.image_places import IMAGE, StoredImage, take_images
from optforge.data.records.loss_flags import MessagePart, is_to_be_learned
from optforge.data.records.messages import (
    REASONING,
    Message,
    Tools,
    ends_in_answer,
    parsed_if_text,
    read_messages,
    read_tools,
    with_reasoning,
)
from optforge.errors import RecipeError
from optforge.recipe.data import DataSettings

_TRANSCRIPT_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_TRANSCRIPT_ROLES = {"Human": "user", "Assistant": "assistant"}
_SYSTEM_PROMPTS = ("system", "system_prompt", "system_message")


@dataclass(frozen=True)
class Conversation:
    """Messages in the form that chat templates take, and which of them are learned.

    Attributes:
        messages: Each has a `role`, and text for its `content`.
        learned: The indices of the answers that have a loss.
        tools: The functions that the assistant may call.
        is_chat: Whether the record holds a list of messages, and not a prompt with its answer.
        parts: The parts of each message that is learned only in part, by its index.
        is_written_out: Whether the messages hold their own role tags, and so are joined with no template.
        images: The record's images. Each has an `IMAGE` in the text of a message, in the same order.
    """

    messages: list[Message]
    learned: frozenset[int] = frozenset()
    tools: Tools = None
    is_chat: bool = False
    parts: dict[int, list[MessagePart]] = field(default_factory=dict)
    is_written_out: bool = False
    images: tuple[StoredImage, ...] = ()

    @property
    def images_shown(self) -> tuple[StoredImage, ...]:
        """Those of `images` that its messages have. They are fewer if it is the start of a longer conversation."""
        return self.images[: sum(message["content"].count(IMAGE) for message in self.messages)]

    @property
    def ends_in_learned_answer(self) -> bool:
        """Whether the last message is learned."""
        return len(self.messages) - 1 in self.learned

    @property
    def needs_template(self) -> bool:
        """Whether it holds more than plain lines of text can show."""
        has_calls = any("tool_calls" in message for message in self.messages)
        return self.is_chat or bool(self.tools) or has_calls or bool(self.images)


def read_conversation(fields: Fields, columns: Columns, settings: DataSettings, notes: Notes) -> Conversation | None:
    """Returns the record's conversation, or None for a record that is left out. `notes` then has the reason."""
    # One file may mix the forms, so this record's own fields count before those of the first record.
    source = fields.find(settings.field) if settings.field else fields.find(*CHATS, *PROMPTS, columns.source)
    source = source or columns.source
    if folded(source) == SEGMENTS:
        return _from_segments(fields, source, notes)

    if is_preference_pair(fields) and not _names_an_answer(settings):
        messages = _chosen_chat(fields, source, settings)
    else:
        messages = _prompt_and_answer(fields, source, columns, settings, notes)
    if not is_to_be_learned(fields, settings, notes, has_answer=True):
        return None

    messages = _history(fields) + messages
    _add_context_fields(messages, fields, settings)
    messages = _with_system_prompt(messages, fields)
    images = take_images(messages, fields, settings)
    tools = read_tools(fields.take("tools", "functions"), fields.where)
    if set(REASONING) & set(settings.ignore_fields):
        messages = [_without_reasoning(message) for message in messages]
    fields.note_unused(notes, [message["content"] for message in messages])

    learned = _learned_answers(messages, fields.where, notes)
    if not learned:
        return None
    # These two keys are ours, and a template must not see them.
    parts = {index: message.pop("pieces") for index, message in enumerate(messages) if "pieces" in message}
    for message in messages:
        message.pop("learn", None)
    return Conversation(messages, learned, tools, is_chat(source, fields.values.get(source)), parts, images=images)


def split_turns(conversation: Conversation, turns: str) -> list[Conversation]:
    """Applies `data.turns`: `all` keeps the chat, `last` learns its last answer, and `each` gives a chat for each.

    One answer reaches from a message of the user to the next, over any tool calls between them.
    """
    if turns == "all" or conversation.is_written_out:
        return [conversation]
    messages = conversation.messages
    questions_so_far = list(itertools.accumulate(message["role"] == "user" for message in messages))
    groups = itertools.groupby(sorted(conversation.learned), key=lambda index: questions_so_far[index])
    answers = [list(indices) for _, indices in groups]
    if turns == "last":
        answers = answers[-1:]
    return [
        replace(conversation, messages=messages[: indices[-1] + 1], learned=frozenset(indices)) for indices in answers
    ]


def _learned_answers(messages: list[Message], where: str, notes: Notes) -> frozenset[int]:
    """Returns the indices of the answers to learn. If there is none, it notes why the record is left out."""
    # A greeting with which the assistant opens a chat answers nothing.
    greetings = len(list(itertools.takewhile(lambda message: message["role"] == "assistant", messages)))
    answers = [index for index in range(greetings, len(messages)) if messages[index]["role"] == "assistant"]
    wanted = [index for index in answers if messages[index].get("learn", True)]
    learned = frozenset(index for index in wanted if _says_something(messages[index]))
    if learned:
        return learned

    if wanted:
        reason = "its answer is empty"
    elif answers:
        reason = "its answers are marked as not to be learned"
    else:
        roles = ", ".join(dict.fromkeys(message["role"] for message in messages)) or "none"
        reason = f"it has no reply from the role 'assistant' to learn (its roles: {roles:.60})"
    notes.leave_out(reason, where)
    return learned


def _from_segments(fields: Fields, source: str, notes: Notes) -> Conversation | None:
    """Reads Axolotl's form for a text with no template, in which a true label marks what is learned."""
    segments = parsed_if_text(fields.value(source), source, fields.where)
    is_list = isinstance(segments, list) and all(isinstance(segment, dict) for segment in segments)
    if not is_list or not all(isinstance(segment.get("label"), bool) for segment in segments):
        raise RecipeError(f'{fields.where}: \'{source}\' has to be a list such as [{{"label": true, "text": "..."}}].')
    messages = []
    for segment in segments:
        role = "assistant" if segment["label"] else "user"
        messages.append({"role": role, "content": Fields(Record(fields.where, segment)).text("text")})
    fields.note_unused(notes)
    learned = frozenset(index for index, segment in enumerate(segments) if segment["label"])
    if not learned:
        notes.leave_out("no segment of it has a true label", fields.where)
        return None
    return Conversation(messages, learned, is_written_out=True)


def _names_an_answer(settings: DataSettings) -> bool:
    """Whether the user has said which side of a preference pair to read."""
    names_a_side = str(settings.field).lower() in CHOSEN + REJECTED
    return bool(settings.target_field) or (names_a_side and not settings.preferred)


def _prompt_and_answer(
    fields: Fields, source: str, columns: Columns, settings: DataSettings, notes: Notes
) -> list[Message]:
    prompt = _prompt(fields, source, settings)
    target = settings.target_field or fields.find(*ANSWERS, columns.target) or columns.target
    if not is_chat(source, fields.values.get(source)):
        return prompt + _answer(fields, target or "answer", notes)
    # Beside a finished chat, a field such as `answer` is no further turn.
    if settings.target_field or (fields.find(target) and not ends_in_answer(prompt)):
        return _as_context(prompt) + _answer(fields, target, notes)
    return prompt


def _prompt(fields: Fields, source: str, settings: DataSettings) -> list[Message]:
    """Returns the chat in the field `source`, or one question made of it and of the fields that go with it."""
    if is_chat(source, fields.values.get(source)):
        return read_messages(fields.value(source), source, fields.where)
    question = fields.text(source)
    used_elsewhere = {source, fields.find(settings.target_field), *map(fields.find, settings.context_fields)}

    def texts_of(*names: str) -> list[str]:
        return fields.texts(*[name for name in names if fields.find(name) not in used_elsewhere])

    context = texts_of("instruction", "context", "passage")
    given_input = texts_of("input")
    if folded(source) == "instruction":  # The task leads, and what it is about follows.
        paragraphs = [question, *context, *given_input]
    else:
        paragraphs = [*context, question, *given_input]
    return [{"role": "user", "content": _joined(paragraphs)}]


def _answer(fields: Fields, target: str, notes: Notes) -> list[Message]:
    """Reads the field `target`, which holds a text, a list of equally good texts, or messages."""
    value = fields.value(target)
    if isinstance(value, dict) and not is_message(value) and "text" in value:  # SQuAD
        value = value["text"]
    if isinstance(value, list) and not any(map(is_message, value)):
        items = [item.get("text") if isinstance(item, dict) else item for item in value]
        texts = [as_text(item, target, fields.where) for item in items]
        if len(set(texts)) > 1:
            notes.remark(f"'{target}' lists several answers, and only the first is learned.", fields.where)
        value = texts[0] if texts else ""
    if isinstance(value, list) or is_message(value):
        return read_messages(value, target, fields.where)

    answer = {"role": "assistant", "content": as_text(value, target, fields.where)}
    unread = fields.rest()
    thought_fields = [name for name in map(fields.find, REASONING) if name and isinstance(unread.get(name), str)]
    return [with_reasoning(answer, "\n".join(fields.texts(*thought_fields)))]


def _chosen_chat(fields: Fields, source: str, settings: DataSettings) -> list[Message]:
    """Returns the prompt and the chosen answer of a preference pair."""
    chosen_field = str(fields.find(*CHOSEN))
    rejected_field = str(fields.find(*REJECTED))
    if not settings.preferred:
        raise RecipeError(
            f"{fields.where}: '{chosen_field}' and '{rejected_field}' are preference data, which has a bad answer "
            "beside each good one. Use method=dpo or method=reward to learn from both, or data.preferred=true to train "
            "on the good answers alone."
        )
    has_prompt = source not in (chosen_field, rejected_field) and fields.find(source)
    prompt = _prompt(fields, source, settings) if has_prompt else []

    def side(name: str) -> list[Message]:
        transcript = [] if prompt else _transcript(fields.value(name))
        return transcript or _answer(fields, name, Notes())

    chosen = side(chosen_field)
    rejected = side(rejected_field)
    if chosen and chosen[0]["role"] == "assistant":
        if not prompt:
            raise RecipeError(f"{fields.where}: '{chosen_field}' has no prompt beside it. Name that with data.field.")
        return _as_context(prompt) + chosen

    # Both sides hold the whole chat, and the prompt is what they have in common.
    prompt_length = 0
    for one, other in zip(chosen[:-1], rejected, strict=False):
        if one != other:
            break
        prompt_length += 1
    return _as_context(chosen[:prompt_length]) + chosen[prompt_length:]


def is_transcript(value: Any) -> bool:
    """Whether a value is a text such as "Human: ... Assistant: ..."."""
    return isinstance(value, str) and _TRANSCRIPT_TURN.match(value) is not None


def _transcript(value: Any) -> list[Message]:
    """Returns the turns of a text such as "Human: ... Assistant: ...", and none for any other value."""
    if not is_transcript(value):
        return []
    _, *speakers_and_texts = _TRANSCRIPT_TURN.split(value)
    turns = zip(speakers_and_texts[::2], speakers_and_texts[1::2], strict=True)
    return [{"role": _TRANSCRIPT_ROLES[speaker], "content": text} for speaker, text in turns]


def _history(fields: Fields) -> list[Message]:
    """Reads Alpaca's `history`, which holds earlier turns as messages or as pairs of a question and an answer."""
    name = fields.find("history")
    history = fields.values[name] if name else None
    if isinstance(history, str) and history.lstrip().startswith("["):
        history = parsed_if_text(history, "history", fields.where)
    if not isinstance(history, list) or not all(isinstance(turn, dict | list) for turn in history):
        return []  # The field is then named among those that are not used.
    fields.take(name)
    turns = []
    for turn in history:
        if isinstance(turn, dict):
            turns.append(turn)
            continue
        if len(turn) != 2:
            raise RecipeError(f"{fields.where}: each entry of 'history' has to be a pair, [question, answer].")
        question, answer = turn
        turns += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return read_messages(turns, "history", fields.where)


def _add_context_fields(messages: list[Message], fields: Fields, settings: DataSettings) -> None:
    """Puts the texts of `data.context_fields` before the first question."""
    for message in messages:
        if message["role"] == "user":
            message["content"] = "\n\n".join([*fields.texts(*settings.context_fields), message["content"]])
            return


def _with_system_prompt(messages: list[Message], fields: Fields) -> list[Message]:
    """Puts a system prompt that has a field of its own first, joined to any that the chat has."""
    unread = fields.rest()
    texts = fields.texts(*[name for name in map(fields.find, _SYSTEM_PROMPTS) if name in unread])
    if not texts:
        return messages
    if messages and messages[0]["role"] == "system":
        texts.append(messages[0]["content"])
        messages = messages[1:]
    return [{"role": "system", "content": _joined(texts)}, *messages]


def _joined(paragraphs: list[str]) -> str:
    """Joins paragraphs, without those that are empty or repeat an earlier one."""
    return "\n\n".join(dict.fromkeys(filter(None, paragraphs)))


def _as_context(messages: list[Message]) -> list[Message]:
    return [message | {"learn": False} for message in messages]


def _without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in REASONING}


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip()) or "tool_calls" in message or "reasoning_content" in message
