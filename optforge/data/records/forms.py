"""Rewrites the records of other tools into a form that conversation.py reads.

Each rewrite applies only to a record with that tool's structure, and keeps the fields that it does not know:

- Vertex AI has `contents`, `systemInstruction`, and for preferences `completions` with scores.
- OpenAI's preference files hold the chat in `input.messages`.
- OpenAssistant's trees hold ranked `replies` to each message.
- Bedrock and Anthropic give the system prompt as a list of parts.
- ms-swift puts a `rejected_response` beside a finished chat, which is then the chosen one.
- CAMEL, which Axolotl reads, has `message_1` and `message_2`.
"""

import math
from typing import Any, TypeGuard

from optforge.data.field_names import ANSWERS, CHATS, CHOSEN, REJECTED
from optforge.data.notes import Notes
from optforge.data.read.record import Record
from optforge.data.records.fields import Fields
from optforge.errors import RecipeError
from optforge.recipe.data import DataSettings

Values = dict[str, Any]
_TREE_METADATA = ("message_tree_id", "tree_state", "origin")


def in_usual_form(record: Record, settings: DataSettings, notes: Notes) -> Record:
    """Applies each rewrite that fits. Where the user has named a field, the record keeps its form."""
    where = record.where
    if settings.field or settings.target_field:
        return record
    values = Fields(record, settings.ignore_fields).values
    values = _from_vertex(values)
    values = _from_openai_input(values)
    values = _from_message_tree(values, where, notes)
    values = _with_system_as_text(values)
    values = _with_chosen_named(values, where)
    if "message_1" in values and "message_2" in values:
        values = _renamed(values, {"message_1": "prompt", "message_2": "completion"})
    return record._replace(values=values)


def _from_vertex(values: Values) -> Values:
    if not _is_list_of_objects(values.get("contents")) or "messages" in values:
        return values
    values = _renamed(values, {"contents": "messages", "systemInstruction": "system", "system_instruction": "system"})
    completions = values.get("completions")
    if _is_list_of_objects(completions) and all(isinstance(each.get("score"), int | float) for each in completions):
        ranked = sorted(values.pop("completions"), key=lambda each: -each["score"])
        values["chosen"] = [ranked[0].get("completion")]
        values["rejected"] = [ranked[-1].get("completion")]
    return values


def _from_openai_input(values: Values) -> Values:
    given = values.get("input")
    if not isinstance(given, dict) or "messages" not in given:
        return values
    others = {name: value for name, value in values.items() if name != "input"}
    return given | others


def _from_message_tree(values: Values, where: str, notes: Notes) -> Values:
    """Follows the best reply at each turn. The other replies are worse answers, or other questions."""
    node = values.get("prompt")
    if not isinstance(node, dict) or "replies" not in node:
        return values
    thread = []
    while node:
        thread.append({"role": node.get("role"), "content": node.get("text")})
        replies = node.get("replies") or []
        if replies and not _is_list_of_objects(replies):
            raise RecipeError(f"{where}: 'replies' has to be a list of messages. Correct the record.")
        if len(replies) > 1:
            notes.remark("Of a tree of messages, only the thread of the best-ranked replies is learned.", where)
        approved = [each for each in replies if not each.get("deleted") and each.get("review_result") is not False]
        node = min(approved, key=_order_of_replies, default=None)
    if len(thread) > 1 and thread[-1]["role"] != "assistant":
        thread.pop()
    others = {name: value for name, value in values.items() if name not in ("prompt", *_TREE_METADATA)}
    return others | {"messages": thread}


def pairs_in_message_tree(record: Record) -> list[Record] | None:
    """Returns a record for each question of a tree, with its best and its worst answer. None if it is no tree."""
    root = record.values.get("prompt")
    if not isinstance(root, dict) or "replies" not in root:
        return None
    pairs = []
    threads = [[root]]
    while threads:
        thread = threads.pop()
        replies = thread[-1].get("replies") or []
        if replies and not _is_list_of_objects(replies):
            raise RecipeError(f"{record.where}: 'replies' has to be a list of messages. Correct the record.")
        approved = [each for each in replies if not each.get("deleted") and each.get("review_result") is not False]
        threads += [[*thread, reply] for reply in reversed(approved)]

        answers = [each for each in approved if each.get("role") == "assistant"]
        ranked = sorted((each for each in answers if isinstance(each.get("rank"), int | float)), key=_order_of_replies)
        if ranked and ranked[0]["rank"] != ranked[-1]["rank"]:
            messages = [{"role": node.get("role"), "content": node.get("text")} for node in thread]
            pair = {"messages": messages, "chosen": ranked[0].get("text"), "rejected": ranked[-1].get("text")}
            pairs.append(record._replace(values=pair))
    return pairs


def _order_of_replies(reply: Values) -> tuple[float, bool]:
    """Sorts by rank. Questions have none, so among them one that was answered goes first."""
    rank = reply.get("rank")
    if not isinstance(rank, int | float):
        rank = math.inf
    is_unanswered = not reply.get("replies")
    return rank, is_unanswered


def _with_system_as_text(values: Values) -> Values:
    system = values.get("system")
    parts = system.get("parts") if isinstance(system, dict) else system
    if not _is_list_of_objects(parts) or not all("text" in part for part in parts):
        return values
    others = {name: value for name, value in values.items() if name != "schemaVersion"}
    return others | {"system": [part["text"] for part in parts]}


def _with_chosen_named(values: Values, where: str) -> Values:
    """Beside a rejected answer, the record's ordinary answer or the last message of its chat is the chosen one."""
    fields = Fields(Record(where, values))
    rejected = fields.find(*REJECTED)
    if rejected is None or fields.find(*CHOSEN, filled=False):
        return values
    answer = fields.find(*ANSWERS)
    if answer:
        return _renamed(values, {answer: "chosen"})
    chat = fields.find(*CHATS)
    if chat is None or not _is_list_of_objects(values[chat]):
        return values
    return values | {chat: values[chat][:-1], "chosen": values[chat][-1:]}


def _renamed(values: Values, names: dict[str, str]) -> Values:
    return {names.get(name, name): value for name, value in values.items()}


def _is_list_of_objects(value: Any) -> TypeGuard[list[Values]]:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)
