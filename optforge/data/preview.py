"""The first samples as the model gets them, in text."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from optforge.data.samples import Samples
from optforge.data.streaming import Rows
from optforge.data.tokens.cached_records import Records
from optforge.interface import IGNORE, Interface, Tokenizer
from optforge.runtime.trees import tensors_in

OPEN, CLOSE = "«", "»"
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def preview(samples: Samples, count: int, interface: Interface, tokenizer: Tokenizer | None) -> Iterator[str]:
    """With no tokenizer, or for images, it gives the shapes."""
    count = min(count, len(samples))
    places = samples.places(count) if isinstance(samples, Records) else []
    for index in range(count):
        inputs, target = samples.batch([index])
        title = places[index][0] if places else f"Sample {index + 1}"
        if tokenizer is None:
            shapes = (" x ".join(map(str, tensor.shape[1:])) or "scalar" for tensor in tensors_in(inputs))
            named = f", class {_class(samples, target)}" if interface.objective in ("image", "classification") else ""
            yield f"--- {title}: inputs of {', '.join(shapes)}{named}"
            continue
        named_inputs: Any = inputs if isinstance(inputs, dict) else {"input_ids": inputs}
        ids, labels = named_inputs["input_ids"][0].tolist(), named_inputs.get("labels", target)[0].tolist()
        ids = ids[: len(samples.row(index)[0])] if isinstance(samples, Records) else ids
        ids = ids[: samples.whole_row(index).real] if isinstance(samples, Rows) else ids
        uncut = f" of {places[index][1]:,}" if places and places[index][1] > len(ids) else ""
        title += f": {len(ids):,} tokens{uncut}"
        if interface.objective == "classification":
            text = f"{tokenizer.decode(ids, special=True)}\n-> {OPEN}{_class(samples, target)}{CLOSE}"
        else:
            learned = [label for label in labels if label != IGNORE]
            title += f", {len(learned):,} learned"
            if interface.objective == "seq2seq":
                given, wanted = (tokenizer.decode(each, special=True) for each in (ids, learned))
                text = f"{given}\n-> {OPEN}{wanted}{CLOSE}"
            elif interface.objective == "masked":
                hidden = [label != IGNORE for label in labels]
                text = f"{_marked(ids, hidden, tokenizer)}\n-> {tokenizer.decode(learned, special=True)}"
            else:  # the last label is a token that is predicted, though not an input
                labels = labels[: len(ids)]
                last = [label for label in labels[-1:] if label != IGNORE]
                text = _marked(ids + last, [False, *(label != IGNORE for label in labels)], tokenizer)
        yield _CONTROL.sub(lambda found: repr(found[0])[1:-1], f"--- {title}\n{text}")


def _marked(ids: list[int], learned: Sequence[bool], tokenizer: Tokenizer) -> str:
    """Cuts the whole text, since a token decoded alone may lose its leading space."""
    whole, parts, count, start = tokenizer.decode(ids, special=True), [], 0, 0
    for is_learned, run in itertools.groupby(learned[: len(ids)]):
        count += len(list(run))
        stop = len(tokenizer.decode(ids[:count], special=True))
        parts.append(f"{OPEN}{whole[start:stop]}{CLOSE}" if is_learned else whole[start:stop])
        start = stop
    return "".join(parts)


def _class(samples: Samples, target: Any) -> str:
    number, names = int(target[0]), samples.facts.classes
    return f"{names[number]} ({number})" if number < len(names) else str(number)
