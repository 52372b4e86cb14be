"""Keeps the buffers that a forward pass changes equal on all ranks."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from optforge.runtime import private
from optforge.runtime.world import World

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class BufferSync:
    """BatchNorm ends an update as if one process had run the pieces, rank by rank. Other buffers follow rank 0."""

    def __init__(self, model: nn.Module, world: World) -> None:
        self.world = world
        several = world.size > 1
        modules = dict(model.named_modules()) if several else {}
        self._norms: list[Any] = [m for m in modules.values() if isinstance(m, _BATCH_NORMS) and m.track_running_stats]
        self._stored = private.stored_buffers(model)
        paths = {module: name for name, module in modules.items()}
        self._others = {
            f"{paths[owner]}.{name}".lstrip("."): (owner, name)
            for owner, name in self._stored
            if several and not (owner in self._norms and name in _STATISTICS)
        }
        self._warned = False

    def start(self) -> None:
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
            if was_changed:
                buffer = getattr(*slot)
                own = None if self._warned else buffer.clone()
                self.world.copy_from_first(buffer)
                if own is not None and not torch.equal(own, buffer):
                    self._warned = True
                    warnings.warn(f"The buffer {name} depends on each rank's batch; all take rank 0's.", stacklevel=2)

    def snapshot(self) -> Callable[[], None]:
        """Returns what puts the buffers back as they are now."""
        saved = [getattr(*slot).clone() for slot in self._stored]

        def restore() -> None:
            for slot, value in zip(self._stored, saved, strict=True):
                getattr(*slot).data.copy_(value)

        return restore

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        restore = self.snapshot()
        try:
            yield
        finally:
            restore()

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
