"""The figures of a source: how many records, samples and tokens it has, and what was cut or left out."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from optforge.data.notes import Notes
from optforge.interface import Interface

_QUANTILES = {"shortest": 0, "median": 0.5, "p95": 0.95, "longest": 1}


@dataclass(frozen=True)
class Counts:
    """The figures of a whole file or split, before any of it is held out. results.json stores them by name.

    Attributes:
        name: What messages call the source.
        records: The records or documents that were read, or None for a file of tokens.
        samples: The samples that they gave.
        tokens: The tokens that the model reads, without padding.
        learned_tokens: The tokens that have a loss, or None for a classifier.
        lengths: Quantiles of the samples' lengths before they are cut or left out. It is empty for running text.
        cut: The samples that were cut to `seq_len`.
        cut_tokens: The tokens past `seq_len`, or for running text those after the last full window.
        too_long: The samples that were left out because nothing to learn is within `seq_len`.
        notes: The warnings about the source.
        first_cut: Where the first record is that is longer than `seq_len`.
    """

    name: str
    records: int | None
    samples: int
    tokens: int
    learned_tokens: int | None
    lengths: dict[str, int] = field(default_factory=dict)
    cut: int = 0
    cut_tokens: int = 0
    too_long: int = 0
    notes: Notes = field(default_factory=Notes)
    first_cut: str | None = None

    @property
    def left_out(self) -> int:
        """The number of records and samples that are not trained on, for any reason."""
        return self.too_long + self.notes.records_left_out

    def to_json(self) -> dict[str, Any]:
        """Returns plain values for the cache. The name is left out, since copies of a text share their entry."""
        return {key: value for key, value in asdict(self).items() if key != "name"}

    @classmethod
    def from_json(cls, name: str, stored: dict[str, Any]) -> "Counts":
        """Rebuilds the counts from the result of `to_json`."""
        values: dict[str, Any] = stored | {"notes": Notes.from_json(stored["notes"])}
        return cls(name, **values)


@dataclass
class Stats:
    """The running totals of a pipeline, which become `Counts`. The fields of the same name mean the same."""

    records: int = 0
    samples: int = 0
    tokens: int = 0
    learned_tokens: int = 0
    cut: int = 0
    cut_tokens: int = 0
    too_long: int = 0
    largest_token: int = 0
    samples_by_length: Counter[int] = field(default_factory=Counter)
    first_cut: str | None = None
    notes: Notes = field(default_factory=Notes)

    def add(self, other: "Stats") -> None:
        """Adds the totals of another rank to these."""
        self.records += other.records
        self.samples += other.samples
        self.tokens += other.tokens
        self.learned_tokens += other.learned_tokens
        self.cut += other.cut
        self.cut_tokens += other.cut_tokens
        self.too_long += other.too_long
        self.largest_token = max(self.largest_token, other.largest_token)
        self.samples_by_length.update(other.samples_by_length)
        self.first_cut = self.first_cut or other.first_cut
        self.notes.add(other.notes)

    def counts(self, name: str) -> Counts:
        """Returns the totals so far, for the source of this name."""
        return Counts(
            name,
            records=self.records,
            samples=self.samples,
            tokens=self.tokens,
            learned_tokens=self.learned_tokens,
            lengths=self._length_quantiles(),
            cut=self.cut,
            cut_tokens=self.cut_tokens,
            too_long=self.too_long,
            notes=self.notes,
            first_cut=self.first_cut,
        )

    def _length_quantiles(self) -> dict[str, int]:
        lengths = sorted(self.samples_by_length)
        if not lengths:
            return {}
        samples_up_to = np.cumsum([self.samples_by_length[length] for length in lengths])
        quantiles = {}
        for name, share in _QUANTILES.items():
            index_among_samples = math.ceil(share * (samples_up_to[-1] - 1))
            quantiles[name] = lengths[np.searchsorted(samples_up_to, index_among_samples, side="right")]
        return quantiles


def length_advice(longest: int, seq_len: int, interface: Interface) -> str:
    """Says which `seq_len` would hold the records that are cut. It offers none that the model would refuse."""
    context = interface.context or longest
    if longest <= context:
        return f"seq_len={longest} holds them all."
    past = f"The longest has {longest:,} tokens, past the model's context of {context:,}."
    return past if seq_len >= context else f"{past} seq_len={context} holds the most."
