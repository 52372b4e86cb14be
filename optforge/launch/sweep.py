"""What surrounds the jobs of a Hydra multirun: one name for them, and their comparison at the end."""

import os
import shlex
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from optforge.errors import RecipeError
from optforge.recipe.schema import parse
from optforge.recipe.settings import LoggerSettings
from optforge.reporting.comparison import Comparison
from optforge.reporting.presentation import present
from optforge.reporting.results import read_all_results


@dataclass(frozen=True)
class Sweep:
    """One `python -m optforge -m ...` command.

    Attributes:
        name: A random name, which marks its jobs' results and is their group in W&B.
        folder: The folder that holds its jobs' output folders.
        keys: The keys that are swept.
        objective: The metric that its jobs are ranked by.
        logger: Where the comparison is logged.
        has_zero: Whether it sweeps over one of DeepSpeed's `sharding` options.
    """

    name: str
    folder: Path
    keys: tuple[str, ...]
    objective: str
    logger: LoggerSettings
    has_zero: bool

    @classmethod
    def of(cls, config: DictConfig, swept: dict[str, str]) -> "Sweep":
        """Describes the sweep that is about to run.

        Args:
            config: The config of its first job, with the `hydra` node.
            swept: The overrides on the command line that list several values, by their keys.
        """
        if config.task == "compare" or "objective" in swept:
            raise RecipeError("A sweep ends with one comparison of its own. Drop task=compare, and keep one objective.")
        # A config file, such as an option of the `sweep` group, may list further values for the sweeper.
        sweeper_params = config.hydra.sweeper.get("params") or {}
        all_swept = {key.lstrip("+"): str(values) for key, values in sweeper_params.items()} | swept
        logger_values = {**config.logger, "tags": list(config.logger.get("tags", []))}
        return cls(
            name=f"sweep-{uuid.uuid4().hex[:8]}",
            folder=Path(config.hydra.sweep.dir).absolute(),
            keys=tuple(all_swept),
            objective=config.objective,
            logger=parse(LoggerSettings, logger_values, "logger."),
            has_zero="zero" in all_swept.get("sharding", ""),
        )

    def finish(self, cut_short: str | None) -> str:
        """Compares the jobs that have left results, and returns the status of the sweep.

        A sweep is "ok" if one job was, and none failed; the others may have been refused, or have run out of memory or
        time.

        Args:
            cut_short: The status with which the sweep ended early, such as "interrupted", or None if it ran to its end.
        """
        found, _ = read_all_results([self.folder] if self.folder.exists() else [])
        # The folder may also hold the jobs of an earlier sweep.
        jobs = [(file, results) for file, results in found if results.get("sweep", {}).get("name") == self.name]
        if jobs:
            jobs.sort(key=_job_number)
            offline_runs = f"{shlex.quote(str(self.folder))}/{{,*/}}wandb/offline-run-*"
            present(Comparison(jobs, self.objective), self.folder, self.logger, group=self.name, sync=offline_runs)

        if cut_short:
            return cut_short
        statuses = {results["status"] for _, results in jobs}
        if "ok" in statuses and "failed" not in statuses:
            return "ok"
        if statuses == {"refused"}:
            return "refused"
        return "failed"


def _job_number(job: tuple[Path, dict[str, Any]]) -> int:
    _, results = job
    return results["sweep"]["job"]


def join_slurm_tasks() -> None:
    """Makes the tasks of one submitit job its ranks, by setting torchrun's variables. A single task starts its own."""
    import submitit

    job = submitit.JobEnvironment()
    if job.num_tasks <= 1:
        return
    submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
    if job.num_nodes == 1:
        from optforge.runtime.world import loopback_environment

        os.environ.update(loopback_environment(), MASTER_ADDR="127.0.0.1")
