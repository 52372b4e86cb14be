"""A training job's batches, from where it left off.

The training loop calls `take` for a batch, and `confirm` once that batch has been trained on. Only then does the
position move on, so a step that fails is trained again by the job that resumes. Before a save, `settle` writes the
position into the job's `Progress`.
"""

import copy
import itertools
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

from optforge.data.loader import training_order
from optforge.data.mixing import Mixed, parts_of
from optforge.data.samples import Batch, Samples
from optforge.data.stats import Counts, Stats
from optforge.data.stream.position import StreamPosition, earliest_position
from optforge.data.stream.samples import StreamedSamples
from optforge.data.summary import figures_of, warnings_by_subject
from optforge.jobs.checkpointer import Progress
from optforge.jobs.context import Context
from optforge.runtime.trees import map_tensors

_BATCHES_AHEAD = 16
_BATCHES_AHEAD_WITH_IMAGES = 2  # The pixel values of one batch can take a gigabyte.
_SECONDS_TO_END_READING = 5  # A download may hang, and must not keep the job from ending.


class TrainingBatch(NamedTuple):
    """This rank's share of a batch, and its tokens without padding where those are known."""

    batch: Batch
    real_tokens: float | None


def feed_of(context: Context, samples: Samples, progress: Progress, total: int, closing: ExitStack) -> "Feed":
    """Returns the feed of a training that ends after `total` samples. `closing` ends any thread that it starts."""
    if context.job.data.streaming:
        return StreamFeed(context, samples, progress, closing)
    feed = IndexedFeed(context, samples, progress, total)
    closing.push(feed.end_workers_after_error)
    return feed


class Feed(ABC):
    """The batches of one training. `waits_s` has the seconds for which each call of `take` has waited."""

    def __init__(self, context: Context, samples: Samples, progress: Progress) -> None:
        self.context = context
        self.samples = samples
        self.progress = progress
        self.waits_s: list[float] = []

    def take(self) -> TrainingBatch:
        """Returns the next batch."""
        started = time.perf_counter()
        batch = self._next()
        self.waits_s.append(time.perf_counter() - started)
        return batch

    @abstractmethod
    def confirm(self) -> None:
        """Notes that the last batch has been trained on."""

    @abstractmethod
    def settle(self) -> None:
        """Brings `progress` up to date. Every rank has to call it."""

    @abstractmethod
    def tell(self) -> None:
        """Warns of what has come up in the data since the last call. Every rank has to call it."""

    def end_workers(self) -> None:  # noqa: B027
        """Ends the processes that make the batches. A stream has none."""

    @abstractmethod
    def _next(self) -> TrainingBatch: ...


class IndexedFeed(Feed):
    """Batches of samples that are read by index. The position is `progress.samples_seen`, which the loop keeps."""

    def __init__(self, context: Context, samples: Samples, progress: Progress, total: int) -> None:
        super().__init__(context, samples, progress)
        job = context.job
        if isinstance(samples, Mixed):
            order = samples.order(job.batch_size, total, job.seed, progress.samples_seen)
        else:
            order = training_order(len(samples), job.batch_size, total, job.seed, progress.samples_seen)
        # The loader reads the order ahead of the training, so the tokens are counted from a second copy of it.
        order_to_load, self._order_to_count = itertools.tee(order)
        self._batches = context.batches(samples, order_to_load)
        self._unconfirmed_tokens: Counter[str] = Counter()

    def confirm(self) -> None:
        source_tokens = self.progress.source_tokens
        for name, count in self._unconfirmed_tokens.items():
            source_tokens[name] = source_tokens.get(name, 0) + count

    def settle(self) -> None:
        """Every rank counts the global batch, so `progress` is always up to date."""

    def tell(self) -> None:
        """The data was read, and its warnings were given, before the training began."""

    def end_workers(self) -> None:
        """Lets go of the loader. The garbage collector would close its pipes in any order, and print errors."""
        self._batches = iter(())

    def end_workers_after_error(self, error_class: type[BaseException] | None, *_: object) -> None:
        """After a good training the workers stay until their processor time has been read."""
        if error_class is not None:
            self.end_workers()

    def _next(self) -> TrainingBatch:
        samples = self.samples
        indices = next(self._order_to_count)
        lengths = samples.real_tokens(indices)
        if lengths is None:
            return TrainingBatch(next(self._batches), None)
        if isinstance(samples, Mixed):
            names = list(samples.parts)
            self._unconfirmed_tokens = Counter()
            for index, length in zip(indices, lengths.tolist(), strict=True):
                self._unconfirmed_tokens[names[samples.source_of(index)]] += length
        return TrainingBatch(next(self._batches), float(lengths.sum()) / self.context.mesh.data_group.size)


class _StreamedBatch(NamedTuple):
    """A batch, with the position after it and the real tokens of each source that it has samples of."""

    batch: Batch
    positions: dict[str, StreamPosition]
    tokens: Counter[str]


class StreamFeed(Feed):
    """Batches of a stream, or of a mix of streams.

    A thread reads ahead, which costs the training little: the tokenizer and torch both work without Python's lock.
    """

    def __init__(self, context: Context, samples: Samples, progress: Progress, closing: ExitStack) -> None:
        super().__init__(context, samples, progress)
        assert samples.collator is not None
        self._collator = samples.collator
        self._ranks = context.mesh.data_group
        self._sources = {name: part for name, part in parts_of(samples).items() if isinstance(part, StreamedSamples)}
        self._positions = self._stored_positions()  # A source from which nothing has been trained has none.
        self._unsettled_tokens: Counter[str] = Counter()  # of this rank
        self._stats = {name: Stats() for name in self._sources}
        self._subjects_told = set(self._warnings([part.counts for part in self._sources.values() if part.counts]))

        has_images = any(part.has_images for part in self._sources.values())
        ahead = _BATCHES_AHEAD_WITH_IMAGES if has_images else _BATCHES_AHEAD
        self._ready: queue.Queue[_StreamedBatch | Exception] = queue.Queue(ahead)
        self._stats_lock = threading.Lock()
        self._is_closed = False
        batches = self._read_batches(dict(self._positions), progress.samples_seen)
        thread = threading.Thread(target=self._read_ahead, args=(batches,), name="optforge-data", daemon=True)
        thread.start()
        closing.callback(self._close, thread)

    def confirm(self) -> None:
        self._positions |= self._unconfirmed.positions
        self._unsettled_tokens += self._unconfirmed.tokens

    def settle(self) -> None:
        stored = dict.fromkeys(self._sources) | {name: each.to_stored() for name, each in self._positions.items()}
        by_rank = self._ranks.gather((stored, self._unsettled_tokens))
        self._unsettled_tokens = Counter()
        self.progress.stream_places = [positions for positions, _ in by_rank]
        if isinstance(self.samples, Mixed):
            source_tokens = Counter(self.progress.source_tokens)
            for _, tokens in by_rank:
                source_tokens += tokens
            self.progress.source_tokens = dict(source_tokens)

    def tell(self) -> None:
        with self._stats_lock:
            own_stats = copy.deepcopy(self._stats)
        stats_by_rank = self._ranks.gather(own_stats)
        all_counts = []
        figures = []
        for name, streamed in self._sources.items():
            total = Stats()
            for stats in stats_by_rank:
                total.add(stats[name])
            counts = total.counts(streamed.source.name)
            passes = self._positions[name].epoch + 1 if name in self._positions else 0
            all_counts.append(counts)
            figures.append(figures_of(counts) | {"passes": passes})

        for subject, text in self._warnings(all_counts).items():
            if subject not in self._subjects_told:
                self._subjects_told.add(subject)
                self.context.say(f"Warning: {text}")
        self.context.report(data={"sources": figures})

    def _next(self) -> TrainingBatch:
        ready = self._ready.get()
        if isinstance(ready, Exception):
            raise ready
        self._unconfirmed = ready
        return TrainingBatch(ready.batch, ready.tokens.total())

    def _warnings(self, counts: list[Counts]) -> dict[str, str]:
        job = self.context.job
        return warnings_by_subject(counts, job.seq_len, job.data, self._collator.interface)

    def _stored_positions(self) -> dict[str, StreamPosition]:
        by_rank = self.progress.stream_places
        if not by_rank or list(by_rank[0]) != list(self._sources):
            return {}
        if len(by_rank) == self._ranks.size:
            own = by_rank[self._ranks.rank]
            return {name: StreamPosition.from_stored(stored) for name, stored in own.items() if stored}

        self.context.say(
            f"Warning: The stream was shared out among {len(by_rank)} data rank(s), and now among {self._ranks.size}. "
            "It goes on from the earliest record that was not finished, so a few batches of samples come again."
        )
        positions = {}
        for name in self._sources:
            of_all_ranks = [stored[name] for stored in by_rank]
            if all(of_all_ranks):
                positions[name] = earliest_position(map(StreamPosition.from_stored, of_all_ranks))
        return positions

    def _read_batches(self, starts: dict[str, StreamPosition], samples_seen: int) -> Iterator[_StreamedBatch]:
        job = self.context.job
        rank = self._ranks.rank
        ranks = self._ranks.size
        names = list(self._sources)
        streams = {}
        for name, streamed in self._sources.items():
            streams[name] = streamed.stream(rank, ranks, starts.get(name, StreamPosition()), self._stats[name])
        drawn = self.samples.sources(job.seed, samples_seen) if isinstance(self.samples, Mixed) else itertools.repeat(0)

        while True:
            sources_of_global_batch = list(itertools.islice(drawn, job.batch_size))
            samples = []
            positions = {}
            tokens: Counter[str] = Counter()
            with self._stats_lock:
                for source in sources_of_global_batch[rank::ranks]:
                    name = names[source]
                    sample, positions[name] = next(streams[name])
                    samples.append(sample)
                    tokens[name] += sample.real_tokens
            batch = self._collator(samples, job.seq_len, packed=job.data.pack)
            if self.context.world.device.type == "cuda":
                batch = map_tensors(lambda tensor: tensor.pin_memory(), batch)
            yield _StreamedBatch(batch, positions, tokens)

    def _read_ahead(self, batches: Iterator[_StreamedBatch]) -> None:
        try:
            for batch in batches:
                self._ready.put(batch)
                if self._is_closed:
                    return
        except Exception as error:  # The job meets the error only when it asks for the batch that it has spoilt.
            self._ready.put(error)

    def _close(self, thread: threading.Thread) -> None:
        self._is_closed = True
        with suppress(queue.Empty):
            self._ready.get_nowait()  # The thread may be waiting for room in the queue.
        thread.join(_SECONDS_TO_END_READING)
