"""What surrounds the jobs of a Hydra multirun: one name for them, and their comparison at the end."""

import os
import shlex
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optforge.errors import RecipeError
from optforge.recipe.job import LoggerSettings
from optforge.recipe.schema import parse
from optforge.reporting.comparison import Comparison
from optforge.reporting.presentation import present
from optforge.reporting.results import read_all_results


@dataclass(frozen=True)
class Sweep:
    name: str
    folder: Path
    keys: tuple[str, ...]
    objective: str
    logger: LoggerSettings
    has_zero: bool

    @classmethod
    def of(cls, config: Any, swept: dict[str, str]) -> "Sweep":
        """`config` is that of the first job, with its `hydra` node; `swept` has the swept overrides by key."""
        if config.task == "compare" or "objective" in swept:
            raise RecipeError("A sweep ends with one comparison of its own. Drop task=compare, and keep one objective.")
        swept = {**{key.lstrip("+"): str(v) for key, v in (config.hydra.sweeper.get("params") or {}).items()}, **swept}
        folder = Path(config.hydra.sweep.dir).absolute()
        logger = parse(LoggerSettings, {**config.logger, "tags": list(config.logger.get("tags", []))}, "logger.")
        name = f"sweep-{uuid.uuid4().hex[:8]}"
        return cls(name, folder, tuple(swept), config.objective, logger, "zero" in swept.get("sharding", ""))

    def finish(self, cut_short: str | None) -> str:
        """Compares the jobs, and returns the sweep's status."""
        found, _ = read_all_results([self.folder] if self.folder.exists() else [])
        jobs = [(file, results) for file, results in found if results.get("sweep", {}).get("name") == self.name]
        if jobs:
            comparison = Comparison(sorted(jobs, key=lambda job: job[1]["sweep"]["job"]), self.objective)
            sync = f"{shlex.quote(str(self.folder))}/{{,*/}}wandb/offline-run-*"
            present(comparison, self.folder, self.logger, self.name, sync)
        statuses = {results["status"] for _, results in jobs}
        if cut_short or "failed" in statuses:
            return cut_short or "failed"
        return "ok" if "ok" in statuses else "refused" if statuses == {"refused"} else "failed"


def join_slurm_tasks() -> None:
    """The tasks of one submitit job become its ranks, as under torchrun. A single task starts its own."""
    import submitit

    job = submitit.JobEnvironment()
    if job.num_tasks > 1:
        submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
        if job.num_nodes == 1:
            from optforge.runtime.world import loopback_environment

            os.environ.update(loopback_environment(), MASTER_ADDR="127.0.0.1")
