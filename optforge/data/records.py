"""Chats, prompts with answers, and labelled texts: tokenized once, one sample a record."""

import functools
import json
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from optforge.data.columns import Columns, label_of, messages_of, text_of
from optforge.data.files import Record
from optforge.data.samples import Batch, Facts, Samples, check_vocabulary, text_batch
from optforge.errors import RecipeError, first_line
from optforge.interface import IGNORE, Interface, Tokenizer
from optforge.runtime.cache import cached


@dataclass(frozen=True)
class RecordSource:
    name: str
    content: str  # changes when the records do
    read: Callable[[], Iterable[Record]]


class Records(Samples):
    def __init__(
        self, source: RecordSource, columns: Columns, classes: Mapping[Any, int], tokenizer: Tokenizer,
        interface: Interface, seq_len: int,
    ) -> None:  # fmt: skip
        self.interface, self.seq_len = interface, seq_len
        encoder = _Encoder(columns, classes, tokenizer, interface.objective, seq_len)
        key = (source.content, columns, sorted(classes.items(), key=str), tokenizer.fingerprint, encoder.template)
        self.folder = cached(("records", *key, interface.objective, seq_len), lambda f: _write(f, source, encoder))
        names = tuple(label for label in sorted(classes, key=classes.__getitem__) if isinstance(label, str))
        self.facts = Facts(self.folder.name, names, encoder.template, columns.kind != "labelled")
        facts = json.loads((self.folder / "facts.json").read_text())
        self.count = facts["kept"]
        if not self.count:
            raise RecipeError(
                f"No record of {source.name} has an answer within seq_len={seq_len}. Use a larger seq_len."
            )
        check_vocabulary(facts["largest"], interface, source.name)
        if facts["cut"] or facts["dropped"]:
            warnings.warn(
                f"{source.name}: {facts['cut']} record(s) are cut to seq_len={seq_len}, and {facts['dropped']} are "
                "left out because nothing to learn remains.",
                stacklevel=2,
            )

    def __len__(self) -> int:
        return self.count

    @functools.cached_property
    def _maps(self) -> tuple[Any, Any]:
        index = np.memmap(self.folder / "index.bin", dtype=np.int64, mode="r").reshape(-1, 3)
        return index, np.memmap(self.folder / "values.bin", dtype=np.int32, mode="r")

    def batch(self, indices: Sequence[int]) -> Batch:
        index, values = self._maps
        rows = [(values[start:middle], values[middle:end]) for start, middle, end in index[list(indices)]]
        return text_batch(rows, self.interface, self.seq_len)


def _write(folder: Path, source: RecordSource, encoder: "_Encoder") -> None:
    facts, offset = {"kept": 0, "cut": 0, "dropped": 0, "largest": 0}, 0
    with (folder / "index.bin").open("wb") as index, (folder / "values.bin").open("wb") as values:
        for record in source.read():
            ids, labels, was_cut = encoder(record)
            if not ids or all(label == IGNORE for label in labels):
                facts["dropped"] += 1
                continue
            values.write(np.array(ids + labels, dtype=np.int32).tobytes())
            ends = [offset, offset + len(ids), offset := offset + len(ids) + len(labels)]
            index.write(np.array(ends, dtype=np.int64).tobytes())
            tokens = ids if encoder.columns.kind == "labelled" else ids + labels
            facts.update(kept=facts["kept"] + 1, cut=facts["cut"] + was_cut, largest=max(facts["largest"], *tokens))
    (folder / "facts.json").write_text(json.dumps(facts))


class _Encoder:
    def __init__(
        self, columns: Columns, classes: Mapping[Any, int], tokenizer: Tokenizer, objective: str, seq_len: int
    ) -> None:
        self.columns, self.classes, self.tokenizer = columns, classes, tokenizer
        self.objective, self.seq_len = objective, seq_len
        self.template = tokenizer.chat_template() if objective == "causal" else None
        if columns.kind == "chat" and not self.template:
            raise RecipeError(
                "Chat records need a causal model and a tokenizer with a chat template. Set model.tokenizer."
            )
        if columns.kind == "pair" and objective == "masked":
            raise RecipeError("A masked model trains on plain text. Name its column with data.field, and no target.")

    def __call__(self, record: Record) -> tuple[list[int], list[int], bool]:
        """Token ids, labels, and whether they had to be cut."""
        source, target = self.columns.source, self.columns.target
        if self.columns.kind == "labelled":
            ids, was_cut = self._framed(text_of(record, source))
            return ids, [self.classes[label_of(record, target)]], was_cut
        if self.objective == "seq2seq":
            (ids, cut_input), (labels, cut_target) = (self._framed(text_of(record, name)) for name in (source, target))
            return ids, labels, cut_input or cut_target
        if self.columns.kind == "chat":
            ids, labels = self._chat(record[0], messages_of(record, source))
        else:
            ids, labels = self._pair(record[0], text_of(record, source), text_of(record, target))
        return ids[:-1][: self.seq_len], labels[1:][: self.seq_len], len(ids) > self.seq_len + 1

    def _framed(self, text: str) -> tuple[list[int], bool]:
        ids = list(self.tokenizer.encode([text], special=True)[0])
        if len(ids) <= self.seq_len:
            return ids, False
        return [*ids[: self.seq_len - 1], ids[-1]], True  # the last may be the closing mark

    def _pair(self, where: str, prompt: str, answer: str) -> tuple[list[int], list[int]]:
        if self.template:
            return self._chat(where, [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}])
        prompt += "" if prompt[-1:].isspace() or answer[:1].isspace() else "\n"
        ids, labels = self._labelled_spans(prompt + answer, [(len(prompt), len(prompt + answer))])
        end = self.tokenizer.special_id("eos")
        opening = [token for token in self.tokenizer.encode([""], special=True)[0][:1] if token != end]
        closing = [] if end is None else [end]
        return opening + ids + closing, [IGNORE] * len(opening) + labels + closing

    def _chat(self, where: str, messages: list[dict[str, str]]) -> tuple[list[int], list[int]]:
        render = self.tokenizer.render_chat
        replies = [index for index, message in enumerate(messages) if message["role"] == "assistant" and index]
        try:
            whole = render(messages, False)
            bounds = [(render(messages[:index], True), render(messages[: index + 1], False)) for index in replies]
        except RecipeError:
            raise
        except Exception as error:  # a template raises what it likes
            raise RecipeError(f"{where}: the chat template refuses this record: {first_line(error)}") from None
        if not all(whole.startswith(before) and whole.startswith(after) for before, after in bounds):
            raise RecipeError(
                f"{where}: the chat template rewrites earlier turns, so the answers cannot be told from the prompts. "
                "Use one prompt and answer a record, or another model.tokenizer."
            )
        return self._labelled_spans(whole, [(len(before), len(after)) for before, after in bounds])

    def _labelled_spans(self, text: str, spans: list[tuple[int, int]]) -> tuple[list[int], list[int]]:
        ids, ends = self.tokenizer.encode_with_ends(text)
        inside = (any(start < end <= stop for start, stop in spans) for end in ends)
        return list(ids), [token if learn else IGNORE for token, learn in zip(ids, inside, strict=True)]
