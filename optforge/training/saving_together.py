"""One checkpoint for several runs: a folder with a checkpoint of each, which appears whole or not at all."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from optforge.checkpoint import folder as on_disk
from optforge.checkpoint.reader import Checkpoint, newest_intact
from optforge.checkpoint.writer import as_stop
from optforge.errors import RecipeError
from optforge.runtime.world import World
from optforge.training.run import Run, saver_of


def save_runs(runs: Mapping[str, Run], dir: str | os.PathLike[str], extra: Any = None) -> None:
    """Write the runs, by name, as one checkpoint. Every rank calls it."""
    world = _world_of(runs)
    folder = world.broadcast(Path(dir).expanduser().resolve())
    draft, facts = on_disk.draft_of(folder), {"step": max(run.steps for run in runs.values()), "runs": list(runs)}
    world.on_first(as_stop(folder)(lambda: on_disk.prepare(folder)))
    try:
        for number, (name, run) in enumerate(runs.items()):
            run.save(draft / name, None if number else extra)
        world.on_first(as_stop(folder)(lambda: on_disk.publish(folder, facts | {"files": {}})))
    except Exception:
        shutil.rmtree(draft, ignore_errors=True)
        raise


def load_runs(runs: Mapping[str, Run], dir: str | os.PathLike[str]) -> Any:
    """Continue the runs from what `save_runs` wrote, or from the newest intact one in a folder. Returns its `extra`."""
    world = _world_of(runs)

    def open_all(folder: Path) -> dict[str, Checkpoint]:
        names = world.on_first(lambda: on_disk.read_manifest(folder)).get("runs")
        if names is None:
            raise RecipeError(f"{folder} is the checkpoint of one run. Use run.load.")
        if set(names) != set(runs):
            raise RecipeError(f"{folder} has the runs {', '.join(names)}, not {', '.join(runs)}. Pass those names.")
        return {name: Checkpoint(folder / name, world) for name in names}

    for run in runs.values():
        saver_of(run).start_loading()
    loads = [saver_of(runs[name]).checked(each) for name, each in newest_intact(dir, open_all, world).items()]
    extras = [load() for load in loads]
    return extras[0]


def _world_of(runs: Any) -> World:
    if not isinstance(runs, Mapping) or not runs or not all(isinstance(run, Run) for run in runs.values()):
        raise RecipeError('Pass the runs by name, as in {"generator": run, "critic": other_run}.')
    if odd := [name for name in runs if not (isinstance(name, str) and re.fullmatch(r"\w[\w-]*", name))]:
        raise RecipeError(f"The name {odd[0]!r} becomes a folder's. Use letters, digits, _ and -.")
    return saver_of(next(iter(runs.values()))).world
