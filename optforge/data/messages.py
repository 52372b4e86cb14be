"""Messages and tools, from the forms that they are stored in to the one that chat templates take."""

import json
import re
from typing import Any

from optforge.data.columns import Fields, as_text
from optforge.data.json_records import parse_json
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
_WEIGHTS = ("weight", "loss_weight", "train", "training")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)


def read_messages(value: Any, name: str, where: str) -> list[Message]:
    """Each has a role and text for content, and keeps its other keys. `learn` is False where the data says so."""
    turns = unpacked(value, name, where)
    turns = [turns] if isinstance(turns, dict) else turns
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise RecipeError(f'{where}: \'{name}\' has to be a list of messages such as {{"role": ..., "content": ...}}.')
    messages: list[Message] = []
    for turn in turns:
        *results, message = _read_turn(turn, where)
        messages += results
        # ShareGPT gives each call a turn of its own.
        if "from" in turn and "tool_calls" in message and not message["content"] and ends_in_answer(messages):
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
    return [tool if "function" in tool or "name" not in tool else _as_function(tool) for tool in tools] or None


def with_reasoning(message: Message, reasoning: str) -> Message:
    """Under both of the names that templates look for."""
    return message | {"reasoning_content": reasoning, "thinking": reasoning} if reasoning.strip() else message


def ends_in_answer(messages: list[Message]) -> bool:
    return bool(messages) and messages[-1]["role"] == "assistant"


def _read_turn(turn: dict[str, Any], where: str) -> list[Message]:
    """The message, after any tool results that were parts of it."""
    fields = Fields((where, turn))
    stored_role = fields.text(fields.find("role", "from") or "role").strip().lower()
    role = _ROLES.get(stored_role, stored_role)
    key = fields.find("content", "value", "text", "parts", filled=False)
    content, reasoning = fields.take(key), fields.texts(*REASONING)
    calls = _as_list(unpacked(fields.take("tool_calls", "function_call") or [], "tool_calls", where))
    if content is None and not (role in ("assistant", "system", "tool") and (key or calls or reasoning)):
        fields.value(key or "content")
    results: list[Message] = []
    if role == "tool" and isinstance(content, dict | list) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    elif stored_role in ("function_call", "tool_call"):
        content = _take_calls(content, reasoning, calls, where)
    elif isinstance(content, dict | list):
        content = _take_parts(_as_list(content), reasoning, calls, results, where)
    message: Message = {"role": role, "content": "" if content is None else as_text(content, "content", where)}
    message = with_reasoning(message, "\n".join(dict.fromkeys(reasoning)))
    if calls:
        message["tool_calls"] = [_read_call(call, where) for call in calls]
    weight = fields.take(*_WEIGHTS)
    if weight not in (None, 0, 1):
        raise RecipeError(f"{where}: a message has the weight {weight!r:.40}. Use 1 to learn it and 0 not to.")
    if weight == 0:
        message["learn"] = False
    return [*results, message | {key: value for key, value in fields.rest().items() if key not in message}]


def _take_parts(parts: list[Any], reasoning: list[str], calls: list[Any], results: list[Message], where: str) -> str:
    """Returns the text, and adds the other parts to their lists."""
    texts = []
    for part in parts:
        part = part if isinstance(part, dict) else {"text": part}
        fields = Fields((where, part))
        kind = str(part.get("type") or ("text" if fields.find("text", "value") else next(iter(part), "")))
        if kind in ("text", "input_text", "output_text", "refusal"):
            texts.append(fields.text(fields.find("text", "value", "content", "refusal") or "text"))
        elif kind in REASONING:
            reasoning += fields.texts(kind, "text", "value", "content")
        elif kind in ("tool_call", "tool_use", "function_call"):
            calls += _as_list(unpacked(fields.take("value", kind) or part, kind, where))
        elif kind == "tool_result":
            result = {"role": "tool", "content": part.get("content"), "tool_call_id": part.get("tool_use_id")}
            results += _read_turn(result, where)
        else:
            raise RecipeError(
                f"{where}: a message has a part of the type '{kind:.40}', and only text, reasoning and tool calls can "
                "be learned. Remove the record, or bring the data with data=custom."
            )
    return "".join(texts)


def _take_calls(content: Any, reasoning: list[str], calls: list[Any], where: str) -> Any:
    """A ShareGPT turn that is a call. One that is not JSON is learned as it is written."""
    if isinstance(content, str):
        thought = _THOUGHT.match(content)
        try:
            content = parse_json(content[thought.end() if thought else 0 :], where)
        except json.JSONDecodeError:
            return content
        reasoning += [thought[1].strip()] if thought else []
    calls += _as_list(content)
    return ""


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
    return isinstance(content, list) and bool(content) and all(kind in ("text", "image", "image_url") for kind in kinds)


def _as_function(function: dict[str, Any]) -> dict[str, Any]:
    names = {"input_schema": "parameters"}
    return {"type": "function", "function": {names.get(k, k): v for k, v in function.items() if k != "type"}}


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [value]
