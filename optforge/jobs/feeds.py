"""A training job's batches from where it left off, with what each source has given."""

import copy
import itertools
import queue
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from optforge.data.loader import training_order
from optforge.data.mixing import Mixed
from optforge.data.samples import Batch, Counts, Samples, rows_batch
from optforge.data.streaming import Streamed, StreamStats, counts_of, earliest_place
from optforge.data.summary import figures_of, notes_told
from optforge.jobs.checkpointer import Progress
from optforge.jobs.context import Context
from optforge.runtime.trees import map_tensors

_BATCHES_AHEAD = 16


class TrainingBatch(NamedTuple):
    batch: Batch
    real_tokens: float | None  # for each rank


def parts_of(samples: Samples) -> dict[str, Samples]:
    return samples.parts if isinstance(samples, Mixed) else {"": samples}


def feed_of(context: Context, samples: Samples, progress: Progress, total: int, closing: ExitStack) -> "Feed":
    if context.job.data.streaming:
        return StreamFeed(context, samples, progress, closing)
    return Feed(context, samples, progress, total)


class Feed:
    """Of samples that were tokenized beforehand."""

    def __init__(self, context: Context, samples: Samples, progress: Progress, total: int) -> None:
        self.context, self.samples, self.progress, job = context, samples, progress, context.job
        settings = job.batch_size, total, job.seed, progress.samples_seen
        order = samples.order(*settings) if isinstance(samples, Mixed) else training_order(len(samples), *settings)
        order, self._counted = itertools.tee(order)
        self._batches = context.batches(samples, order)
        self.waits_s: list[float] = []

    def take(self) -> TrainingBatch:
        started = time.perf_counter()
        fed = self._next()
        self.waits_s.append(time.perf_counter() - started)
        return fed

    def confirm(self) -> None:
        """The last batch has been trained on. A checkpoint's position moves only now, since a step may fail."""
        tokens = self.progress.source_tokens
        for name, count in self._unconfirmed_tokens.items():
            tokens[name] = tokens.get(name, 0) + count

    def settle(self) -> None:
        """Brings `progress` up to date. Every rank calls it."""

    def tell(self) -> None:
        """What has come up in the data since the last call. Every rank calls it."""

    def _next(self) -> TrainingBatch:
        indices, samples = next(self._counted), self.samples
        real = samples.real_tokens(indices)
        self._unconfirmed_tokens: Counter[str] = Counter()
        if isinstance(samples, Mixed) and real is not None:
            for index, count in zip(indices, real.tolist(), strict=True):
                self._unconfirmed_tokens[list(samples.parts)[samples.source_of(index)]] += count
        return TrainingBatch(
            next(self._batches), None if real is None else float(real.sum()) / self.context.mesh.data_group.size
        )


class StreamFeed(Feed):
    """A thread reads ahead. The tokenizer and torch both work without Python's lock."""

    def __init__(self, context: Context, samples: Samples, progress: Progress, closing: ExitStack) -> None:
        self.context, self.samples, self.progress, self.waits_s = context, samples, progress, []
        self.ranks, parts = context.mesh.data_group, parts_of(samples)
        self.parts = {name: part for name, part in parts.items() if isinstance(part, Streamed)}
        self._interface = next(iter(self.parts.values())).tokenizing.interface
        self._places = self._stored_places()
        self._tallies = {name: StreamStats() for name in parts}
        self._tokens: Counter[str] = Counter()  # of this rank, and not yet in `progress`
        self._told = {subject for subject, _ in self._subjects([part.counts for part in parts.values() if part.counts])}
        self._ready: queue.Queue[Any] = queue.Queue(_BATCHES_AHEAD)
        self._reading, self._closed = threading.Lock(), False
        thread = threading.Thread(target=self._read, args=(progress.samples_seen,), name="optforge-data", daemon=True)
        thread.start()
        closing.callback(self._close, thread)

    def confirm(self) -> None:
        self._places = self._places | self._unconfirmed_places
        self._tokens += self._unconfirmed_tokens

    def settle(self) -> None:
        by_rank = self.ranks.gather((self._places, self._tokens))
        self.progress.stream_places = [places for places, _ in by_rank]
        if isinstance(self.samples, Mixed):
            self.progress.source_tokens = dict(
                sum((tokens for _, tokens in by_rank), Counter(self.progress.source_tokens))
            )
        self._tokens = Counter()

    def tell(self) -> None:
        with self._reading:
            own = copy.deepcopy(self._tallies)
        by_rank = self.ranks.gather(own)
        counts = [counts_of(part.source.name, [each[name] for each in by_rank]) for name, part in self.parts.items()]
        for subject, text in self._subjects(counts):
            if subject not in self._told:
                self._told.add(subject)
                self.context.say(f"Warning: {text}")
        passes = [self._places[name]["epoch"] + 1 if self._places[name] else 0 for name in self.parts]
        self.context.report(
            data={"sources": [figures_of(c) | {"passes": n} for c, n in zip(counts, passes, strict=True)]}
        )

    def _subjects(self, counts: list[Counts]) -> list[tuple[str, str]]:
        job = self.context.job
        return notes_told(counts, job.seq_len, job.data, self._interface)

    def _next(self) -> TrainingBatch:
        if isinstance(item := self._ready.get(), Exception):
            raise item
        batch, self._unconfirmed_places, self._unconfirmed_tokens = item
        return TrainingBatch(batch, self._unconfirmed_tokens.total())

    def _stored_places(self) -> dict[str, Any]:
        stored, names = self.progress.stream_places, list(self.parts)
        if not stored or list(stored[0]) != names:
            return dict.fromkeys(names)
        if len(stored) == self.ranks.size:
            return stored[self.ranks.rank]
        self.context.say(
            f"Warning: The stream was shared out among {len(stored)} data rank(s), and now among {self.ranks.size}. It "
            "goes on from the earliest record that was not finished, so a few batches of samples come again."
        )
        places = {name: [each[name] for each in stored] for name in names}
        return {name: earliest_place(each) if all(each) else None for name, each in places.items()}

    def _read(self, start: int) -> None:
        try:
            for item in self._batches_from(start):
                self._ready.put(item)
                if self._closed:
                    return
        except Exception as error:  # the job meets it with the batch that it spoils
            self._ready.put(error)

    def _batches_from(self, start: int) -> Iterator[Any]:
        job, rank, ranks, names = self.context.job, self.ranks.rank, self.ranks.size, list(self.parts)
        streams = [part.stream(rank, ranks, self._places[n]).rows(self._tallies[n]) for n, part in self.parts.items()]
        sources = self.samples.sources(job.seed, start) if isinstance(self.samples, Mixed) else itertools.repeat(0)
        while True:
            drawn = list(itertools.islice(sources, job.batch_size))[rank::ranks]
            with self._reading:
                taken = [(names[source], *next(streams[source])) for source in drawn]
            batch = rows_batch([row for _, row, _ in taken], self._interface, job.seq_len, positions=job.data.pack)
            if self.context.world.device.type == "cuda":
                batch = map_tensors(lambda tensor: tensor.pin_memory(), batch)
            tokens = sum((Counter({name: row.real}) for name, row, _ in taken), Counter[str]())
            yield batch, {name: place for name, _, place in taken}, tokens

    def _close(self, thread: threading.Thread) -> None:
        self._closed = True
        with suppress(queue.Empty):
            self._ready.get_nowait()
        thread.join(5)  # a download may hang
