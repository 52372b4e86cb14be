"""Finds, checks and reads checkpoints."""

import functools
import os
import warnings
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
from optforge.checkpoint.unpickling import RestrictedReader, unpack
from optforge.errors import RecipeError, first_line
from optforge.parallel.shards import Shard
from optforge.runtime.world import World

MODEL = "model."
_Opened = TypeVar("_Opened")
_NAMED = 3  # of each kind of difference


class Checkpoint:
    """One whose files are as they were written. Every rank of `world` makes it, and checks some of them."""

    def __init__(self, folder: Path, world: World | None = None) -> None:
        world = world or World(torch.device("cpu"), alone=True)
        self.folder = folder
        self.manifest: dict[str, Any] = world.on_first(lambda: on_disk.read_manifest(folder))
        if names := self.manifest.get("runs"):
            raise RecipeError(
                f"{folder} holds several runs. Use optforge.load_runs, or one, as in {folder / names[0]}."
            )
        self.step: int = self.manifest["step"]
        self.base = Base(folder, **self.manifest["base"])
        share = dict(list(self.manifest["files"].items())[world.rank :: world.size])
        world.on_each(lambda: on_disk.check_files(folder, share))

    @functools.cached_property
    def state(self) -> dict[str, Any]:
        return unpack(self.folder / "state.pt")

    def own_state(self, rank: int) -> dict[str, Any]:
        return unpack(self.folder / f"rank{rank}.pt")

    def shapes(self, prefix: str) -> dict[str, tuple[int, ...]]:
        """By key without the prefix. Tied weights have each of their keys."""
        tensors, aliases = self.manifest["tensors"], self.manifest["aliases"]
        keys = [key for key in (*tensors, *aliases) if key.startswith(prefix)]
        return {key.removeprefix(prefix): tuple(tensors[aliases.get(key, key)]["shape"]) for key in keys}

    def dtype(self, key: str) -> torch.dtype:
        return getattr(torch, self.manifest["tensors"][self.manifest["aliases"].get(key, key)]["dtype"])

    def check_fits(self, shapes: Mapping[str, Sequence[int]], prefix: str = MODEL) -> None:
        stored = self.shapes(prefix) | (self.base.shapes if prefix == MODEL else {})
        differences = {
            "Not in the checkpoint": [f"{key} {tuple(shapes[key])}" for key in shapes if key not in stored],
            "Not in this model": [f"{key} {stored[key]}" for key in stored if key not in shapes],
            "Other shapes": [
                f"{key} is {stored[key]} there and {tuple(shape)} here"
                for key, shape in shapes.items()
                if stored.get(key, tuple(shape)) != tuple(shape)
            ],
        }
        more = {kind: f"; and {len(keys) - _NAMED} more" for kind, keys in differences.items() if keys[_NAMED:]}
        lines = [
            f"{kind}: {'; '.join(keys[:_NAMED])}{more.get(kind, '')}." for kind, keys in differences.items() if keys
        ]
        if lines:
            raise RecipeError("\n".join([f"The checkpoint {self.folder} is of another model.", *lines, self.advice()]))

    def advice(self) -> str:
        overrides = self.manifest["notes"].get("model_overrides")
        return f"It was saved with: {' '.join(overrides)}" if overrides else "Build the model that it was saved from."

    def read_into(self, shards: Mapping[str, Shard]) -> None:
        """Each rank reads for itself, and only what overlaps its shards."""
        rounds: list[dict[str, Shard]] = []  # several, if this model keeps apart weights that were stored tied
        for key, shard in shards.items():
            key = self.manifest["aliases"].get(key, key)
            if all(key in each for each in rounds):
                rounds.append({})
            next(each for each in rounds if key not in each)[key] = shard
        try:
            with warnings.catch_warnings(action="ignore"):
                for each in rounds:
                    dcp.load({}, storage_reader=self.reader, planner=ShardLoader(each), no_dist=True)
        except dcp.CheckpointException as error:
            raise DamagedError(first_line(next(iter(error.failures.values()))[0])[:100], self.folder) from None

    def read_full(self, key: str) -> Tensor:
        shape = self.manifest["tensors"][self.manifest["aliases"].get(key, key)]["shape"]
        tensor = torch.empty(shape, dtype=self.dtype(key), device="cpu")
        self.read_into({key: Shard.whole(tensor)})
        return tensor

    @functools.cached_property
    def reader(self) -> RestrictedReader:
        return RestrictedReader(self.folder)


def open_checkpoint(
    path: str | os.PathLike[str], world: World | None = None, tell: Callable[[str], None] = warnings.warn
) -> Checkpoint:
    """The checkpoint at `path`, or the newest intact one in it. `tell` hears of those that are passed over."""
    return newest_intact(path, lambda folder: Checkpoint(folder, world), world, tell)


def open_best(
    path: str | os.PathLike[str], world: World | None = None, tell: Callable[[str], None] = warnings.warn
) -> tuple[Checkpoint, bool]:
    """As `open_checkpoint`, but of a job's folder the one that validated best, if the job kept it. Says whether so."""
    newest = open_checkpoint(path, world, tell)
    if newest.folder == Path(path).expanduser() or "samples_seen" not in newest.manifest["notes"]:
        return newest, False
    best_step = newest.own_state(0)["extra"].get("best_step")
    if best_step in (None, newest.step):
        return newest, best_step is not None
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
    folder = Path(path).expanduser()
    candidates = world.on_first(lambda: candidates_at(folder)) if world else candidates_at(folder)
    for candidate, earlier in zip_longest(candidates, candidates[1:]):
        try:
            return open_one(candidate)
        except DamagedError as error:
            if earlier is None:
                fix = "So are the later ones." if candidates[1:] else "Use an earlier one, or a copy."
                raise DamagedError(f"{error} {fix}") from None
            tell(f"{error} Taking the one before, {earlier.name}.")
    raise RecipeError(f"There is no checkpoint at {folder}. Give a checkpoint's folder, or the save.dir that holds it.")
