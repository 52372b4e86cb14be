"""One checkpoint for several runs: a folder with a checkpoint of each, which appears complete or not at all."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optforge.checkpoint import folder as on_disk
from optforge.checkpoint.reader import Checkpoint, newest_intact
from optforge.checkpoint.saving import Saver
from optforge.checkpoint.writer import as_stop
from optforge.errors import RecipeError
from optforge.runtime.world import World


def save_together(savers: Mapping[str, Saver], path: str | os.PathLike[str], extra: Any) -> None:
    """Writes each run into a subfolder of its name. `extra` is stored with the first run. Every rank calls it."""
    _check_names(savers)
    world = _world_of(savers)
    folder = world.broadcast(Path(path).expanduser().resolve())
    draft = on_disk.draft_of(folder)
    step = max(saver.updater.steps for saver in savers.values())
    manifest = {"step": step, "runs": list(savers), "files": {}}

    world.on_first(as_stop(folder)(lambda: on_disk.prepare(folder)))
    try:
        for index, (name, saver) in enumerate(savers.items()):
            saver.save(draft / name, extra if index == 0 else None, background=False)
        world.on_first(as_stop(folder)(lambda: on_disk.publish(folder, manifest)))
    except Exception:
        shutil.rmtree(draft, ignore_errors=True)
        raise


def load_together(savers: Mapping[str, Saver], path: str | os.PathLike[str]) -> Any:
    """Loads what `save_together` wrote, or the newest intact checkpoint in a folder of them. Returns its `extra`."""
    _check_names(savers)
    world = _world_of(savers)

    def open_all(folder: Path) -> dict[str, Checkpoint]:
        names = world.on_first(lambda: on_disk.read_manifest(folder)).get("runs")
        if names is None:
            raise RecipeError(f"{folder} is the checkpoint of one run. Use run.load.")
        if set(names) != set(savers):
            raise RecipeError(f"{folder} has the runs {', '.join(names)}, not {', '.join(savers)}. Pass those names.")
        return {name: Checkpoint(folder / name, world) for name in names}

    for saver in savers.values():
        saver.start_loading()
    checkpoints = newest_intact(path, open_all, world)
    # Every checkpoint is checked before any is loaded, so a refusal leaves all runs as they were.
    loads = [savers[name].checked(checkpoint) for name, checkpoint in checkpoints.items()]
    extras = [load() for load in loads]
    return extras[0]


def _check_names(savers: Mapping[str, Saver]) -> None:
    for name in savers:
        if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]*", name)):
            raise RecipeError(f"The name {name!r} becomes a folder's. Use letters, digits, _ and -.")


def _world_of(savers: Mapping[str, Saver]) -> World:
    return next(iter(savers.values())).world
