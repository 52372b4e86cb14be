"""Compares two renderings of a chat."""

import difflib
import itertools
import re

from optforge.data.records.loss_flags import Span

TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]"  # such as <|im_end|> or [/INST]

_TAG_OR_WORD = re.compile(rf"{TAG}|\w+|.", re.DOTALL)
_TAG_OR_LINE = re.compile(rf"{TAG}|[^<\[\n]+|.", re.DOTALL)


def common_prefix_length(first: str, second: str) -> int:
    """Returns the length of the two texts' common beginning, in whole tags and words.

    "<|end|>" and "<|user|>" have nothing in common, although their first two characters are the same.
    """
    if first.startswith(second):
        return len(second)
    length = 0
    for one, other in zip(_TAG_OR_WORD.finditer(first), _TAG_OR_WORD.finditer(second), strict=False):
        if one[0] != other[0]:
            break
        length += len(one[0])
    return length


def carry_spans(spans: list[Span], source: str, target: str) -> list[Span]:
    """Moves spans of the text `source` to the same places in the text `target`.

    The two are nearly always equal. But marks can change how a chat is rendered, since a template such as Qwen3's
    looks at how a message begins. The texts are then aligned by a diff.
    """
    if source == target:
        return spans
    source_units = _TAG_OR_LINE.findall(source)
    target_units = _TAG_OR_LINE.findall(target)
    source_offsets = [0, *itertools.accumulate(map(len, source_units))]
    target_offsets = [0, *itertools.accumulate(map(len, target_units))]
    changes = difflib.SequenceMatcher(None, source_units, target_units, autojunk=False).get_opcodes()

    def carry(position: int) -> int:
        for kind, start, stop, target_start, target_stop in changes:
            if source_offsets[stop] < position:
                continue
            if kind == "equal":
                return target_offsets[target_start] + position - source_offsets[start]
            return target_offsets[target_stop if position == source_offsets[stop] else target_start]
        return len(target)

    return [Span(carry(span.start), carry(span.stop)) for span in spans]
