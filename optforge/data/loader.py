"""Global batches that follow from the seed alone, and each rank's share of them."""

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
    """Samples `start` to `total`, shuffled for each epoch. Batches run on across epochs, so only the last is short."""
    batch: list[int] = []
    for epoch in range(start // size, -(-total // size)):
        order = np.arange(size, dtype=np.min_scalar_type(size))
        np.random.default_rng([seed, epoch]).shuffle(order)
        for index in order[max(0, start - epoch * size) : total - epoch * size]:
            batch.append(int(index))
            if len(batch) == batch_size:
                yield batch
                batch = []
    if batch:
        yield batch


def validation_order(size: int, batch_size: int, batches: int | None) -> list[range]:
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
    """A rank with no share of a short batch gets (None, None). No sample is dropped or repeated."""
    shares = (list(batch[-(-len(batch) * rank // ranks) : -(-len(batch) * (rank + 1) // ranks)]) for batch in order)
    options: dict[str, Any] = {
        "batch_size": None,
        "sampler": shares,
        "collate_fn": _unchanged,
        "pin_memory": pin,
        "generator": torch.Generator(),  # or it would draw from the generator that dropout uses
    }
    batches = _Batches(samples)
    return _from_workers(batches, workers, options) if workers else iter(DataLoader(batches, **options))


def _from_workers(batches: Dataset[Batch], workers: int, options: dict[str, Any]) -> Iterator[Batch]:
    """torchrun, SLURM and Ctrl-C signal the workers too, and the job still needs batches to reach the step it saves.

    So they never take these signals. torch would end them with SIGTERM, and a pipe does that instead.
    """
    reader, writer = multiprocessing.Pipe(duplex=False)
    loader = DataLoader(
        batches,
        num_workers=workers,
        multiprocessing_context="fork",  # a user's dataset need not be picklable
        worker_init_fn=lambda _: _exit_when_told(reader, writer),
        **options,
    )
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})  # a fork inherits it
    try:
        iterator = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    # Unlike atexit, this runs in a forked rank too, and before multiprocessing waits for its children.
    Finalize(iterator, _tell_to_exit, (reader, writer), exitpriority=0)
    return iterator


def _exit_when_told(reader: Connection, writer: Connection) -> None:
    def wait() -> None:
        reader.poll(None)
        os._exit(0)

    writer.close()  # so that the death of the rank tells them too
    threading.Thread(target=wait, daemon=True).start()


def _tell_to_exit(reader: Connection, writer: Connection) -> None:
    with reader, writer:
        writer.send_bytes(b"")


class _Batches(Dataset[Batch]):
    def __init__(self, samples: Samples) -> None:
        self.samples = samples

    def __getitem__(self, indices: Sequence[int]) -> Batch:
        return self.samples.batch(indices) if indices else (None, None)


def _unchanged(batch: Any) -> Any:
    return batch
