"""The tokens of a chat with images, which are those of the model's processor.

A processor replaces each placeholder by the image's tokens, often with tags and line breaks of its own around them, and
does not say where in the text its tokens end. Labelling needs that. So the text is also tokenized with its
placeholders, and each stretch between two of them is looked up among the processor's tokens:

    with placeholders    <user> <image>                     What ? <bot> Cat <end>
    the processor's      <user> \\n\\n <start> I I I <stop> \\n\\n What ? <bot> Cat <end>
    stretches            |----|                             |--------------------|

The tokens in between end where the text before them does, and so are never learned.
"""

import bisect
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from optforge.data.chat.images import SpannedText
from optforge.data.records.fields import has_surrogate
from optforge.data.records.loss_flags import Span
from optforge.errors import RecipeError, first_line
from optforge.interface import Processor

_EDGE = 2  # tokens beside a placeholder, which may merge with what the processor puts there


class ProcessedTokens(NamedTuple):
    """The processor's tokens of one chat."""

    ids: list[int]
    ends: list[int]  # the position in the chat's text at which each token ends
    after_images: int  # the index of the first token that is known to follow the last image


def processed_ids(processor: Processor, text: str, images: Sequence[Any], where: str) -> list[int]:
    """Returns the processor's tokens for a rendered chat and its PIL images. `where` names the record for an error."""
    if has_surrogate(text):
        raise RecipeError(f"{where}: it has half of a surrogate pair, which is no character. Remove it.")
    placeholder = processor.placeholder()
    placeholders = text.count(placeholder)
    if placeholders < len(images):
        raise RecipeError(
            f"{where}: the chat template shows {placeholders} of its {len(images)} image(s) as {placeholder}. Use "
            "the template that the model is published with, or put the images into messages of the user."
        )
    if placeholders > len(images):
        raise RecipeError(
            f"{where}: it has {len(images)} image(s), and {placeholders} of the model's placeholder {placeholder}. "
            "Remove that from its text; the chat template writes one for each image."
        )
    try:
        return processor.token_ids(text, images)
    except RecipeError:
        raise
    except Exception as error:  # Each processor has its own limits, such as on an image's aspect ratio.
        raise RecipeError(
            f"{where}: the model's processor refuses it: {first_line(error).rstrip('.')}. Correct it, or leave it out."
        ) from None


def processed_tokens(processor: Processor, chat: SpannedText, images: Sequence[Any], where: str) -> ProcessedTokens:
    """Returns the processor's tokens for a chat and its PIL images, with the place of each in the chat's text."""
    ids = processed_ids(processor, chat.text, images, where)
    plain_ids, plain_ends = map(list, processor.tokenizer().encode_with_ends(chat.text))
    all_bytes = _as_bytes(ids)

    ends: list[int] = []
    found = 0
    for stretch in _stretches(chat, processor.placeholder(), plain_ends):
        found = _find(_as_bytes(plain_ids[stretch]), all_bytes, len(ends))
        if found < 0:
            raise RecipeError(
                f"{where}: the model's processor rewrites the text between the images, so its answers cannot be found. "
                "Bring the data with data=custom."
            )
        end_before = plain_ends[stretch.start - 1] if stretch.start else 0
        ends += [end_before] * (found - len(ends))
        ends += plain_ends[stretch]
    ends += [len(chat.text) + 1] * (len(ids) - len(ends))
    return ProcessedTokens(ids, ends, after_images=found)


def _stretches(chat: SpannedText, placeholder: str, ends: list[int]) -> list[slice]:
    """Returns the tokens of each stretch of text between placeholders that has something to learn, and of the last."""
    limits = [0]
    for found in re.finditer(re.escape(placeholder), chat.text):
        limits += found.span()
    limits.append(len(chat.text))

    stretches = []
    for text in map(Span, limits[::2], limits[1::2]):
        answers = [span for span in chat.learned if span.overlaps(text)]
        is_last = text.stop == len(chat.text)
        if not answers and not is_last:
            continue
        first = bisect.bisect_right(ends, text.start) + (_EDGE if text.start else 0)
        stop = len(ends) if is_last else bisect.bisect_right(ends, text.stop) - _EDGE
        if answers:
            first = min(first, bisect.bisect_right(ends, answers[0].start))
            stop = max(stop, bisect.bisect_right(ends, answers[-1].stop))
        stretches.append(slice(min(first, stop - 1), stop))
    return stretches


def _as_bytes(ids: Sequence[int]) -> bytes:
    return np.array(ids, dtype=np.int32).tobytes()


def _find(wanted: bytes, among: bytes, start: int) -> int:
    """Returns the index of the token at which `wanted` first occurs from the token `start` on, or -1."""
    size = np.dtype(np.int32).itemsize
    position = among.find(wanted, start * size)
    while position >= 0 and position % size:
        position = among.find(wanted, position + 1)
    return position // size
