"""Writes a checkpoint from all ranks, each its own part, and in the background if asked.

A shard that several ranks hold is written once. The largest go first, each to that one of its holders which has the
least to write so far. So under DDP on four ranks, each rank writes about a quarter of the tensors.
"""

import shutil
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed.checkpoint as dcp

from optforge.checkpoint import folder as on_disk
from optforge.checkpoint.planners import ShardSaver
from optforge.errors import TrainingStoppedError
from optforge.parallel.shards import Box, Shard
from optforge.runtime.world import World

_MIB = 2**20


@dataclass(frozen=True)
class Contents:
    """What one rank brings to a checkpoint.

    Attributes:
        shards: What it holds of each tensor, by key.
        files: The contents of the files that it writes beside them, by name.
        manifest: The entries for the manifest. The first rank's count.
    """

    shards: dict[str, Shard]
    files: dict[str, bytes]
    manifest: dict[str, Any]


class _ShardIdentity(NamedTuple):
    """It is equal on the ranks that hold the same shard. These sort by size."""

    nbytes: int
    key: str
    boxes: tuple[Box, ...]


class _Assignment(NamedTuple):
    """The outcome of sharing out the writing.

    Attributes:
        own_shards: The shards that this rank writes.
        tensors: The shape and the dtype of every full tensor, for the manifest.
        total_bytes: What all ranks write together.
    """

    own_shards: dict[str, Shard]
    tensors: dict[str, dict[str, Any]]
    total_bytes: int


class Writer:
    """Writes the checkpoints of the ranks in `world`, one at a time."""

    def __init__(self, world: World) -> None:
        self.world = world
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def write(self, folder: Path, contents: Contents, background: bool, then: Callable[[], None] | None = None) -> None:
        """Writes a checkpoint. All ranks have to call it together.

        Args:
            folder: Where it goes.
            contents: This rank's part.
            background: Whether to return once the shards are copied to the host, and write them in a thread.
            then: Runs on the first rank once the checkpoint is there.
        """
        self.wait()
        assignment = self._assign(contents.shards)
        self.world.on_first(lambda: _prepare(folder, assignment.total_bytes))

        shards = assignment.own_shards
        if background:  # The training goes on changing the originals.
            shards = {key: replace(shard, values=shard.values.to("cpu", copy=True)) for key, shard in shards.items()}
        manifest = {**contents.manifest, "ranks": self.world.size, "tensors": assignment.tensors}
        own_contents = Contents(shards, contents.files, manifest)
        world = self.world.for_background()
        warnings.filterwarnings("ignore", "torch.distributed is disabled")

        def write_in_thread() -> None:
            try:
                _write(world, folder, own_contents, then)
            except BaseException as error:
                self._error = error

        if background:
            self._thread = threading.Thread(target=write_in_thread, name="optforge-checkpoint")
            self._thread.start()
        else:
            _write(world, folder, own_contents, then)

    def wait(self) -> None:
        """Waits until the save in the background is on the disk, and raises whatever went wrong in it."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
        error = self._error
        self._error = None
        if error is not None:
            raise error

    def _assign(self, shards: dict[str, Shard]) -> _Assignment:
        """Shares out the writing as the file's header says. Every rank computes the same assignment."""
        held = {}
        for key, shard in shards.items():
            entry = {"shape": list(shard.shape), "dtype": str(shard.values.dtype).removeprefix("torch.")}
            held[_ShardIdentity(shard.values.nbytes, key, shard.boxes)] = entry

        holders = defaultdict(list)
        tensors = {}
        for rank, held_there in enumerate(self.world.gather(held)):
            for identity, entry in held_there.items():
                holders[identity].append(rank)
                if identity.nbytes or identity.key not in tensors:  # A rank with no values may not know their dtype.
                    tensors[identity.key] = entry

        bytes_by_rank = [0] * self.world.size
        own_shards = {}
        for identity in sorted(holders, reverse=True):
            writer = min(holders[identity], key=lambda rank: bytes_by_rank[rank])
            bytes_by_rank[writer] += identity.nbytes
            if writer == self.world.rank and identity.nbytes:
                own_shards[identity.key] = shards[identity.key]
        return _Assignment(own_shards, tensors, sum(bytes_by_rank))


@contextmanager
def as_stop(folder: Path) -> Iterator[None]:
    """Turns a failure to write the checkpoint at `folder` into a `TrainingStoppedError` that names the cause."""
    try:
        yield
    except (OSError, dcp.CheckpointException) as error:
        cause: BaseException = error
        if isinstance(error, dcp.CheckpointException):
            cause, _traceback = next(iter(error.failures.values()))
        while not isinstance(cause, OSError) and cause.__context__:  # torch.save hides the system's error in its own.
            cause = cause.__context__
        reason = getattr(cause, "strerror", None) or cause
        raise TrainingStoppedError(
            f"The checkpoint {folder} cannot be written: {reason}. "
            "The earlier ones are untouched. Make room, or save to another folder."
        ) from None


def _prepare(folder: Path, needed_bytes: int) -> None:
    with as_stop(folder):
        on_disk.prepare(folder)
        free_bytes = shutil.disk_usage(folder.parent).free
        if free_bytes < needed_bytes:
            on_disk.draft_of(folder).rmdir()
            raise OSError(
                0, f"The disk is full: it needs {needed_bytes / _MIB:,.1f} MiB, and {free_bytes / _MIB:,.1f} are free"
            )


def _write(world: World, folder: Path, contents: Contents, then: Callable[[], None] | None) -> None:
    """Fills the draft from all ranks, and has the first publish it. If any rank fails, all of them raise."""
    draft = on_disk.draft_of(folder)
    try:
        with as_stop(folder):
            dcp.save(
                {},
                storage_writer=dcp.FileSystemWriter(draft, per_thread_copy_ahead=0),
                planner=ShardSaver(contents.shards),
                process_group=world.control,
                no_dist=world.size == 1,
            )
        files = {}
        for their_files in world.on_each(lambda: _finish_own_files(folder, contents, world.rank)):
            files.update(their_files)
        world.on_first(lambda: _publish(folder, {**contents.manifest, "files": files}, then))
    except TrainingStoppedError:
        shutil.rmtree(draft, ignore_errors=True)
        raise


def _finish_own_files(folder: Path, contents: Contents, rank: int) -> dict[str, Any]:
    """Writes this rank's small files, and returns the manifest's entries for all the files that it has written."""
    draft = on_disk.draft_of(folder)
    with as_stop(folder):
        for name, content in contents.files.items():
            on_disk.write_durably(draft / name, content)
        names = [*contents.files, *(file.name for file in draft.glob(f"__{rank}_*.distcp"))]
        if rank == 0:
            names.append(on_disk.DCP_METADATA)
        return {name: on_disk.fingerprint(draft / name) for name in names}


def _publish(folder: Path, manifest: dict[str, Any], then: Callable[[], None] | None) -> None:
    with as_stop(folder):
        for name in manifest["files"]:
            if not (on_disk.draft_of(folder) / name).exists():
                raise OSError(0, f"Rank 0 cannot see {name}, so the folder is not shared by all the machines")
        on_disk.publish(folder, manifest)
        if then:
            then()
