"""Turns the events of one job into its console output, its W&B run and its results.json."""

import math
import sys
import time
from pathlib import Path
from typing import Any

from optforge.recipe.job import LoggerSettings
from optforge.recipe.recipe import DEFAULT_OPTIONS
from optforge.reporting.console import Display
from optforge.reporting.events import Event
from optforge.reporting.results import Origin, new_results, write_results
from optforge.reporting.secrets import redacted
from optforge.reporting.wandb_logger import WandbLogger


class Report:
    def __init__(self, config: dict[str, Any], folder: Path, origin: Origin) -> None:
        self.folder, self.origin, self.results = folder, origin, new_results(config, origin)
        self._display = Display(1)
        self._wandb: WandbLogger | None = None
        self._step = 0
        self._files: list[Path] = []  # beside results.json in the W&B artifact
        self._failed_at: float | None = None  # until the job trains again
        if origin.sweep:
            self._display.say(f"\nJob {origin.number}: {' '.join(origin.swept)}")

    def open(self, logger: LoggerSettings, log_every: int = 1) -> None:
        self._display = Display(log_every)
        if logger.kind == "wandb" and self._wandb is None:
            config = self.results["config"]
            self._wandb = WandbLogger(logger, config, self.folder, self._name(), self.origin.sweep, str(config["task"]))

    def handle(self, event: Event) -> None:
        match event:
            case {"say": text}:
                self._display.say(text, event.get("end", "\n"))
            case {"steps": steps, "losses": losses}:
                self._begin(steps, losses)
            case {"at_step": step}:
                self._step = step
                self._recovered()
            case {"row": row}:
                self._display.row(row)
                if "loss" in row:
                    self.results["metrics"].setdefault("losses", []).append(row["loss"])
                if self._wandb:
                    self._wandb.log(row)
            case {"picture": name, "path": path} if self._wandb:
                self._wandb.log_pictures({name: Path(path)})
            case {"table": name, "columns": columns, "rows": rows} if self._wandb:
                self._wandb.log_table(name, columns, redacted(rows))
            case {"file": path}:
                self._files.append(Path(path))
            case {"results": parts}:
                for key, part in parts.items():
                    self.results.setdefault(key, {}).update(part)
            case {"status": status, "reason": reason}:
                self.fail(status, reason)

    def fail(self, status: str, reason: str) -> None:
        """The first failure is the cause; those of the other ranks follow from it."""
        if self.results["status"] == "ok":
            self.results.update(status=status, reason=reason)

    def restarting(self) -> None:
        reason = self.results.pop("reason", "A rank exited.")
        self.results["status"] = "ok"
        failures = self.results.setdefault("failures", [])
        failures.append({"reason": reason, "step": self._step, "lost_steps": 0, "recovery_s": None})
        self._failed_at = time.monotonic()
        self._display.stop()
        self._display.say(f"{reason}\nRestart {len(failures)} of {self.results['config']['max_restarts']}.")

    def close(self) -> dict[str, Any]:
        results, metrics = self.results, self.results["metrics"]
        self._display.stop()
        if failures := results.get("failures"):
            metrics["restarts"] = len(failures)
            metrics |= {key: sum(each[key] or 0 for each in failures) for key in ("lost_steps", "recovery_s")}
        if not math.isfinite(metrics.get("val_loss") or 0):
            self.fail("failed", "The validation loss is not finite. Check the weights, or use a wider precision.")
        files = []
        try:
            files.append(write_results(results, self.folder))
        except OSError as error:
            problem = f"results.json cannot be written in {self.folder}: {error.strerror}."
            if results["status"] != "ok":
                results["reason"] += f"\n{problem}"
            self.fail("failed", problem)
        ok = results["status"] == "ok"
        if not ok:
            print(f"optforge: {redacted(results['reason'])}", file=sys.stderr, flush=True)
        elif not self.origin.sweep:
            if results["config"]["task"] not in ("estimate", "plan", "inspect"):  # they print reports of their own
                self._display.table(metrics)
            self._display.say(f"Results: {files[0]}")
        if self._wandb:
            summary = {key: value for key, value in metrics.items() if key != "losses"}
            summary |= {key: results[key] for key in ("status", "reason", "applied") if key in results}
            self._wandb.finish(summary, ok, files + self._files, quiet=bool(self.origin.sweep))
        return results

    def _name(self) -> str:
        choices = self.results["config"]["choices"]
        chosen = [f"{key}={choices[key]}" for key, usual in DEFAULT_OPTIONS.items() if choices.get(key, usual) != usual]
        swept = [text for text in self.origin.swept if not text.startswith("model=")]
        return " ".join(dict.fromkeys([choices.get("model", "model"), *swept, *chosen]))

    def _begin(self, steps: int, losses: list[float]) -> None:
        """`losses` are those of the steps that a checkpoint holds."""
        if self._failed_at is not None:
            self.results["failures"][-1]["lost_steps"] = max(0, self._step - len(losses))
        self.results["metrics"]["losses"], self._step = list(losses), len(losses)
        if len(losses) == steps:
            self._recovered()
        self._display.start(steps)

    def _recovered(self) -> None:
        if self._failed_at is not None:
            self.results["failures"][-1]["recovery_s"] = time.monotonic() - self._failed_at
            self._failed_at = None
