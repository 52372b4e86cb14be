"""Messages and tools, from the forms that they are stored in to the one that chat templates take."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from optforge.data.read.json_records import parse_json
from optforge.data.records.columns import ANSWERS, PROMPTS, Fields, as_text, holds_media
from optforge.data.records.marks import Piece, take_details, take_mark
from optforge.errors import RecipeError

Message = dict[str, Any]

REASONING = ("reasoning_content", "reasoning", "thinking")
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(
        ("gpt", "chatgpt", "model", "bot", "ai", "bard", "bing", "function_call", "tool_call"), "assistant"
    ),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
    "developer": "system",
}
_ROLE_KEYS = ("role", "from", "speaker")
_CALLING_ROLES = ("function_call", "tool_call")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


@dataclass
class _Content:
    """What a message's parts hold."""

    pieces: list[Piece] = field(default_factory=list)  # of text and of reasoning
    calls: list[Any] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)  # of tools; they become messages of their own
    has_unlearned_call: bool = False


def read_messages(value: Any, name: str, where: str) -> list[Message]:
    """Each has a role and text for content, and keeps its other keys.

    `learn` is False where the data says so, and a message that is learned only in part has its `pieces`.
    """
    turns = unpacked(value, name, where)
    turns = [turns] if isinstance(turns, dict) else turns
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise RecipeError(f'{where}: \'{name}\' has to be a list of messages such as {{"role": ..., "content": ...}}.')
    messages: list[Message] = []
    for turn in (each for stored in turns for each in _one_for_each_role(stored, where)):
        *results, message = _read_turn(turn, where)
        messages += results
        # ShareGPT and ms-swift give each call a turn of its own.
        is_lone_call = ("from" in turn or turn.get("role") in _CALLING_ROLES) and "tool_calls" in message
        if is_lone_call and not message["content"] and ends_in_answer(messages):
            calls = messages[-1].get("tool_calls", []) + message["tool_calls"]
            messages[-1] = message | messages[-1] | {"tool_calls": calls}
        elif message["content"] or not results:
            messages.append(message)
    _name_results(messages)
    return messages


def read_tools(value: Any, where: str) -> list[dict[str, Any]] | None:
    tools = unpacked(value, "tools", where) if value and str(value).strip() else None
    tools = [unpacked(tool, "tools", where) for tool in (tools if isinstance(tools, list) else [tools]) if tool]
    if not all(isinstance(tool, dict) for tool in tools):
        raise RecipeError(
            f'{where}: \'tools\' has to be a list of functions such as {{"name": ..., "parameters": ...}}.'
        )
    # Vertex AI declares several functions in one tool.
    tools = [
        each for tool in tools for each in tool.get("functionDeclarations", tool.get("function_declarations", [tool]))
    ]
    return [tool if "function" in tool or "name" not in tool else _as_function(tool) for tool in tools] or None


def with_reasoning(message: Message, reasoning: str) -> Message:
    """Under both of the names that templates look for."""
    return message | {"reasoning_content": reasoning, "thinking": reasoning} if reasoning.strip() else message


def ends_in_answer(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] == "assistant"


def _one_for_each_role(turn: dict[str, Any], where: str) -> list[dict[str, Any]]:
    """ms-swift and XTuner put a question and its answer into one turn, as in {"human": ..., "assistant": ...}."""
    fields = Fields((where, turn))
    question = fields.find("human", "user", *PROMPTS)
    answer = fields.find("assistant", "gpt", "bot", *ANSWERS)
    if fields.find(*_ROLE_KEYS) or not (question and answer):
        return [turn]
    turns = [{"role": "system", "content": text} for text in fields.texts("system")]
    turns.append({"role": "user", "content": fields.take(question)})
    return [*turns, {"role": "assistant", "content": fields.take(answer), **fields.rest()}]


def _read_turn(turn: dict[str, Any], where: str) -> list[Message]:
    """The message, after any tool results that were parts of it."""
    fields = Fields((where, turn))
    stored_role = fields.text(fields.find(*_ROLE_KEYS) or "role").strip().lower()
    role = _ROLES.get(stored_role, stored_role)
    content = _take_content(fields, role, is_call=stored_role in _CALLING_ROLES)

    text = "".join(piece.text for piece in content.pieces if not piece.is_reasoning)
    thoughts = [piece for piece in content.pieces if piece.is_reasoning]
    message: Message = {"role": role, "content": text}
    message = with_reasoning(message, "\n".join(dict.fromkeys(piece.text for piece in thoughts)))
    if content.calls:
        message["tool_calls"] = [_read_call(call, where) for call in content.calls]

    is_learned = take_mark(fields) is not False
    said = take_details(fields, text) or [piece for piece in content.pieces if not piece.is_reasoning]
    pieces = [
        piece._replace(is_learned=is_learned) if piece.is_learned is None else piece
        for piece in (*thoughts, *said)
        if piece.text.strip()
    ]
    has_learned_part = any(piece.is_learned for piece in pieces) or (is_learned and (content.calls or not pieces))
    if content.has_unlearned_call or not has_learned_part:
        message["learn"] = False
    elif not all(piece.is_learned for piece in pieces):
        message["pieces"] = pieces

    others = {key: value for key, value in fields.rest().items() if key not in message}
    for key, value in others.items():
        if holds_media(key, value):
            raise _only_text(f"'{key:.40}'", where)
    return [*content.results, message | others]


def _take_content(fields: Fields, role: str, is_call: bool) -> _Content:
    where = fields.where
    content = _Content()
    for name in dict.fromkeys(filter(None, map(fields.find, REASONING))):
        for part in _as_list(fields.take(name)):
            _take_part(part, content, where, is_reasoning=True)
    content.calls += _as_list(unpacked(fields.take("tool_calls", "function_call") or [], "tool_calls", where))

    key = fields.find("content", "value", "text", "parts", "message", filled=False)
    value = fields.take(key)
    if value is None:
        may_be_empty = role in ("assistant", "system", "tool") and (key or content.calls or content.pieces)
        if not may_be_empty:
            fields.value(key or "content")  # it raises, and names the field
    elif role == "tool" and isinstance(value, dict | list) and not _are_parts(value):
        content.pieces.append(Piece(json.dumps(value, ensure_ascii=False), None))
    elif is_call:
        _take_calls(value, content, where)
    elif isinstance(value, dict | list):
        for part in _as_list(value):
            _take_part(part, content, where)
    else:
        content.pieces.append(Piece(as_text(value, "content", where), None))
    return content


def _take_part(part: Any, content: _Content, where: str, is_reasoning: bool = False) -> None:
    part = part if isinstance(part, dict) else {"text": part}
    fields = Fields((where, part))
    is_learned = take_mark(fields)
    kind = str(part.get("type") or ("text" if fields.find("text", "value") else next(iter(fields.rest()), "text")))
    if kind in REASONING or is_reasoning or part.get("thought") is True:
        texts = fields.texts(kind, "text", "value", "content")
        content.pieces += [Piece(text, is_learned, is_reasoning=True) for text in texts]
    elif kind in ("text", "input_text", "output_text", "refusal"):
        text = fields.text(fields.find("text", "value", "content", "refusal") or "text")
        content.pieces.append(Piece(text, is_learned))
    elif kind in ("tool_call", "tool_use", "function_call", "functionCall"):
        content.calls += _as_list(unpacked(fields.take("value", kind) or part, kind, where))
        content.has_unlearned_call |= is_learned is False
    elif kind == "tool_result":
        result = {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
        content.results += _read_turn(result, where)
    elif kind in ("functionResponse", "function_response") and isinstance(part.get(kind), dict):
        result = {"role": "tool", "content": part[kind].get("response"), "name": part[kind].get("name")}
        content.results += _read_turn(result, where)
    else:
        raise _only_text(f"a part of the type '{kind:.40}'", where)


def _only_text(found: str, where: str) -> RecipeError:
    return RecipeError(
        f"{where}: a message has {found}, and only text, reasoning and tool calls can be learned. Remove the record, "
        "or bring the data with data=custom."
    )


def _take_calls(value: Any, content: _Content, where: str) -> None:
    """A ShareGPT turn that is a call. One that is not JSON is learned as it is written."""
    if isinstance(value, str):
        thought = _THOUGHT.match(value)
        try:
            value = parse_json(value[thought.end() if thought else 0 :], where)
        except json.JSONDecodeError:
            content.pieces.append(Piece(as_text(value, "content", where), None))
            return
        if thought and thought[1].strip():
            content.pieces.append(Piece(thought[1].strip(), None, is_reasoning=True))
    content.calls += _as_list(value)


def _read_call(call: Any, where: str) -> dict[str, Any]:
    call = unpacked(call, "tool_calls", where)
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RecipeError(f'{where}: a tool call has to be an object such as {{"name": ..., "arguments": {{...}}}}.')
    given = Fields((where, function)).take("arguments", "parameters", "input", "args")
    arguments = unpacked(given or {}, "arguments", where)
    identity = {"id": call["id"]} if call.get("id") else {}
    return identity | _as_function({"name": function["name"], "arguments": arguments})


def _name_results(messages: list[Message]) -> None:
    """Some templates print the name of the function with its result."""
    waiting: list[dict[str, Any]] = []
    for message in messages:
        waiting = list(message.get("tool_calls", waiting))
        if message["role"] == "tool" and waiting:
            call = next((call for call in waiting if call.get("id") == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message.setdefault("name", call["function"]["name"])
            if "id" in call:
                message.setdefault("tool_call_id", call["id"])


def unpacked(value: Any, name: str, where: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value, where)
    except json.JSONDecodeError as error:
        raise RecipeError(
            f"{where}: '{name}' is text, but not valid JSON ({error.msg}: {value[error.pos :][:20]!r}). Write it with "
            "json.dumps, or remove the record."
        ) from None


def _are_parts(content: Any) -> bool:
    kinds = (isinstance(part, dict) and part.get("type") for part in content)
    if not isinstance(content, list) or not content:
        return False
    are_responses = all(isinstance(part, dict) and "functionResponse" in part for part in content)
    return are_responses or all(kind in ("text", "image", "image_url") for kind in kinds)


def _as_function(function: dict[str, Any]) -> dict[str, Any]:
    names = {"input_schema": "parameters"}
    return {"type": "function", "function": {names.get(k, k): v for k, v in function.items() if k != "type"}}


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [value]
