"""Keeps the buffers that a forward pass changes equal on all ranks.

BatchNorm's statistics are equal already, since batch_norm.py computes them over all ranks. Any other buffer that
changes has to come out equal by itself, as a counter of steps does. One that depends on a rank's samples, as a running
sum of the inputs does, is refused, because no rank has the value that one big batch would give.

With `allow_resplit`, the user accepts that. BatchNorm's statistics are then merged after each update, and the other
buffers follow rank 0.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from optforge.errors import RecipeError
from optforge.parallel.sync.batch_norm import batch_norms
from optforge.parallel.sync.running_statistics import merge_running_statistics, read_running_statistics
from optforge.runtime import private
from optforge.runtime.world import World

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_CHECKED_UPDATES = 3  # Only the first updates that change a buffer are checked, since a check waits for the device.


class _Buffer(NamedTuple):
    """A buffer is known by its place, since its module may replace the tensor."""

    owner: nn.Module
    attribute: str

    @property
    def tensor(self) -> Tensor:
        return getattr(self.owner, self.attribute)


class _Report(NamedTuple):
    """What a rank says about one buffer."""

    had_data: bool
    equals_first_rank: bool


class BufferSync:
    """Watches the model's stored buffers over the data-parallel ranks in `world`.

    An update calls `start`, runs its micro-batches, merges the ranks' `changes`, and passes them to `finish`.

    Attributes:
        had_data: Whether this rank has run samples of its own in this update. The caller sets it.
    """

    def __init__(self, model: nn.Module, world: World, allow_resplit: bool) -> None:
        self.world = world
        self.had_data = False
        self._stored = [_Buffer(owner, attribute) for owner, attribute in private.stored_buffers(model)]
        # On one rank, these three stay empty.
        self._norms_to_merge: list[nn.Module] = []
        self._shared_statistics: set[_Buffer] = set()
        self._others: dict[str, _Buffer] = {}

        if world.size > 1:
            norms: list[nn.Module] = [norm for norm in batch_norms(model).values() if norm.track_running_stats]
            if allow_resplit:
                self._norms_to_merge = norms
            paths = {module: name for name, module in model.named_modules()}
            for buffer in self._stored:
                if buffer.owner not in norms or buffer.attribute not in _STATISTICS:
                    name = f"{paths[buffer.owner]}.{buffer.attribute}".lstrip(".")
                    self._others[name] = buffer
                elif not allow_resplit:
                    self._shared_statistics.add(buffer)
        self._checks_left = dict.fromkeys(self._others, 0 if allow_resplit else _CHECKED_UPDATES)

    def start(self) -> None:
        """Notes the buffers as they are before an update's micro-batches."""
        self.had_data = False
        self._at_start = {
            name: (buffer.tensor, private.version(buffer.tensor)) for name, buffer in self._others.items()
        }
        if self._norms_to_merge:
            self._statistics_at_start = read_running_statistics(self._norms_to_merge)

    def changes(self) -> bytes:
        """Returns one byte for each buffer other than BatchNorm's, which says whether this rank has changed it."""
        changed = []
        for name, buffer in self._others.items():
            old_tensor, old_version = self._at_start[name]
            was_replaced = buffer.tensor is not old_tensor
            # The kernel of a normalization, such as InstanceNorm's, changes its statistics and not their version.
            may_hide_changes = name.endswith(_STATISTICS)
            changed.append(was_replaced or private.version(buffer.tensor) != old_version or may_hide_changes)
        return bytes(changed)

    def finish(self, changed: bytes) -> None:
        """Makes the buffers equal on all ranks. `changed` is the result of `changes`, merged over the ranks."""
        if self._norms_to_merge:
            merge_running_statistics(self._norms_to_merge, self._statistics_at_start, self.world)
        for (name, buffer), was_changed in zip(self._others.items(), changed, strict=True):
            if not was_changed:
                continue
            if self._checks_left[name]:
                self._checks_left[name] -= 1
                self._check_is_equal(name, buffer.tensor)
            self.world.copy_from_first(buffer.tensor)

    def snapshot(self, with_shared_statistics: bool = True) -> Callable[[], None]:
        """Returns a function that puts the buffers back as they are now.

        Args:
            with_shared_statistics: Whether that includes the statistics that BatchNorm computes over all ranks. A rank
                that runs padding has to keep those, since the other ranks' samples have moved them.
        """
        saved = {
            buffer: buffer.tensor.clone()
            for buffer in self._stored
            if with_shared_statistics or buffer not in self._shared_statistics
        }

        def restore() -> None:
            for buffer, value in saved.items():
                buffer.tensor.data.copy_(value)

        return restore

    @contextmanager
    def unchanged(self, with_shared_statistics: bool = True) -> Iterator[None]:
        """Puts the buffers back after the block, as `snapshot` does."""
        restore = self.snapshot(with_shared_statistics)
        try:
            yield
        finally:
            restore()

    def _check_is_equal(self, name: str, buffer: Tensor) -> None:
        on_first_rank = buffer.clone()
        self.world.copy_from_first(on_first_rank)
        is_equal = torch.allclose(on_first_rank.double(), buffer.double(), rtol=1e-4, equal_nan=True)
        reports: list[_Report] = self.world.gather(_Report(self.had_data, is_equal))
        # A rank that had no data has left the buffer as it was, which shows nothing.
        differs = any(report.had_data and not report.equals_first_rank for report in reports)
        if reports[0].had_data and differs:
            raise RecipeError(
                f"The buffer {name} depends on each rank's samples, so no rank has the value of one big batch. Use "
                "one rank, or allow_resplit=true to give all of them rank 0's."
            )
