"""Turns the events of one job into its console output, its W&B run and its results.json."""

import sys
from pathlib import Path
from typing import Any

from optforge.recipe.job import Job
from optforge.recipe.recipe import GROUPS, Recipe
from optforge.reporting.console import Display
from optforge.reporting.events import Event
from optforge.reporting.results import new_results, write_results
from optforge.reporting.wandb_logger import WandbLogger


class Report:
    def __init__(self, config: dict[str, Any], folder: Path) -> None:
        self.folder, self.results = folder, new_results(config)
        self._display = Display(1)
        self._wandb: WandbLogger | None = None

    def open(self, job: Job) -> None:
        self._display = Display(job.log_every)
        if job.logger.kind == "wandb":
            config, plain = self.results["config"], Recipe()
            chosen = [
                f"{g}={getattr(job.recipe, g).name}"
                for g in GROUPS
                if getattr(job.recipe, g).name != getattr(plain, g).name
            ]
            name = " ".join([config["choices"].get("model", job.model.kind), *chosen])
            self._wandb = WandbLogger(job.logger, config, self.folder, name)

    def handle(self, event: Event) -> None:
        match event:
            case {"say": text}:
                self._display.say(text, event.get("end", "\n"))
            case {"steps": steps}:
                self._display.start(steps)
            case {"row": row}:
                self._display.row(row)
                if "loss" in row:
                    self.results["metrics"].setdefault("losses", []).append(row["loss"])
                if self._wandb:
                    self._wandb.log(row)
            case {"results": parts}:
                for key, part in parts.items():
                    self.results.setdefault(key, {}).update(part)
            case {"status": status, "reason": reason}:
                self.fail(status, reason)

    def fail(self, status: str, reason: str) -> None:
        """The first failure is the cause; those of the other ranks follow from it."""
        if self.results["status"] == "ok":
            self.results.update(status=status, reason=reason)

    def close(self) -> dict[str, Any]:
        results, metrics = self.results, self.results["metrics"]
        self._display.stop()
        path = write_results(results, self.folder)
        ok = results["status"] == "ok"
        if ok:
            self._display.table(metrics)
            self._display.say(f"Results: {path}")
        else:
            print(f"optforge: {results['reason']}", file=sys.stderr, flush=True)
        if self._wandb:
            summary = {key: value for key, value in metrics.items() if not isinstance(value, list)}
            self._wandb.finish({**summary, "status": results["status"], "applied": results["applied"]}, ok)
        return results
