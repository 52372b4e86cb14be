"""Messages and tools, from the forms in which they are stored to the one that chat templates take.

That form is OpenAI's, with plain text for the content and an object for the arguments of a call:

    stored    {"from": "function_call", "value": "{\\"name\\": \\"add\\", \\"arguments\\": {\\"a\\": 2}}"}
    read      {"role": "assistant", "content": "",
               "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}]}
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from optforge.data.field_names import ANSWERS, PROMPTS
from optforge.data.read.json_records import parse_json
from optforge.data.read.record import Record
from optforge.data.records.fields import Fields, as_list, as_text, holds_media, sound_or_video_in
from optforge.data.records.image_places import IMAGE, image_of_part, images_in, is_image_part, with_places
from optforge.data.records.loss_flags import MessagePart, take_flag, take_ranges
from optforge.errors import RecipeError

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

REASONING = ("reasoning_content", "reasoning", "thinking")
_CALLING_ROLES = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "bard", "bing", *_CALLING_ROLES), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    "developer": "system",
}
_ROLE_KEYS = ("role", "from", "speaker")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


@dataclass
class _Content:
    """What a stored message holds, sorted by kind."""

    parts: list[MessagePart] = field(default_factory=list)  # of text and of reasoning
    calls: list[Any] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # of tools, which become messages of their own
    images: list[Any] = field(default_factory=list)  # one for each `IMAGE` among the parts
    has_unlearned_call: bool = False


def read_messages(value: Any, name: str, where: str) -> list[Message]:
    """Reads the messages that the field `name` holds. Each gets a `role` and a `content`, and keeps its other keys.

    Three keys are added for conversation.py, which removes them again. `learn` is False on a message that the data
    flags as not to be learned, `pieces` has the parts of one that is learned only in part, and `images` has its images.
    """
    stored = parsed_if_text(value, name, where)
    if isinstance(stored, dict):
        stored = [stored]
    if not isinstance(stored, list) or not all(isinstance(turn, dict) for turn in stored):
        raise RecipeError(f'{where}: \'{name}\' has to be a list of messages such as {{"role": ..., "content": ...}}.')

    messages: list[Message] = []
    for stored_turn in stored:
        for turn in _one_for_each_role(stored_turn, where):
            *results, message = _read_turn(turn, where)
            messages += results
            # ShareGPT and ms-swift give each call a turn of its own, which belongs to the answer before it.
            may_be_lone_call = "from" in turn or turn.get("role") in _CALLING_ROLES
            is_lone_call = may_be_lone_call and "tool_calls" in message and not message["content"]
            if is_lone_call and ends_in_answer(messages):
                calls = messages[-1].get("tool_calls", []) + message["tool_calls"]
                messages[-1] = message | messages[-1] | {"tool_calls": calls}
            elif message["content"] or not results:
                messages.append(message)
    _name_results(messages)
    return messages


def read_tools(value: Any, where: str) -> Tools:
    """Reads one tool or a list of them, each as an object or as JSON text. Returns None if there is none."""
    if not value or not str(value).strip():
        return None
    listed = as_list(parsed_if_text(value, "tools", where))
    stored = [parsed_if_text(tool, "tools", where) for tool in listed if tool]
    if not all(isinstance(tool, dict) for tool in stored):
        raise RecipeError(
            f'{where}: \'tools\' has to be a list of functions such as {{"name": ..., "parameters": ...}}.'
        )
    tools = []
    for entry in stored:
        # Vertex AI declares several functions in one tool.
        for tool in entry.get("functionDeclarations", entry.get("function_declarations", [entry])):
            is_bare_function = "name" in tool and "function" not in tool
            tools.append(_as_function(tool) if is_bare_function else tool)
    return tools or None


def with_reasoning(message: Message, reasoning: str) -> Message:
    """Returns the message with its reasoning, if there is any, under both of the names that templates look for."""
    if not reasoning.strip():
        return message
    return message | {"reasoning_content": reasoning, "thinking": reasoning}


def ends_in_answer(messages: list[Message]) -> bool:
    """Whether the last message is the assistant's."""
    return bool(messages) and messages[-1]["role"] == "assistant"


def parsed_if_text(value: Any, name: str, where: str) -> Any:
    """Parses a field that holds JSON as text, as the cell of a table does. Any other value is returned as it is."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value, where)
    except json.JSONDecodeError as error:
        raise RecipeError(
            f"{where}: '{name}' is text, but not valid JSON ({error.msg}: {value[error.pos :][:20]!r}). Write it with "
            "json.dumps, or remove the record."
        ) from None


def _one_for_each_role(turn: dict[str, Any], where: str) -> list[dict[str, Any]]:
    """ms-swift and XTuner put a question and its answer into one turn, as in {"human": ..., "assistant": ...}."""
    fields = Fields(Record(where, turn))
    question = fields.find("human", "user", *PROMPTS)
    answer = fields.find("assistant", "gpt", "bot", *ANSWERS)
    if fields.find(*_ROLE_KEYS) or not (question and answer):
        return [turn]
    turns = [{"role": "system", "content": text} for text in fields.texts("system")]
    turns.append({"role": "user", "content": fields.take(question)})
    turns.append({"role": "assistant", "content": fields.take(answer), **fields.rest()})
    return turns


def _read_turn(turn: dict[str, Any], where: str) -> list[Message]:
    """Returns the turn's message, after any tool results that were parts of it."""
    fields = Fields(Record(where, turn))
    stored_role = fields.text(fields.find(*_ROLE_KEYS) or "role").strip().lower()
    role = _ROLES.get(stored_role, stored_role)
    content = _take_content(fields, role, is_call=stored_role in _CALLING_ROLES)

    _add_listed_images(images_in(fields.take("images")), content, where)
    if content.images and role not in ("user", "tool"):
        raise RecipeError(
            f"{where}: a message of the role '{role:.30}' has an image, and a model reads only those of the user and "
            "of tools. Move the image, or remove the record."
        )

    said = [part for part in content.parts if not part.is_reasoning]
    thoughts = [part for part in content.parts if part.is_reasoning]
    text = "".join(part.text for part in said)
    reasoning = "\n".join(dict.fromkeys(part.text for part in thoughts))
    message = with_reasoning({"role": role, "content": text}, reasoning)
    if content.images:
        message["images"] = content.images
    if content.calls:
        message["tool_calls"] = [_read_call(call, where) for call in content.calls]

    # A part with no flag of its own follows the flag of its message.
    is_learned = take_flag(fields) is not False
    parts = []
    for part in thoughts + (take_ranges(fields, text) or said):
        if part.text.strip():
            parts.append(part._replace(is_learned=is_learned) if part.is_learned is None else part)
    learns_text = any(part.is_learned for part in parts)
    learns_more_than_text = is_learned and (bool(content.calls) or not parts)
    if content.has_unlearned_call or not (learns_text or learns_more_than_text):
        message["learn"] = False
    elif not all(part.is_learned for part in parts):
        message["pieces"] = parts

    others = {key: value for key, value in fields.rest().items() if key not in message}
    for key, value in others.items():
        if holds_media(key, value):
            raise _not_read(f"'{key:.40}'", f"{key} {value!s:.200}", where)
    return [*content.results, message | others]


def _take_content(fields: Fields, role: str, is_call: bool) -> _Content:
    where = fields.where
    content = _Content()
    for name in dict.fromkeys(filter(None, map(fields.find, REASONING))):
        for part in as_list(fields.take(name)):
            _add_part(part, content, where, is_reasoning=True)
    calls = fields.take("tool_calls", "function_call") or []
    content.calls += as_list(parsed_if_text(calls, "tool_calls", where))

    key = fields.find("content", "value", "text", "parts", "message", filled=False)
    value = fields.take(key)
    if value is None:
        may_be_empty = role in ("assistant", "system", "tool") and (key or content.calls or content.parts)
        if not may_be_empty:
            fields.value(key or "content")  # This raises the error for a missing field.
    elif role == "tool" and isinstance(value, dict | list) and not _are_typed_parts(value):
        content.parts.append(MessagePart(json.dumps(value, ensure_ascii=False), is_learned=None))
    elif is_call:
        _add_calls(value, content, where)
    elif isinstance(value, dict | list):
        for part in as_list(value):
            _add_part(part, content, where)
    else:
        content.parts.append(MessagePart(as_text(value, "content", where), is_learned=None))
    return content


def _add_part(part: Any, content: _Content, where: str, is_reasoning: bool = False) -> None:
    """Adds one typed part of a message to `content`."""
    if not isinstance(part, dict):
        part = {"text": part}
    fields = Fields(Record(where, part))
    is_learned = take_flag(fields)
    if part.get("type"):
        kind = str(part["type"])
    elif fields.find("text", "value"):
        kind = "text"
    else:  # Vertex AI names a part's type by its only key.
        kind = str(next(iter(fields.rest()), "text"))

    if kind in REASONING or is_reasoning or part.get("thought") is True:
        for text in fields.texts(kind, "text", "value", "content"):
            content.parts.append(MessagePart(text, is_learned, is_reasoning=True))
    elif kind in ("text", "input_text", "output_text", "refusal"):
        text = fields.text(fields.find("text", "value", "content", "refusal") or "text")
        content.parts.append(MessagePart(text, is_learned))
    elif kind in ("tool_call", "tool_use", "function_call", "functionCall"):
        content.calls += as_list(parsed_if_text(fields.take("value", kind) or part, kind, where))
        content.has_unlearned_call |= is_learned is False
    elif is_image_part(kind, part):
        content.parts.append(MessagePart(IMAGE, is_learned))
        content.images.append(image_of_part(part))
    elif kind == "tool_result":
        result = {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
        content.results += _read_turn(result, where)
    elif kind in ("functionResponse", "function_response") and isinstance(part.get(kind), dict):
        result = {"role": "tool", "content": part[kind].get("response"), "name": part[kind].get("name")}
        content.results += _read_turn(result, where)
    else:
        raise _not_read(f"a part of the type '{kind:.40}'", _without_payloads(part), where)


def _add_listed_images(images: list[Any], content: _Content, where: str) -> None:
    """Adds the `images` of a message, as Ollama lists them. They come before its text, unless that has placeholders."""
    if not images:
        return
    parts = [part._replace(text=with_places(part.text)) for part in content.parts]
    places = sum(part.text.count(IMAGE) for part in parts)
    if content.images or places not in (0, len(images)):
        raise RecipeError(
            f"{where}: a message lists {len(images)} image(s), and its content has {places} places for images. Give "
            "one placeholder for each, or only typed parts."
        )
    content.parts = parts if places else [MessagePart(IMAGE * len(images), is_learned=None), *parts]
    content.images = images


def _add_calls(value: Any, content: _Content, where: str) -> None:
    """Adds a ShareGPT turn that is a call, after any thought. One that is not JSON is learned as it is written."""
    if isinstance(value, str):
        thought = _THOUGHT.match(value)
        call_text = value[thought.end() :] if thought else value
        try:
            value = parse_json(call_text, where)
        except json.JSONDecodeError:
            content.parts.append(MessagePart(as_text(value, "content", where), is_learned=None))
            return
        if thought and thought[1].strip():
            content.parts.append(MessagePart(thought[1].strip(), is_learned=None, is_reasoning=True))
    content.calls += as_list(value)


def _read_call(call: Any, where: str) -> dict[str, Any]:
    call = parsed_if_text(call, "tool_calls", where)
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RecipeError(f'{where}: a tool call has to be an object such as {{"name": ..., "arguments": {{...}}}}.')
    stored_arguments = Fields(Record(where, function)).take("arguments", "parameters", "input", "args")
    arguments = parsed_if_text(stored_arguments or {}, "arguments", where)
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | _as_function({"name": function["name"], "arguments": arguments})


def _name_results(messages: list[Message]) -> None:
    """Gives each tool result the name and the id of its call, since some templates print them."""
    unanswered: list[dict[str, Any]] = []
    for message in messages:
        if "tool_calls" in message:
            unanswered = list(message["tool_calls"])
        if message["role"] != "tool" or not unanswered:
            continue
        same_id = [call for call in unanswered if call.get("id") == message.get("tool_call_id")]
        call = (same_id or unanswered)[0]
        unanswered.remove(call)
        message.setdefault("name", call["function"]["name"])
        if "id" in call:
            message.setdefault("tool_call_id", call["id"])


def _are_typed_parts(content: Any) -> bool:
    """Whether a tool's result is a list of typed parts, and not data that is to be shown as JSON."""
    if not isinstance(content, list) or not content or not all(isinstance(part, dict) for part in content):
        return False
    are_responses = all("functionResponse" in part for part in content)
    return are_responses or all(part.get("type") in ("text", "image", "image_url") for part in content)


def _as_function(function: dict[str, Any]) -> dict[str, Any]:
    renamed = {"input_schema": "parameters"}  # Anthropic's name
    described = {renamed.get(key, key): value for key, value in function.items() if key != "type"}
    return {"type": "function", "function": described}


def _without_payloads(part: dict[str, Any]) -> str:
    """Describes a typed part by its type, its keys and any media type."""
    words = [str(part.get("type")), *part]
    for value in part.values():
        if isinstance(value, dict):
            words.append(str(value.get("mimeType") or value.get("mime_type")))
    return " ".join(words)


def _not_read(found: str, described: str, where: str) -> RecipeError:
    cause = sound_or_video_in(described)
    if cause:
        return RecipeError(f"{where}: a message has {found}. That is {cause}")
    return RecipeError(
        f"{where}: a message has {found}, and only text, reasoning, tool calls and typed parts with images are read. "
        "Remove the record, or bring the data with data=custom."
    )
