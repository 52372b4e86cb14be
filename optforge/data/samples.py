"""What every dataset here offers, and the batch layout of each objective."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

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


class Samples:
    facts = Facts()

    def __len__(self) -> int:
        raise NotImplementedError

    def batch(self, indices: Sequence[int]) -> Batch:
        """(inputs, target). A sample depends on its index alone."""
        raise NotImplementedError


class Part(Samples):
    def __init__(self, whole: Samples, indices: Sequence[int]) -> None:
        self.whole, self.indices, self.facts = whole, indices, whole.facts

    def __len__(self) -> int:
        return len(self.indices)

    def batch(self, indices: Sequence[int]) -> Batch:
        return self.whole.batch([int(self.indices[index]) for index in indices])


def hold_out(samples: Samples, fraction: float, shuffle: bool) -> tuple[Samples, Samples | None]:
    """Running text keeps its end for validation. Records are often sorted, so theirs is a fixed random choice."""
    held = min(max(round(len(samples) * fraction), 1), len(samples) - 1) if fraction else 0
    if not held:
        return samples, None
    order: Any = np.random.default_rng(0).permutation(len(samples)) if shuffle else range(len(samples))
    return Part(samples, order[:-held]), Part(samples, order[-held:])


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
