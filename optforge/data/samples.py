"""What every dataset here offers, and the batch layout of each objective."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from optforge.data.notes import Notes
from optforge.errors import RecipeError
from optforge.interface import IGNORE, Interface

Batch = tuple[Any, Any]
_SHORTEST_PADDING = 16


@dataclass(frozen=True)
class Facts:
    """What a checkpoint, an export or a later job has to know of the data."""

    content: str | None = None  # a hash that changes when the samples do; None for data that is not read from files
    classes: tuple[str, ...] = ()  # by number; empty where the labels are numbers
    template: str | None = None  # the Jinja text that the records went through
    answers: bool = False  # whether it learns to answer prompts, with a template or without


@dataclass(frozen=True)
class Counts:
    """Of a whole file or split, before any of it is held out."""

    name: str
    records: int | None  # read; None for running text that is not made of records
    samples: int
    tokens: int  # that the model gets, without padding
    learned_tokens: int | None  # None for a classifier
    lengths: dict[str, int] = field(default_factory=dict)  # of the samples, before they are cut or left out
    cut: int = 0
    cut_tokens: int = 0  # past seq_len, or for running text past the last whole window
    too_long: int = 0  # samples left out because nothing to learn is within seq_len
    notes: Notes = field(default_factory=Notes)
    first_cut: str | None = None  # where the first record is that is longer than seq_len


class Row(NamedTuple):
    """One sample of text."""

    ids: Any
    labels: Any
    real: int  # tokens
    positions: Any = None  # if it is packed


class Samples:
    facts = Facts()
    seq_len = 0  # no sample of text is longer
    counts: Counts | None = None
    classes_from_data = False  # whether the data's own label names decided the numbers
    record_of: Any = None  # for each sample its record's number, where a record gives several

    def __len__(self) -> int:
        raise NotImplementedError

    def batch(self, indices: Sequence[int]) -> Batch:
        """(inputs, target). A sample depends on its index alone."""
        raise NotImplementedError

    def real_tokens(self, indices: Sequence[int]) -> np.ndarray | None:
        """The length of each without padding, for samples that are records."""
        return None

    def row(self, index: int) -> tuple[Any, Any]:
        """A record's token ids and labels."""
        raise NotImplementedError

    def whole_row(self, index: int) -> Row:
        """For a batch together with samples of other sources."""
        ids, labels = self.row(index)
        return Row(ids, labels, len(ids))


class Part(Samples):
    def __init__(self, whole: Samples, indices: Sequence[int]) -> None:
        self.whole, self.indices, self.counts = whole, indices, whole.counts
        self.seq_len = whole.seq_len
        self.classes_from_data = whole.classes_from_data
        content = whole.facts.content and f"{whole.facts.content}:{indices[0]}:{len(indices)}"
        self.facts = replace(whole.facts, content=content)

    def __len__(self) -> int:
        return len(self.indices)

    def batch(self, indices: Sequence[int]) -> Batch:
        return self.whole.batch([int(self.indices[index]) for index in indices])

    def real_tokens(self, indices: Sequence[int]) -> np.ndarray | None:
        return self.whole.real_tokens([self.indices[index] for index in indices])

    def row(self, index: int) -> tuple[Any, Any]:
        return self.whole.row(self.indices[index])

    def whole_row(self, index: int) -> Row:
        return self.whole.whole_row(int(self.indices[index]))


def hold_out(samples: Samples, fraction: float, shuffle: bool) -> tuple[Samples, Samples | None]:
    """Running text keeps its end for validation. Records are often sorted, so theirs is a fixed random choice."""
    size = len(samples) if samples.record_of is None else int(samples.record_of[-1]) + 1
    held = min(max(round(size * fraction), 1), size - 1) if fraction else 0
    if not held:
        return samples, None
    order: Any = np.random.default_rng(0).permutation(size) if shuffle else range(size)
    parts: Any = order[:-held], order[-held:]
    if samples.record_of is not None:  # the samples of one chat share their text, so they stay together
        parts = [np.flatnonzero(np.isin(samples.record_of, part)) for part in parts]
    return Part(samples, parts[0]), Part(samples, parts[1])


def rows_batch(rows: Sequence[Row], interface: Interface, seq_len: int, positions: bool = False) -> Batch:
    """Among packed rows, or with `positions`, a window of running text is one record."""
    if not positions and all(row.positions is None for row in rows):
        return text_batch([(row.ids, row.labels) for row in rows], interface, seq_len)
    full = [row if row.positions is not None else packed_row([row[:2]], seq_len, interface.pad_id) for row in rows]
    ids, labels, real, places = (torch.from_numpy(np.stack(column)) for column in zip(*full, strict=True))
    inputs = {"input_ids": ids, "position_ids": places}
    if interface.needs_mask:
        inputs["attention_mask"] = (torch.arange(ids.shape[1]) < real[:, None]).long()
    return inputs, labels


def packed_row(records: Sequence[tuple[Any, Any]], seq_len: int, pad_id: int) -> Row:
    """What is left of it is one more record, with no label."""
    ids, labels, positions = (np.full(seq_len, fill) for fill in (pad_id, IGNORE, 0))
    start = 0
    for own_ids, own_labels in records:
        place = slice(start, start := start + len(own_ids))
        ids[place], labels[place], positions[place] = own_ids, own_labels, np.arange(len(own_ids))
    positions[start:] = np.arange(seq_len - start)
    return Row(ids, labels, start, positions)


def text_batch(rows: Sequence[tuple[Any, Any]], interface: Interface, seq_len: int) -> Batch:
    """Each row holds token ids and their labels, which for a causal model are already shifted."""
    ids, labels = zip(*rows, strict=True)
    input_ids = _padded(ids, interface.pad_id, seq_len)
    if interface.objective == "causal" and not interface.needs_mask:  # padding on the right is never attended to
        return input_ids, _padded(labels, IGNORE, seq_len)
    inputs = {"input_ids": input_ids, "attention_mask": _padded([np.ones(len(row)) for row in ids], 0, seq_len)}
    if interface.objective == "seq2seq":
        return {**inputs, "labels": _padded(labels, IGNORE, seq_len)}, None
    if interface.objective == "classification":
        if interface.token_types and any(len(label) > 1 and label[1] < len(row) for row, label in rows):
            inputs["token_type_ids"] = _padded([np.arange(len(row)) >= label[1] for row, label in rows], 0, seq_len)
        return inputs, torch.tensor([int(label[0]) for label in labels])
    return inputs, _padded(labels, IGNORE, seq_len)


def check_vocabulary(largest: int, interface: Interface, source: str) -> None:
    if interface.vocab_size is not None and largest >= interface.vocab_size:
        raise RecipeError(
            f"{source} has the token id {largest}, and the model's vocabulary ends at {interface.vocab_size - 1}. "
            f"Use the model's own tokenizer, or with one of our models set model.vocab_size={largest + 1} or more."
        )


def length_advice(longest: int, seq_len: int, interface: Interface) -> str:
    """For records that are cut. It offers no seq_len that the model would refuse."""
    context = interface.context or longest
    if longest <= context:
        return f"seq_len={longest} holds them all."
    past = f"The longest has {longest:,} tokens, past the model's context of {context:,}."
    return past if seq_len >= context else f"{past} seq_len={context} holds the most."


def padded_length(longest: int, seq_len: int) -> int:
    """A power of two, so that a compiled model meets only a few lengths."""
    return min(seq_len, 1 << (max(_SHORTEST_PADDING, longest) - 1).bit_length())


def _padded(rows: Sequence[Any], value: int, seq_len: int) -> torch.Tensor:
    table = np.full((len(rows), padded_length(max(map(len, rows)), seq_len)), value, dtype=np.int64)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(table)
