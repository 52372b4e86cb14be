"""Runs the pipeline on a few units at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from optforge.data.pipeline import Pipeline, RecordPipeline, TextPipeline
from optforge.data.read.record import Record
from optforge.data.read.source import Unit
from optforge.data.samples import Collator, Sample, check_vocabulary
from optforge.data.stats import Stats
from optforge.data.tokens.packing import pack_all

ROWS_IN_A_HANDFUL = 32


class Handful(NamedTuple):
    """Some samples, and for running text the tokens after their last window."""

    samples: list[Sample]
    leftover: tuple[int, ...] = ()


@dataclass(frozen=True)
class HandfulMaker:
    """Makes the samples of the source `name` for one model, with at most `seq_len` tokens each."""

    name: str
    pipeline: Pipeline
    collator: Collator
    seq_len: int

    def take(self, units: Iterator[Unit], leftover: tuple[int, ...], stats: Stats, packs: bool) -> Handful:
        """Takes as many units as fill a handful, and no more. `leftover` is that of the handful before."""
        if isinstance(self.pipeline, RecordPipeline):
            handful = self._of_records(self.pipeline, units, stats, packs)
        else:
            handful = self._of_running_text(self.pipeline, units, leftover, stats)
        check_vocabulary(stats.largest_token, self.collator.interface, self.name)
        return handful

    def _of_records(self, pipeline: RecordPipeline, units: Iterator[Unit], stats: Stats, packs: bool) -> Handful:
        samples: list[Sample] = []
        tokens = 0
        for record in units:
            assert isinstance(record, Record)
            for sample in pipeline.samples_of(record, stats):
                samples.append(sample)
                tokens += len(sample.ids)
            has_enough_rows = not packs and len(samples) >= ROWS_IN_A_HANDFUL
            if has_enough_rows or tokens >= ROWS_IN_A_HANDFUL * self.seq_len:
                break
        if packs:
            samples = pack_all(samples, self.seq_len, self.collator.interface.pad_id)
        return Handful(samples)

    def _of_running_text(
        self, pipeline: TextPipeline, units: Iterator[Unit], leftover: tuple[int, ...], stats: Stats
    ) -> Handful:
        seq_len = self.seq_len
        tokens = list(leftover)
        for unit in units:
            for part in pipeline.tokens_of([unit], stats):
                tokens += part
            if len(tokens) > ROWS_IN_A_HANDFUL * seq_len:
                break

        # A window takes one more token than seq_len, for its last label. The next window starts with that token.
        values = np.array(tokens, dtype=np.int64)
        count = max(0, len(tokens) - 1) // seq_len
        samples = []
        for start in range(0, count * seq_len, seq_len):
            samples.append(Sample(values[start : start + seq_len], values[start + 1 : start + seq_len + 1]))
        stats.samples += count
        stats.tokens += count * seq_len
        stats.learned_tokens += count * seq_len
        stats.largest_token = max(stats.largest_token, int(values.max(initial=0)))
        return Handful(samples, tuple(tokens[count * seq_len :]))
