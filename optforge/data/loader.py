"""Global batches that follow from the seed alone, and each rank's share of them."""

import multiprocessing
import signal
from collections.abc import Iterable, Iterator, Sequence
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
    can_fork = workers and "fork" in multiprocessing.get_all_start_methods()
    return iter(
        DataLoader(
            _Batches(samples),
            batch_size=None,
            sampler=shares,
            collate_fn=_unchanged,
            num_workers=workers,
            multiprocessing_context="fork" if can_fork else None,  # a user's dataset need not be picklable
            worker_init_fn=_outlast_ctrl_c,
            pin_memory=pin,
            generator=torch.Generator(),  # or it would draw from the generator that dropout uses
        )
    )


class _Batches(Dataset[Batch]):
    def __init__(self, samples: Samples) -> None:
        self.samples = samples

    def __getitem__(self, indices: Sequence[int]) -> Batch:
        return self.samples.batch(indices) if indices else (None, None)


def _outlast_ctrl_c(_: int) -> None:
    """The job still needs a batch or two, to reach the step at which it saves."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _unchanged(batch: Any) -> Any:
    return batch
