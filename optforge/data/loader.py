"""Global batches that follow from the seed alone, and each rank's share of them."""

import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.util import Finalize
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from optforge.data.samples import Batch, Samples


def training_order(size: int, batch_size: int, total: int, seed: int, start: int = 0) -> Iterator[list[int]]:
    """Yields the indices of each global batch, for the samples from `start` to `total` of a training.

    The `size` samples of the dataset are shuffled anew for each epoch. A batch runs on into the next epoch, so only the
    very last one is short.
    """
    batch: list[int] = []
    for epoch in range(start // size, math.ceil(total / size)):
        order = np.arange(size, dtype=np.min_scalar_type(size))
        np.random.default_rng([seed, epoch]).shuffle(order)
        before_epoch = epoch * size
        for index in order[max(0, start - before_epoch) : total - before_epoch]:
            batch.append(int(index))
            if len(batch) == batch_size:
                yield batch
                batch = []
    if batch:
        yield batch


def validation_order(size: int, batch_size: int, batches: int | None) -> list[range]:
    """Returns the indices of the first `batches` global batches of a dataset, or of all of them for None."""
    return [range(start, min(start + batch_size, size)) for start in range(0, size, batch_size)][:batches]


def load(
    samples: Samples,
    order: Iterable[Sequence[int]],
    rank: int = 0,
    ranks: int = 1,
    *,
    workers: int = 0,
    pin: bool = False,
) -> Iterator[Batch]:
    """Yields one rank's share of each global batch. No sample is dropped or repeated.

    A rank that has no share of a short batch gets (None, None).

    Args:
        samples: The dataset.
        order: The indices of each global batch.
        rank: This rank's number among those that split the batches.
        ranks: The number of those ranks.
        workers: The number of processes that prefetch. With 0, each batch is made when it is asked for.
        pin: Whether to put the batches in pinned memory.
    """
    options: dict[str, Any] = {
        "batch_size": None,
        "sampler": (_share_of(batch, rank, ranks) for batch in order),
        "collate_fn": _unchanged,
        "pin_memory": pin,
        "generator": torch.Generator(),  # The loader would otherwise draw from the generator that dropout uses.
    }
    batches = _Batches(samples)
    return _from_workers(batches, workers, options) if workers else iter(DataLoader(batches, **options))


def _share_of(batch: Sequence[int], rank: int, ranks: int) -> list[int]:
    start = math.ceil(len(batch) * rank / ranks)
    stop = math.ceil(len(batch) * (rank + 1) / ranks)
    return list(batch[start:stop])


def _from_workers(batches: Dataset[Batch], workers: int, options: dict[str, Any]) -> Iterator[Batch]:
    """Starts workers that do not take SIGINT or SIGTERM.

    torchrun, SLURM and Ctrl-C signal the workers too, but the job still needs batches to reach the step that it saves.
    Since torch would end the workers with SIGTERM, a pipe tells them to exit instead.
    """
    reader, writer = multiprocessing.Pipe(duplex=False)
    loader = DataLoader(
        batches,
        num_workers=workers,
        multiprocessing_context="fork",  # A user's dataset need not be picklable.
        worker_init_fn=lambda _: _exit_when_told(reader, writer),
        **options,
    )
    mask_before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})  # A fork inherits it.
    try:
        iterator = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask_before)
    # Unlike atexit, this runs in a forked rank too, and before multiprocessing waits for its children.
    Finalize(iterator, _tell_to_exit, (reader, writer), exitpriority=0)
    return iterator


def _exit_when_told(reader: Connection, writer: Connection) -> None:
    def wait() -> None:
        reader.poll(None)
        os._exit(0)

    writer.close()  # Then the rank's own death closes the pipe, which tells the workers too.
    threading.Thread(target=wait, daemon=True).start()


def _tell_to_exit(reader: Connection, writer: Connection) -> None:
    with reader, writer:
        writer.send_bytes(b"")


class _Batches(Dataset[Batch]):
    """A torch dataset whose items are whole batches, each under a list of indices."""

    def __init__(self, samples: Samples) -> None:
        self.samples = samples

    def __getitem__(self, indices: Sequence[int]) -> Batch:
        return self.samples.batch(indices) if indices else (None, None)


def _unchanged(batch: Any) -> Any:
    return batch
