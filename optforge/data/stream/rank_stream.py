"""One rank's samples of a stream, without end."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from optforge.data.notes import Notes
from optforge.data.read.position import START
from optforge.data.read.source import Source, Unit
from optforge.data.samples import Sample
from optforge.data.stats import Stats
from optforge.data.stream.blocks import read_blocks
from optforge.data.stream.handfuls import HandfulMaker
from optforge.data.stream.position import StreamPosition
from optforge.errors import RecipeError


class StreamedSample(NamedTuple):
    """A sample, and the position from which the stream goes on after it."""

    sample: Sample
    position_after: StreamPosition


class _DealtUnit(NamedTuple):
    unit: Unit
    position: StreamPosition  # at which a handful would start with this unit


@dataclass(frozen=True)
class StreamPlan:
    """What all ranks have in common, and what decides the order of a stream.

    Attributes:
        source: What is read.
        maker: What makes samples of its units.
        block_size: The number of units that are shuffled together.
        seed: The seed of the shuffles.
        held_out: The indices of the first block's units that are kept for validation.
        packs: Whether records are packed into rows.
    """

    source: Source
    maker: HandfulMaker
    block_size: int
    seed: int
    held_out: frozenset[int]
    packs: bool

    def order_of_block(self, size: int, epoch: int, block: int) -> list[int]:
        """Returns the indices of a block's units in the order in which they are dealt."""
        shuffled = np.random.default_rng([self.seed, epoch, block]).permutation(size).tolist()
        if block == 0:
            return [index for index in shuffled if index not in self.held_out]
        return shuffled


class RankStream:
    """The samples of one of `ranks` ranks, from `start` on. What it reads is added to `stats`."""

    def __init__(self, plan: StreamPlan, rank: int, ranks: int, start: StreamPosition, stats: Stats) -> None:
        self._plan = plan
        self._rank = rank
        self._ranks = ranks
        self._start = start
        self._stats = stats

    def __iter__(self) -> Iterator[StreamedSample]:
        plan = self._plan
        self._dealt = self._deal()
        self._upcoming = next(self._dealt)  # One unit is read ahead, since its position is that of the next handful.
        leftover = self._start.leftover
        already_taken = self._start.taken
        epoch = self._start.epoch
        while True:
            position = self._upcoming.position._replace(leftover=leftover)
            # With fewer units than ranks, a rank may wait several epochs for one. After that it has seen enough.
            units = self._units_until(last_epoch=epoch + self._ranks + 1)
            handful = plan.maker.take(units, leftover, self._stats, plan.packs)
            if not handful.samples and handful.leftover in ((), leftover):
                raise RecipeError(f"No record of {plan.source.name} has anything to learn. See task=inspect.")

            for taken, sample in enumerate(handful.samples, 1):
                if taken > already_taken:
                    yield StreamedSample(sample, position._replace(taken=taken))
            leftover = handful.leftover
            already_taken = 0
            epoch = self._upcoming.position.epoch

    def _units_until(self, last_epoch: int) -> Iterator[Unit]:
        while self._upcoming.position.epoch <= last_epoch:
            unit = self._upcoming.unit
            self._upcoming = next(self._dealt)
            yield unit

    def _deal(self) -> Iterator[_DealtUnit]:
        """Yields this rank's units. The dealing goes on through blocks and epochs, so all ranks get as many."""
        plan = self._plan
        block_start = self._start.block_start
        first_block = self._start.block
        first_unit = self._start.unit
        dealt_before = self._start.dealt_before
        # Every rank reads every record, so only the first counts what the readers find.
        reader_notes = self._stats.notes if self._rank == 0 else Notes()

        for epoch in itertools.count(self._start.epoch):
            number = first_block
            for block in read_blocks(plan.source, plan.block_size, plan.maker.seq_len, reader_notes, block_start):
                order = plan.order_of_block(len(block.units), epoch, number)
                units_to_own_turn = (self._rank - dealt_before - first_unit) % self._ranks
                for index in range(first_unit + units_to_own_turn, len(order), self._ranks):
                    position = StreamPosition(epoch, number, block.start, dealt_before, unit=index)
                    yield _DealtUnit(block.units[order[index]], position)
                block.units.clear()  # Only one block is in memory at a time.
                dealt_before += len(order)
                first_unit = 0
                number += 1
            if number == 0:
                raise RecipeError(f"{plan.source.name} has no records. Give a file with data in it.")
            block_start = START
            first_block = 0
