"""Finds, checks and reads checkpoints."""

import functools
import os
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from optforge.checkpoint import folder as on_disk
from optforge.checkpoint.base_weights import Base
from optforge.checkpoint.folder import DamagedError, candidates_at, step_name
from optforge.checkpoint.planners import ShardLoader
from optforge.checkpoint.unpickling import RestrictedReader, load_plain_data
from optforge.errors import RecipeError, first_line
from optforge.parallel.shapes import Shape, compare_shapes
from optforge.parallel.shards import Shard
from optforge.runtime.world import World

MODEL = "model."  # The prefix of the keys of the model's tensors.
_DIFFERENCES_NAMED = 3  # A refusal names this many of each kind.

_Opened = TypeVar("_Opened")


class Checkpoint:
    """A checkpoint whose files are as they were written.

    Every rank of `world` has to make it, and each checks some of the files. With no `world`, this process checks all.

    Attributes:
        folder: Its folder.
        manifest: The contents of its checkpoint.json.
        step: The number of updates that had been made.
        base: The model whose frozen weights it leaves out.
    """

    def __init__(self, folder: Path, world: World | None = None) -> None:
        world = world or World(torch.device("cpu"), alone=True)
        self.folder = folder
        self.manifest: dict[str, Any] = world.on_first(lambda: on_disk.read_manifest(folder))
        run_names = self.manifest.get("runs")
        if run_names:
            raise RecipeError(
                f"{folder} holds several runs. Use optforge.load_runs, or one, as in {folder / run_names[0]}."
            )
        self.step: int = self.manifest["step"]
        self.base = Base(folder, **self.manifest["base"])

        files = list(self.manifest["files"].items())
        own_files = dict(files[world.rank :: world.size])
        world.on_each(lambda: on_disk.check_files(folder, own_files))

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        """The state that is the same for all ranks, and is not stored in shards."""
        return load_plain_data(self.folder / on_disk.STATE_FILE)

    @functools.cached_property
    def reader(self) -> RestrictedReader:
        """DCP's reader of the shards. Making it checks their index."""
        return RestrictedReader(self.folder)

    def own_state(self, rank: int) -> dict[str, Any]:
        """Returns what that rank has stored for itself, under "extra", "random" and "backend"."""
        return load_plain_data(self.folder / on_disk.rank_file(rank))

    def shapes(self, prefix: str) -> dict[str, Shape]:
        """Returns the shapes of the tensors whose keys have that prefix, by the rest of each of their keys."""
        keys = [*self.manifest["tensors"], *self.manifest["aliases"]]
        return {key.removeprefix(prefix): tuple(self._entry(key)["shape"]) for key in keys if key.startswith(prefix)}

    def dtype(self, key: str) -> torch.dtype:
        """Returns the dtype that a tensor is stored in."""
        return getattr(torch, self._entry(key)["dtype"])

    def check_fits(self, shapes: Mapping[str, Sequence[int]], prefix: str = MODEL) -> None:
        """Refuses unless the tensors with that prefix have exactly these keys and shapes."""
        stored = self.shapes(prefix)
        if prefix == MODEL:
            stored |= self.base.shapes
        differences = compare_shapes(stored, shapes)
        problems = {
            "Not in the checkpoint": [f"{key} {tuple(shapes[key])}" for key in differences.missing],
            "Not in this model": [f"{key} {stored[key]}" for key in differences.unexpected],
            "Other shapes": [
                f"{each.key} is {each.stored} there and {each.in_model} here" for each in differences.mismatched
            ],
        }
        lines = [f"{kind}: {_first_few(items)}." for kind, items in problems.items() if items]
        if lines:
            raise RecipeError("\n".join([f"The checkpoint {self.folder} is of another model.", *lines, self.advice()]))

    def advice(self) -> str:
        """Returns a sentence on how to build the model that this checkpoint fits."""
        overrides = self.manifest["notes"].get("model_overrides")
        return f"It was saved with: {' '.join(overrides)}" if overrides else "Build the model that it was saved from."

    def read_into(self, shards: Mapping[str, Shard]) -> None:
        """Fills the shards, which are by key. Each rank reads for itself, and only what overlaps its shards."""
        # One load takes each stored key once. It takes several if this model keeps apart weights that were stored tied.
        loads: list[dict[str, Shard]] = []
        times_wanted: Counter[str] = Counter()
        for key, shard in shards.items():
            stored_key = self._stored_key(key)
            if times_wanted[stored_key] == len(loads):
                loads.append({})
            loads[times_wanted[stored_key]][stored_key] = shard
            times_wanted[stored_key] += 1

        try:
            with warnings.catch_warnings(action="ignore"):
                for load in loads:
                    dcp.load({}, storage_reader=self.reader, planner=ShardLoader(load), no_dist=True)
        except dcp.CheckpointException as error:
            cause, _traceback = next(iter(error.failures.values()))
            raise DamagedError(first_line(cause)[:100], self.folder) from None

    def read_full(self, key: str) -> Tensor:
        """Reads one full tensor to the host."""
        tensor = torch.empty(self._entry(key)["shape"], dtype=self.dtype(key), device="cpu")
        self.read_into({key: Shard.full(tensor)})
        return tensor

    def _stored_key(self, key: str) -> str:
        """A tied tensor is stored once, under its first key."""
        return self.manifest["aliases"].get(key, key)

    def _entry(self, key: str) -> dict[str, Any]:
        return self.manifest["tensors"][self._stored_key(key)]


def open_checkpoint(
    path: str | os.PathLike[str], world: World | None = None, tell: Callable[[str], None] = warnings.warn
) -> Checkpoint:
    """Opens the checkpoint at `path`, or the newest intact one in it. `tell` hears of those that are passed over."""
    return newest_intact(path, lambda folder: Checkpoint(folder, world), world, tell)


def open_best(
    path: str | os.PathLike[str], world: World | None = None, tell: Callable[[str], None] = warnings.warn
) -> tuple[Checkpoint, bool]:
    """Opens a checkpoint as `open_checkpoint` does, but in a job's folder prefers the one that validated best.

    It also returns whether the checkpoint is known to be the best.
    """
    newest = open_checkpoint(path, world, tell)
    was_named_itself = newest.folder == Path(path).expanduser()
    is_of_a_job = "samples_seen" in newest.manifest["notes"]
    if was_named_itself or not is_of_a_job:
        return newest, False

    best_step = newest.own_state(0)["extra"].get("best_step")
    if best_step is None:
        return newest, False
    if best_step == newest.step:
        return newest, True
    try:
        return Checkpoint(newest.folder.with_name(step_name(best_step)), world), True
    except DamagedError as error:
        raise DamagedError(f"{error} It was the best one. To take the last, give {newest.folder} itself.") from None


def newest_intact(
    path: str | os.PathLike[str],
    open_one: Callable[[Path], _Opened],
    world: World | None,
    tell: Callable[[str], None] = warnings.warn,
) -> _Opened:
    """Calls `open_one` on the checkpoints at `path`, the newest first, until it raises no `DamagedError`."""
    folder = Path(path).expanduser()
    candidates = world.on_first(lambda: candidates_at(folder)) if world else candidates_at(folder)
    for candidate, earlier in zip_longest(candidates, candidates[1:]):
        try:
            return open_one(candidate)
        except DamagedError as error:
            if earlier is None:
                fix = "So are the later ones." if len(candidates) > 1 else "Use an earlier one, or a copy."
                raise DamagedError(f"{error} {fix}") from None
            tell(f"{error} Taking the one before, {earlier.name}.")
    raise RecipeError(f"There is no checkpoint at {folder}. Give a checkpoint's folder, or the save.dir that holds it.")


def _first_few(items: list[str]) -> str:
    text = "; ".join(items[:_DIFFERENCES_NAMED])
    if len(items) > _DIFFERENCES_NAMED:
        text += f"; and {len(items) - _DIFFERENCES_NAMED} more"
    return text
