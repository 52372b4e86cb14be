"""Where the assistant's turns lie in a rendered chat.

A template may render an earlier turn otherwise than the last, so the chat's beginnings need not be beginnings of its
text. Instead the other messages are marked, and a turn is what lies between two marks, less the template's own text:
before it the prompt that generation would give, and after it the header of the next message.
"""

import difflib
import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from optforge.data.chat.template import TemplateRefusedError, render
from optforge.data.records.conversation import Conversation
from optforge.data.records.marks import Span
from optforge.data.records.messages import Message
from optforge.interface import Tokenizer

Mark = tuple[int, str, int]  # its position, "a" at a start or "z" at an end, and the message's index

_TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]"
_UNIT = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)
_MARK = re.compile(r"@@739154([az])(\d+)@@")  # nothing that a template would escape or trim
_GENERATION = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_QUESTION = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": "Answer"}


class Turns:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        template, marked = _GENERATION.subn(_as_mark, tokenizer.chat_template() or "")
        self._marking = tokenizer.with_template(template) if marked else None
        # Without tool calls, the template's own text depends on the roles alone.
        self._plain_prompt = functools.cache(lambda roles: self._prompt(_of_roles(roles)))
        self._plain_ending = functools.cache(lambda roles: self._ending(_ANSWER, _of_roles(roles)))
        last, followed = self._after_turn(_ANSWER, [_QUESTION])
        prompt = self._plain_prompt(("user",))
        self.header = prompt[_shared(prompt, _after_mark(render(tokenizer, _marked([_QUESTION])))) :]
        # A few templates open one more answer even when they are not asked to.
        opened = re.fullmatch(rf".*?(?:{_TAG})\n?(.*)", last, re.DOTALL) if last == prompt else None
        self._stray = opened[1] if opened and opened[1].strip() else ""
        self._last = last = last.removesuffix(self._stray)
        self._open_ended = not last.strip()  # GLM: the next role's tag is the end token
        self._ends_differ = not last[: _shared(last, followed)].strip()  # gpt-oss: <|end|>, but <|return|> at last
        end = tokenizer.special_id("eos")
        self._eos = "" if end is None else tokenizer.decode([end], special=True)
        self.closing = (last + self._added_end(_ANSWER)).strip()
        self.end_token, self.end_text = self._end_token()

    def __call__(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The text, and the spans of it that are learned."""
        messages, tools = conversation.messages, conversation.tools
        text = render(self.tokenizer, messages, tools=tools)
        answers = {index for index, message in enumerate(messages) if message["role"] == "assistant"}
        given = self._given_spans(conversation, text)
        if given and answers == conversation.learned:
            return text, given
        plain, marks = _unmarked(render(self.tokenizer, _marked(messages), tools=tools))
        spans = [span for index, span in self._spans(conversation, plain, marks) if index in conversation.learned]
        spans = _moved(spans, plain, text)
        if given:
            return text, [(a, b) for a, b in given if any(a < stop and start < b for start, stop in spans)]
        if len(messages) - 1 in conversation.learned and (end := self._added_end(messages[-1])):
            text = text.removesuffix(self._stray) + end
            spans[-1] = spans[-1][0], len(text)
        return text, spans

    def _end_token(self) -> tuple[int | None, str]:
        """The special token at which an answer is over: EOS, unless another closes every turn before it."""
        ids = list(self.tokenizer.encode([self.closing])[0])
        special = [n for n in ids if not self.tokenizer.decode([n]) and self.tokenizer.decode([n], True)]
        if len(ids) == 1:
            special = ids  # also one that was added as a plain token
        if not special:
            return None, ""
        between = self._plain_ending(("user",))[0]
        texts = {token: self.tokenizer.decode([token], special=True) for token in special}
        token = next((token for token in reversed(special) if texts[token] in between), special[0])
        return token, texts[token]

    def _given_spans(self, conversation: Conversation, text: str) -> list[Span]:
        """Those of the template's own generation marks."""
        if self._marking is None:
            return []
        plain, marks = _unmarked(render(self._marking, conversation.messages, tools=conversation.tools))
        starts, stops = ([position for position, side, _ in marks if side == wanted] for wanted in "az")
        return _moved([(a, b) for a, b in zip(starts, stops, strict=False) if a < b], plain, text)

    def _spans(self, conversation: Conversation, text: str, marks: list[Mark]) -> Iterator[tuple[int, Span]]:
        messages, tools = conversation.messages, conversation.tools
        groups = itertools.groupby(range(len(messages)), key=lambda index: messages[index]["role"] == "assistant")
        blocks = [list(block) for _, block in groups]
        place = {index: number for number, (_, side, index) in enumerate(marks) if side == "z"}
        for number, run in enumerate(blocks):
            if not number or messages[run[0]]["role"] != "assistant":
                continue
            before, after = blocks[number - 1], [messages[index] for index in (*blocks, [])[number + 1]]
            left = _last_mark(messages, before, place)
            start, stop = marks[left][0], marks[left + 1][0] if left + 1 < len(marks) else len(text)
            earlier = [_QUESTION, _stand_in(messages[before[0] - 1], messages[before[0]])] if before[0] else []
            prompt = self._prompt_after([*earlier, *(messages[index] for index in before)], tools)
            start += self._past_prompt(text[start:stop], prompt, messages[marks[left][2]]["content"])
            if left + 1 < len(marks) and after:
                following = messages[marks[left + 1][2]]["content"]
                stop = start + self._end_of(messages[run[-1]], after, tools, text[start:stop], following)
            elif text[:stop].endswith(self._stray):
                stop -= len(self._stray)
            stop = start + len(text[start:stop].rstrip(" "))  # a space belongs to the next word's token
            for index in run[:-1]:
                content = messages[index]["content"].strip()
                said = text.find(content, start, stop)
                end = text.find(self._last, start if said < 0 else said + len(content), stop)
                end = start if end < 0 else end + len(self._last)
                yield index, (start, end)
                start = end + _shared(text[end:stop], self.header)
            if start >= stop and run[-1] in conversation.learned:
                raise TemplateRefusedError("it leaves out an answer")
            yield run[-1], (start, stop)

    def _past_prompt(self, gap: str, prompt: str, asked: str) -> int:
        """Where the turn begins in `gap`, the text between two marks. `asked` is the message before it."""
        trailing = asked[len(asked.rstrip()) :] if asked.strip() else ""
        spaces = [space for space in _as_rendered(trailing) if gap.startswith(space)]
        shared, skipped = max((_shared(gap[len(space) :], prompt), len(space)) for space in spaces)
        if shared == len(prompt):
            return skipped + shared
        if not shared and self.header.strip() and self.header in gap:  # the question is closed otherwise here
            return gap.index(self.header) + len(self.header)
        return skipped + len(prompt[:shared].removesuffix("<think>"))

    def _prompt_after(self, window: list[Message], tools: Any) -> str:
        if any(message["role"] == "tool" for message in window):
            return self._prompt(_shortened(window), tools)
        return self._plain_prompt(tuple(message["role"] for message in window))

    def _prompt(self, window: list[Message], tools: Any = None) -> str:
        """What generation puts after the last message's text."""
        text, marks = _unmarked(render(self.tokenizer, _marked(window), True, tools))
        place = {index: number for number, (_, side, index) in enumerate(marks) if side == "z"}
        return text[marks[_last_mark(window, range(len(window)), place)][0] :]

    def _end_of(self, turn: Message, after: list[Message], tools: Any, gap: str, following: str) -> int:
        """Where the turn ends in `gap`, which reaches to the mark in the text `following`."""
        if after[0]["role"] == "tool":
            closing, header = self._ending(_stand_in(turn, after[0]), _shortened(after), tools)
        else:
            closing, header = self._plain_ending(tuple(message["role"] for message in after))
        for space in _as_rendered(following[: len(following) - len(following.lstrip())]):
            if not gap.endswith(header + space):
                continue
            if tools and not gap.endswith(closing + header + space):
                # Mistral lists the tools before the last question's header, and they are no part of the answer.
                _, header_with_tools = self._ending(_ANSWER, _shortened(after), tools)
                if gap.endswith(header_with_tools + space):
                    header = header_with_tools
            return len(gap) - len(header + space)
        # The header is another here, as where tools stand before the last question.
        end = next(reversed(re.findall(_TAG, closing)), closing.strip())
        if not end or end not in gap:
            raise TemplateRefusedError("the end of an answer cannot be told from the message after it")
        return gap.rindex(end) + len(end)

    def _ending(self, turn: Message, after: list[Message], tools: Any = None) -> tuple[str, str]:
        """The text up to the next message's, cut into what ends the turn and that message's header."""
        last, followed = self._after_turn(turn, after, tools)
        last = last.removesuffix(self._stray)
        cut = _shared(last, followed)
        if self._open_ended or (self._ends_differ and cut < len(last)):
            tag = re.match(rf"\s*(?:{_TAG})" + ("" if self._open_ended else r"\n?"), followed[cut:])
            cut += tag.end() if tag else 0
        return followed[:cut], followed[cut:]

    def _after_turn(self, turn: Message, after: list[Message], tools: Any = None) -> tuple[str, str]:
        """The end of a turn when it is the last, and when messages follow it."""
        said = "Answer" + _mark("z", 0)
        calls = [c | {"function": c["function"] | {"arguments": {"key": said}}} for c in turn.get("tool_calls", ())]
        marked = turn | ({"tool_calls": calls} if calls else {"content": said})
        chat = [_QUESTION, marked, *_marked([_QUESTION, turn, *after])[2:]]
        last, followed = (render(self.tokenizer, part, tools=tools) for part in (chat[:2], chat))
        return _after_mark(last), _after_mark(followed)

    def _added_end(self, turn: Message) -> str:
        """The end token for a last turn that the template leaves without one, so that generation learns to stop."""
        if self._open_ended:
            follower = {"role": "tool", "content": "Result"} if "tool_calls" in turn else _QUESTION
            last, followed = self._after_turn(_stand_in(turn, follower), [follower])
            if tag := re.match(rf"\s*(?:{_TAG})", followed[_shared(last, followed) :]):
                return tag[0]
        return "" if re.search(_TAG, self._last) or self._eos in self._last else self._eos


def _mark(side: str, index: int) -> str:
    return f"@@739154{side}{index}@@"


def _as_mark(tag: re.Match[str]) -> str:
    """Keeps the tag's scope and its control of white space."""
    if tag[2]:
        return f"{{%{tag[1]} endif %}}{_mark('z', 0)}{{% endwith {tag[3]}%}}"
    return f"{{%{tag[1]} with %}}{_mark('a', 0)}{{% if true {tag[3]}%}}"


def _marked(messages: Sequence[Message]) -> list[Message]:
    def marked(index: int, message: Message) -> Message:
        content = message["content"]
        if message["role"] == "assistant" or (message["role"] == "system" and not content.strip()):
            return message
        # A template that trims would leave the marks' text as it is, so they go inside the white space.
        start = len(content) - len(content.lstrip())
        stop = start + len(content.strip())
        inside = _mark("a", index) + content[start:stop] + _mark("z", index)
        return message | {"content": content[:start] + inside + content[stop:]}

    return list(itertools.starmap(marked, enumerate(messages)))


def _unmarked(text: str) -> tuple[str, list[Mark]]:
    pieces = _MARK.split(text)
    positions = itertools.accumulate(map(len, pieces[::3]))
    return "".join(pieces[::3]), list(zip(positions, pieces[1::3], map(int, pieces[2::3]), strict=False))


def _after_mark(text: str) -> str:
    """From the last mark of number 0 to the next mark."""
    return _MARK.split(text.rpartition(_mark("z", 0))[2], maxsplit=1)[0]


def _last_mark(messages: Sequence[Message], block: Sequence[int], place: dict[int, int]) -> int:
    """System prompts count last, since templates move them about."""
    shown = [index for index in block if index in place]
    if not shown:
        raise TemplateRefusedError(f"it leaves out the role '{messages[block[-1]]['role']:.30}'")
    return max(place[index] for index in [i for i in shown if messages[i]["role"] != "system"] or shown)


def _stand_in(turn: Message, follower: Message) -> Message:
    """Only a turn's calls can change how the message after it is rendered."""
    if "tool_calls" in turn and follower["role"] == "tool":
        return {"role": "assistant", "content": "", "tool_calls": turn["tool_calls"]}
    return _ANSWER


def _of_roles(roles: Sequence[str]) -> list[Message]:
    return [{"role": role, "content": "Text"} for role in roles]


def _shortened(messages: Sequence[Message]) -> list[Message]:
    return [message if message["role"] == "assistant" else message | {"content": "Text"} for message in messages]


def _as_rendered(space: str) -> tuple[str, ...]:
    """A message's outer white space may be kept, escaped as JSON, or trimmed."""
    return space, json.dumps(space)[1:-1], ""


def _shared(first: str, second: str) -> int:
    """The length of their common beginning, in whole tags and words."""
    if first.startswith(second):
        return len(second)
    pairs = zip(_UNIT.finditer(first), _UNIT.finditer(second), strict=False)
    return sum(len(one[0]) for one, _ in itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))


def _moved(spans: list[Span], plain: str, text: str) -> list[Span]:
    """Marks can change a rendering: Qwen3 looks at how a message begins. The spans are then carried over."""
    if plain == text:
        return spans
    ours, theirs = (re.findall(rf"{_TAG}|[^<\[\n]+|.", each, re.DOTALL) for each in (plain, text))
    at_ours, at_theirs = ([0, *itertools.accumulate(map(len, units))] for units in (ours, theirs))
    changes = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()

    def moved(position: int) -> int:
        kind, start, stop, new_start, new_stop = next(c for c in changes if at_ours[c[2]] >= position)
        if kind != "equal":
            return at_theirs[new_stop if position == at_ours[stop] else new_start]
        return at_theirs[new_start] + position - at_ours[start]

    return [(moved(start), moved(stop)) for start, stop in spans]
