"""Keeps the buffers that a forward pass changes equal on all ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from optforge.errors import RecipeError
from optforge.parallel.sync.batch_norm import batch_norms
from optforge.runtime import private
from optforge.runtime.world import World

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_CHECKED_UPDATES = 3  # of those that change a buffer; a check waits for the device


class BufferSync:
    """BatchNorm's statistics are equal already, since they are over all ranks. Any other buffer has to come out equal.

    Under `allow_resplit`, BatchNorm ends an update as if one process had run the pieces, rank by rank, and the other
    buffers follow rank 0.
    """

    def __init__(self, model: nn.Module, world: World, allow_resplit: bool) -> None:
        self.world = world
        self.had_data = False  # whether this rank has run samples of its own in this update
        several = world.size > 1
        norms = [norm for norm in batch_norms(model).values() if norm.track_running_stats and several]
        self._norms: list[Any] = norms if allow_resplit else []
        self._stored = private.stored_buffers(model)
        self._statistics = [(owner, name) for owner, name in self._stored if owner in norms and name in _STATISTICS]
        paths = {module: name for name, module in model.named_modules()}
        self._others = {
            f"{paths[owner]}.{name}".lstrip("."): (owner, name)
            for owner, name in self._stored
            if several and (owner, name) not in self._statistics
        }
        self._checks_left = dict.fromkeys(self._others, 0 if allow_resplit else _CHECKED_UPDATES)

    def start(self) -> None:
        self.had_data = False
        self._seen = [(getattr(*slot), private.version(getattr(*slot))) for slot in self._others.values()]
        if self._norms:
            self._before = self._read_norms()

    def changes(self) -> bytes:
        """For each other buffer, whether this rank changed it."""
        now = [getattr(*slot) for slot in self._others.values()]
        return bytes(
            new is not old or private.version(new) != version or name.endswith(_STATISTICS)
            for name, new, (old, version) in zip(self._others, now, self._seen, strict=True)
        )

    def finish(self, changed: bytes) -> None:
        if self._norms:
            self._chain_norms()
        for (name, slot), was_changed in zip(self._others.items(), changed, strict=True):
            if was_changed and self._checks_left[name]:
                self._checks_left[name] -= 1
                self._check_is_equal(name, getattr(*slot))
            if was_changed:
                self.world.copy_from_first(getattr(*slot))

    def snapshot(self, with_shared_statistics: bool = True) -> Callable[[], None]:
        """Returns what puts the buffers back as they are now."""
        skipped = () if with_shared_statistics or self._norms else self._statistics
        saved = {slot: getattr(*slot).clone() for slot in self._stored if slot not in skipped}

        def restore() -> None:
            for slot, value in saved.items():
                getattr(*slot).data.copy_(value)

        return restore

    @contextmanager
    def unchanged(self, with_shared_statistics: bool = True) -> Iterator[None]:
        restore = self.snapshot(with_shared_statistics)
        try:
            yield
        finally:
            restore()

    def _check_is_equal(self, name: str, buffer: Tensor) -> None:
        first = buffer.clone()
        self.world.copy_from_first(first)
        is_equal = torch.allclose(first.double(), buffer.double(), rtol=1e-4, equal_nan=True)
        reports = self.world.gather((self.had_data, is_equal))
        if reports[0][0] and any(had_data and not is_equal for had_data, is_equal in reports):
            raise RecipeError(
                f"The buffer {name} depends on each rank's samples, so no rank has the value of one big batch. Use "
                "one rank, or allow_resplit=true to give all of them rank 0's."
            )

    def _read_norms(self) -> tuple[Tensor, Tensor]:
        statistics = torch.cat([part for norm in self._norms for part in (norm.running_mean, norm.running_var)])
        return statistics.double(), torch.stack([norm.num_batches_tracked for norm in self._norms]).double()

    def _chain_norms(self) -> None:
        """A rank's pieces turn x into kept * x + added. Composed in rank order, they give one process's result."""
        (start, counted), (end, counted_now) = self._before, self._read_norms()
        rank, sizes = self.world.rank, [2 * norm.num_features for norm in self._norms]
        batches = counted.new_zeros(self.world.size, len(self._norms))
        batches[rank] = counted_now - counted
        self.world.sum(batches)
        total = counted + batches.sum(0)
        of_start, of_end = [], []
        for index, norm in enumerate(self._norms):
            mine, later, all_ranks = batches[rank, index], batches[rank + 1 :, index].sum(), batches[:, index].sum()
            if norm.momentum is None:  # a cumulative average
                share = (counted_now[index] / total[index]).nan_to_num(0.0)
                replaced = (counted[index] / total[index]).nan_to_num(0.0)
                common = (counted[index] / total[index]).nan_to_num(1.0)
            else:
                kept = 1 - norm.momentum
                share, replaced, common = kept**later, kept ** (later + mine), kept**all_ranks
            of_end.append(share.expand(sizes[index]))
            of_start.append((common / self.world.size - replaced).expand(sizes[index]))
        merged = self.world.sum(torch.cat(of_end) * end + torch.cat(of_start) * start)
        for norm, values, count in zip(self._norms, merged.split(sizes), total, strict=True):
            for name, value in zip(_STATISTICS, (*values.chunk(2), count), strict=True):
                getattr(norm, name).data.copy_(value)
