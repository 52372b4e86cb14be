"""Tokenizes a text, and gives a label to each token in its learned spans.

The text is tokenized in one go, as a server would do it, and each token is then placed by where it ends. With
"Blue.<end>" as the learned span:

    tokens    <user>  Sky   ?    <bot>  Blue  .  <end>
    labels      -      -    -      -    Blue  .  <end>

The labels are not shifted here.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from optforge.data.records.fields import has_surrogate
from optforge.data.records.loss_flags import Span
from optforge.errors import RecipeError
from optforge.interface import IGNORE, Tokenizer


class LabelledTokens(NamedTuple):
    """Tokens, each with itself or IGNORE as its label."""

    ids: list[int]
    labels: list[int]
    unread: int = 0  # an estimate of the further tokens in the part of the text that was not read
    added: tuple[int, ...] = ()  # the indices of the tokens that were split off the one before them


def label_spans(
    tokenizer: Tokenizer, text: str, learned: Sequence[Span], unlearned: Sequence[Span], reach: int, where: str
) -> LabelledTokens:
    """Labels the tokens in the `learned` spans, except for any that touches an `unlearned` one.

    Only the first `reach` characters are tokenized. `where` names the record for an error.
    """
    if has_surrogate(text):
        raise RecipeError(f"{where}: it has half of a surrogate pair, which is no character. Remove it.")
    ids, ends = tokenizer.encode_with_ends(text[:reach])
    tokens = label_tokens(tokenizer, text, ids, ends, learned, unlearned)
    unread_characters = max(0, len(text) - reach)
    return tokens._replace(unread=unread_characters * len(tokens.ids) // reach)


def label_tokens(
    tokenizer: Tokenizer,
    text: str,
    ids: Sequence[int],
    ends: Sequence[int],
    learned: Sequence[Span],
    unlearned: Sequence[Span],
) -> LabelledTokens:
    """Labels a text that is tokenized already. `ends` has the position in the text at which each token ends."""
    ids = list(ids)
    ends = list(ends)
    added: list[int] = []
    for span in learned:
        index = bisect.bisect_right(ends, span.start)
        count_before = len(ids)
        _split_token_at(span.start, text, ids, ends, tokenizer)
        added += range(index + 1, index + 1 + len(ids) - count_before)

    labels = [IGNORE] * len(ids)
    for span in learned:
        first = bisect.bisect_right(ends, span.start)
        stop = bisect.bisect_right(ends, span.stop)
        starts_in_prompt = 0 < first < len(ids) and ends[first - 1] < span.start
        if starts_in_prompt and not text[span.start : ends[first]].strip():
            first += 1  # It is white space that began in the prompt, so generation could not give it.
        if 0 < stop < len(ids) and text[ends[stop - 1] : span.stop].strip():
            stop += 1  # This token holds the end of the turn, and some text after it.
        labels[first:stop] = ids[first:stop]

    for span in unlearned:
        first = bisect.bisect_right(ends, span.start)
        stop = max(bisect.bisect_right(ends, span.stop), bisect.bisect_left(ends, span.stop) + 1)
        for index in range(first, min(stop, len(labels))):
            labels[index] = IGNORE
    return LabelledTokens(ids, labels, added=tuple(added))


def _split_token_at(answer_start: int, text: str, ids: list[int], ends: list[int], tokenizer: Tokenizer) -> None:
    """Splits a token that runs from the white space at a prompt's end into its answer, in `ids` and `ends`.

    Generation tokenizes the prompt alone, so there that white space is a token of its own.
    """
    index = bisect.bisect_right(ends, answer_start)
    if not 0 < index < len(ids):
        return
    in_prompt = text[ends[index - 1] : answer_start]
    in_answer = text[answer_start : ends[index]]
    if not in_prompt.isspace():
        return
    before, after = map(list, tokenizer.encode([in_prompt, in_answer]))
    if tokenizer.decode(before + after) != in_prompt + in_answer:
        return  # Some tokenizers put a space before each text, and so cannot split a token.
    ids[index : index + 1] = before + after
    ends[index : index + 1] = [answer_start] * len(before) + [ends[index]] * len(after)
