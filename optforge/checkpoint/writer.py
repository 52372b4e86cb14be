"""Writes a checkpoint from all ranks, each its own part, in the background if asked."""

import shutil
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from optforge.checkpoint import folder as on_disk
from optforge.checkpoint.planners import ShardSaver
from optforge.errors import TrainingStoppedError
from optforge.parallel.shards import Shard
from optforge.runtime.world import World


@dataclass(frozen=True)
class Contents:
    shards: dict[str, Shard]
    files: dict[str, bytes]  # that this rank writes beside them
    facts: dict[str, Any]  # for the manifest


class Writer:
    def __init__(self, world: World) -> None:
        self.world = world
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def write(self, folder: Path, contents: Contents, background: bool, then: Callable[[], None] | None = None) -> None:
        """`then` runs on the first rank once the checkpoint is there."""
        self.wait()
        shards, tensors, total = self._share_out(contents.shards)
        self.world.on_first(lambda: _prepare(folder, total))
        if background:
            shards = {key: replace(shard, values=shard.values.to("cpu", copy=True)) for key, shard in shards.items()}
        contents = Contents(shards, contents.files, {**contents.facts, "ranks": self.world.size, "tensors": tensors})
        world = self.world.for_background()
        warnings.filterwarnings("ignore", "torch.distributed is disabled")

        if not background:
            _write(world, folder, contents, then)
            return

        def work() -> None:
            try:
                _write(world, folder, contents, then)
            except BaseException as error:
                self._error = error

        self._thread = threading.Thread(target=work, name="optforge-checkpoint")
        self._thread.start()

    def wait(self) -> None:
        """Until the save in progress is on disk. Raises what went wrong in it."""
        if self._thread is not None:
            self._thread.join()
        self._thread, error, self._error = None, self._error, None
        if error is not None:
            raise error

    def _share_out(self, shards: dict[str, Shard]) -> tuple[dict[str, Shard], dict[str, Any], int]:
        """This rank's part, so that what several hold is written once; the whole tensors' shapes; and their bytes."""
        held = {key: (s.boxes, s.values.nbytes, list(s.shape), str(s.values.dtype)[6:]) for key, s in shards.items()}
        holders, tensors = defaultdict(list), {}
        for rank, theirs in enumerate(self.world.gather(held)):
            for key, (boxes, size, shape, dtype) in theirs.items():
                if size or key not in tensors:
                    tensors[key] = {"shape": shape, "dtype": dtype}
                holders[size, key, boxes].append(rank)
        loads, own = [0] * self.world.size, {}
        for (size, key, _), ranks in sorted(holders.items(), reverse=True):
            writer = min(ranks, key=loads.__getitem__)
            loads[writer] += size
            if writer == self.world.rank and size:
                own[key] = shards[key]
        return own, tensors, sum(loads)


def _prepare(folder: Path, needed: int) -> None:
    with as_stop(folder):
        on_disk.prepare(folder)
        free = shutil.disk_usage(folder.parent).free
        if free < needed:
            on_disk.draft_of(folder).rmdir()
            raise OSError(0, f"The disk is full: it needs {needed / 2**20:,.1f} MiB, and {free / 2**20:,.1f} are free")


def _write(world: World, folder: Path, contents: Contents, then: Callable[[], None] | None) -> None:
    draft = on_disk.draft_of(folder)

    def own_files() -> dict[str, Any]:
        with as_stop(folder):
            for name, content in contents.files.items():
                on_disk.write_durably(draft / name, content)
            names = [*contents.files, *(file.name for file in draft.glob(f"__{world.rank}_*.distcp"))]
            names += [] if world.rank else [".metadata"]
            return {name: on_disk.fingerprint(draft / name) for name in names}

    def publish() -> None:
        with as_stop(folder):
            if absent := [name for name in files if not (draft / name).exists()]:
                raise OSError(0, f"Rank 0 cannot see {absent[0]}, so the folder is not shared by all the machines")
            on_disk.publish(folder, {**contents.facts, "files": files})
            if then:
                then()

    try:
        with as_stop(folder):
            writer = dcp.FileSystemWriter(draft, per_thread_copy_ahead=0)
            planner, alone = ShardSaver(contents.shards), world.size == 1
            dcp.save({}, storage_writer=writer, planner=planner, process_group=world.control, no_dist=alone)
        files = {name: mark for marks in world.on_each(own_files) for name, mark in marks.items()}
        world.on_first(publish)
    except TrainingStoppedError:
        shutil.rmtree(draft, ignore_errors=True)
        raise


@contextmanager
def as_stop(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, dcp.CheckpointException) as error:
        cause: Any = error if isinstance(error, OSError) else next(iter(error.failures.values()))[0]
        while not isinstance(cause, OSError) and cause.__context__:  # torch.save hides the system's error in its own
            cause = cause.__context__
        raise TrainingStoppedError(
            f"The checkpoint {folder} cannot be written: {getattr(cause, 'strerror', None) or cause}. "
            "The earlier ones are untouched. Make room, or save to another folder."
        ) from None
