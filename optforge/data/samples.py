"""What every dataset here offers, and the batch layout of each objective."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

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


class Samples:
    facts = Facts()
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


class Part(Samples):
    def __init__(self, whole: Samples, indices: Sequence[int]) -> None:
        self.whole, self.indices, self.counts = whole, indices, whole.counts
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


def text_batch(rows: Sequence[tuple[Any, Any]], interface: Interface, seq_len: int) -> Batch:
    """Each row holds token ids and their labels, which for a causal model are already shifted."""
    ids, labels = zip(*rows, strict=True)
    input_ids = _padded(ids, interface.pad_id, seq_len)
    if interface.objective == "causal":  # padding on the right is never attended to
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


def _padded(rows: Sequence[Any], value: int, seq_len: int) -> torch.Tensor:
    """To a power of two, so that a compiled model meets only a few lengths."""
    longest = max(_SHORTEST_PADDING, *map(len, rows))
    table = np.full((len(rows), min(seq_len, 1 << (longest - 1).bit_length())), value, dtype=np.int64)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(table)
