"""A stream as a dataset, and the validation set that goes with it."""

import itertools
import operator
import warnings
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from optforge.data.notes import Notes
from optforge.data.pipeline import RecordPipeline
from optforge.data.read import files
from optforge.data.read.record import without_nulls
from optforge.data.read.source import Source, Unit
from optforge.data.samples import Facts, Sample, Samples
from optforge.data.stats import Stats
from optforge.data.stream.blocks import read_blocks
from optforge.data.stream.handfuls import ROWS_IN_A_HANDFUL, HandfulMaker
from optforge.data.stream.position import StreamPosition
from optforge.data.stream.rank_stream import RankStream, StreamedSample, StreamPlan
from optforge.interface import TextPiece
from optforge.recipe.data import DataSettings

MOST_VALIDATED = 1000  # units
_UNITS_IN_FINGERPRINT = 10


class ListedSamples(Samples):
    """A few samples that are in memory. `stats` are those of making them."""

    def __init__(self, samples: list[Sample], maker: HandfulMaker, stats: Stats) -> None:
        self._samples = samples
        self.collator = maker.collator
        self.seq_len = maker.seq_len
        self.counts = stats.counts(maker.name)
        self.has_images = any(sample.images for sample in samples)
        if isinstance(maker.pipeline, RecordPipeline):
            self.facts = Facts(template=maker.pipeline.encoder.template, answers=True)

    def __len__(self) -> int:
        return len(self._samples)

    def sample(self, index: int) -> Sample:
        return self._samples[index]

    def real_tokens(self, indices: Sequence[int]) -> np.ndarray:
        return np.array([self._samples[index].real_tokens for index in indices])


class StreamedSamples(ListedSamples):
    """A source that is streamed. A training reads `stream`. Any other task gets its first samples, as a dataset.

    With `holds_out`, `data.val_fraction` of the first block is never trained on, and `validation` has its samples.
    """

    def __init__(self, source: Source, maker: HandfulMaker, settings: DataSettings, seed: int, holds_out: bool) -> None:
        self.source = source
        first_block = next(read_blocks(source, settings.shuffle_buffer, maker.seq_len, Notes()), None)
        first_units = first_block.units if first_block else []
        held_out = _choose_held_out(len(first_units), settings.val_fraction if holds_out else 0)
        self.validation = _all_samples([first_units[index] for index in held_out], maker)
        self._plan = StreamPlan(source, maker, settings.shuffle_buffer, seed, frozenset(held_out), settings.pack)

        stats = Stats()
        first_samples = itertools.islice(self.stream(0, 1, StreamPosition(), stats), ROWS_IN_A_HANDFUL)
        super().__init__([streamed.sample for streamed in first_samples], maker, stats)
        self.facts = replace(self.facts, content=_fingerprint(source, first_units, settings))

    def stream(self, rank: int, ranks: int, start: StreamPosition, stats: Stats) -> Iterator[StreamedSample]:
        """Yields one rank's samples from `start` on, without end, and adds what it reads to `stats`."""
        return iter(RankStream(self._plan, rank, ranks, start, stats))


def validation_samples(source: Source, maker: HandfulMaker) -> ListedSamples | None:
    """Returns the samples of a validation source's first records, and warns if it has more."""
    blocks = read_blocks(source, MOST_VALIDATED, maker.seq_len, Notes())
    first_block = next(blocks, None)
    samples = _all_samples(first_block.units if first_block else [], maker)
    if next(blocks, None):
        warnings.warn(f"{source.name}: a streamed job validates on its first {MOST_VALIDATED:,} records.", stacklevel=2)
    return samples


def _choose_held_out(size: int, fraction: float) -> list[int]:
    if not fraction:
        return []
    count = min(max(1, round(size * fraction)), size - 1, MOST_VALIDATED)
    return np.random.default_rng(0).permutation(size)[:count].tolist()


def _all_samples(units: list[Unit], maker: HandfulMaker) -> ListedSamples | None:
    stats = Stats()
    samples = []
    leftover: tuple[int, ...] = ()
    unread = iter(units)
    while operator.length_hint(unread):
        handful = maker.take(unread, leftover, stats, packs=False)
        samples += handful.samples
        leftover = handful.leftover
    return ListedSamples(samples, maker, stats) if samples else None


def _fingerprint(source: Source, first_units: Sequence[Unit], settings: DataSettings) -> str:
    """Identifies a stream with no pass over it. Checkpoints keep the result, so what goes into it must not change."""
    contents: list[object] = []
    for unit in first_units[:_UNITS_IN_FINGERPRINT]:
        if isinstance(unit, TextPiece):
            contents.append(unit.text)
        else:
            contents.append(unit.values if source.table is None else without_nulls(unit.values))
    sizes = [files.size_of(file) for file in source.files]
    described = sizes, contents, settings.shuffle_buffer, settings.val_fraction, settings.pack
    return f"{zlib.crc32(ascii(described).encode()):08x}:streamed"
