"""What one rank of a job runs, and how its failure is told."""

import logging
import os
import traceback
import warnings
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from optforge.errors import RecipeError, TrainingStoppedError, first_line
from optforge.jobs.context import Context
from optforge.recipe.job import Job
from optforge.recipe.recipe import runs_alone
from optforge.reporting.events import Emit, Event, EventFile
from optforge.reporting.secrets import redacted
from optforge.runtime.devices import device_name, pick_device
from optforge.runtime.memory import is_out_of_memory
from optforge.runtime.world import World, launched_ranks, note_failure


def run_launched(job: Job, folder: Path, arguments: Sequence[str]) -> None:
    try:
        succeeded = run_rank(job, folder, EventFile(folder).emit, arguments)
    except OSError:  # not even the log can be written, which the launcher says when it cannot write results.json
        succeeded = False
    if not succeeded:
        os._exit(1)  # without waiting for ranks that are inside a collective; the launcher ends them


def run_rank(job: Job, folder: Path, emit: Emit, arguments: Sequence[str] = (), config: Any = None) -> bool:
    """Returns whether the task succeeded."""
    rank = int(os.environ.get("RANK", 0)) if launched_ranks() > 1 else 0
    path = folder / f"rank{rank}.log"
    tell: Emit = emit if rank == 0 else lambda _: None
    folder.mkdir(parents=True, exist_ok=True)
    with path.open("a", buffering=1, encoding="utf-8") as log, warnings.catch_warnings():

        def show(message: Any, category: type, filename: str, lineno: int, *_: Any) -> None:
            log.write(redacted(warnings.formatwarning(message, category, filename, lineno)))
            if not issubclass(category, FutureWarning | DeprecationWarning):  # those are for the libraries' callers
                tell({"say": f"Warning: {first_line(message)}"})

        warnings.showwarning = show  # type: ignore[assignment]
        logging.getLogger("hydra.utils").disabled = True
        try:
            world = World(pick_device(job.device), alone=job.predicts or runs_alone(job.recipe))
            log.write(f"Rank {world.rank} of {world.size}, process {os.getpid()}, on {world.device}\n")
            context = Context(job, folder, world, tell, arguments, config)
            context.report(system={"device_name": device_name(world.device), "threads": torch.get_num_threads()})
            import_module(f"optforge.tasks.{job.task}").run_task(context)
        except Exception as error:
            log.write(redacted(traceback.format_exc()))
            emit(_failure(error, rank, path))
            if launched_ranks() > 1:
                note_failure()
            return False
    return True


def _failure(error: Exception, rank: int, log: Path) -> Event:
    if isinstance(error, RecipeError):  # from a loader process it comes with a traceback in its text
        status = "failed" if isinstance(error, TrainingStoppedError) else "refused"
        return {"status": status, "reason": str(error).rpartition("RecipeError: ")[2].strip(), "would_recur": True}
    if is_out_of_memory(error):
        fix = "Use micro_batch=auto, checkpointing=full, precision=bf16 or sharding=full; task=plan finds what fits."
        return {"status": "out_of_memory", "reason": f"Rank {rank} ran out of memory. {fix}", "would_recur": True}
    frame = traceback.extract_tb(error.__traceback__)[-1]
    where = f"At {frame.filename}:{frame.lineno}. The full trace is in {log}"
    return {"status": "failed", "reason": f"Rank {rank} raised {type(error).__name__}: {first_line(error)}\n{where}"}
