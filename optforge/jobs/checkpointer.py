"""The checkpoints of a training job: where it resumes, when it saves, and which it keeps."""

import hashlib
import json
import math
import shutil
import statistics
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from optforge.checkpoint import folder as on_disk
from optforge.checkpoint.folder import checkpoints_in, is_checkpoint
from optforge.checkpoint.reader import Checkpoint, open_checkpoint
from optforge.data.samples import Samples
from optforge.errors import RecipeError
from optforge.jobs.context import Context
from optforge.jobs.stored_settings import settings_notes
from optforge.models.build import check_notes, notes_on
from optforge.reporting.secrets import redacted
from optforge.runtime.world import restart_count
from optforge.training.run import Run, saver_of

_LOCK_WAIT_S = 10  # the ranks of a killed launcher take a moment to follow it


@dataclass
class Progress:
    """A job's `extra`."""

    data: dict[str, Any]  # what decides the samples and their order
    samples_seen: int = 0
    losses: list[float] = field(default_factory=list)
    best_step: int | None = None
    best_val_loss: float = math.inf
    learned_tokens: int = 0
    source_tokens: dict[str, int] = field(default_factory=dict)  # of a mix
    stream_places: list[dict[str, Any]] = field(default_factory=list)  # for each data rank, by source
    best_metrics: dict[str, float] = field(default_factory=dict)  # for early_stop
    stale_evaluations: int = 0


class Checkpointer:
    def __init__(self, context: Context, closing: ExitStack) -> None:
        """Finds the checkpoint to resume from, before any time goes into the model."""
        self.context, self.job, self.settings = context, context.job, context.job.save
        self.folder = Path(self.settings.dir or context.folder / "checkpoints").expanduser().absolute()
        self._stalls_ms: list[float] = []
        self._saved_step: int | None = None
        self._known_intact: dict[Path, Any] = {}
        if self.settings.enabled:
            context.world.on_first(lambda: self._claim_folder(closing))
        self.resumed = context.resumed = self._find()

    def restore(self, run: Run, samples: Samples) -> Progress:
        fresh, before = Progress(self._data_notes(samples)), self.context.trained_on
        self.saver, facts = saver_of(run), samples.facts
        # What this data has no say in, such as the chat template on plain text, stays as the weights learned it.
        self.facts = replace(facts, classes=facts.classes or before.classes, template=facts.template or before.template)
        if self.resumed is None:
            return fresh
        check_notes(self.job.model, self.resumed)
        asked = [{k: v for k, v in group.items() if k != "params"} for group in run.optimizer.param_groups]
        rates = list(run.scheduler.base_lrs)
        extra = self.saver.load(self.resumed)
        # The job's own settings hold from here on: `steps`, and with it the schedule, may have grown.
        run.scheduler.base_lrs = rates
        groups = run.optimizer.param_groups
        for group, options, rate, factor in zip(groups, asked, rates, run.scheduler.lr_lambdas, strict=True):
            group.update(options, lr=rate * factor(run.scheduler.last_epoch))
        progress = Progress(**extra)
        if changed := [key for key, value in fresh.data.items() if progress.data.get(key, value) != value]:
            where = f"sample {progress.samples_seen:,} of the changed data. To start at its first, use model.weights"
            self.context.say(
                f"Warning: The data differs from the checkpoint's in its {' and '.join(changed)}. Training goes on at "
                f"{'the start of the stream' if self.job.data.streaming else where}."
            )
            progress.stream_places = []
            self.context.report(metrics={"data_changed": changed})
        progress.data = fresh.data
        if self.resumed.folder.resolve() == self._path(run.steps).resolve():
            self._saved_step = run.steps
        best = progress.best_step
        if best is not None and not self.context.world.on_first(lambda: self._is_intact(self._path(best))):
            progress.best_step, progress.best_val_loss = None, math.inf
        self.context.say(f"Resumed from {self.resumed.folder}, step {run.steps}.")
        self.context.report(metrics={"resumed_from_step": run.steps})
        return progress

    def is_due(self, step: int, last: bool) -> bool:
        return bool((last and self.settings.final) or (self.settings.every and step % self.settings.every == 0))

    def save(self, step: int, progress: Progress, val_loss: float | None = None) -> None:
        if step == self._saved_step:
            return
        self._saved_step, started = step, time.perf_counter()
        notes = settings_notes(self.job.model, self.context.arguments) | {"model": notes_on(self.job.model)}
        notes |= {"data": asdict(self.facts), "val_loss": val_loss, "samples_seen": progress.samples_seen}
        best = progress.best_step
        path, background = self._path(step), self.settings.background
        self.saver.save(path, asdict(progress), background, notes, lambda: self._prune(step, best))
        self._stalls_ms.append((time.perf_counter() - started) * 1e3)

    def finish(self, progress: Progress) -> dict[str, Any]:
        """Waits for the last save, says where the checkpoints are, and returns the metrics."""
        self.saver.writer.wait()
        steps = {"last": self._saved_step, "best": progress.best_step}
        paths = {kind: str(self._path(step)) for kind, step in steps.items() if step is not None}
        for kind, path in paths.items():
            self.context.say(f"{kind.capitalize()} checkpoint: {path}")
        if paths:
            self.context.report(checkpoints=paths)
        return {"save_stall_ms": statistics.median(self._stalls_ms)} if self._stalls_ms else {}

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def _claim_folder(self, closing: ExitStack) -> None:
        if is_checkpoint(self.folder):
            raise RecipeError(f"save.dir={self.folder} is one checkpoint. Give the folder that holds the checkpoints.")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            closing.enter_context(FileLock(self.folder / ".lock", timeout=_LOCK_WAIT_S))
        except Timeout:
            raise RecipeError(f"Another job is saving in {self.folder}. Give this one its own save.dir.") from None
        except OSError as error:
            raise RecipeError(
                f"Nothing can be saved in {self.folder}: {error.strerror}. Set another save.dir."
            ) from None
        for leftover in self.folder.glob(".step-*.draft"):
            shutil.rmtree(leftover, ignore_errors=True)

    def _find(self) -> Checkpoint | None:
        context, wanted = self.context, self.job.resume
        own = context.world.on_first(lambda: checkpoints_in(self.folder))
        if wanted == "auto" or (restart_count() and own):
            wanted = str(self.folder) if own else None
            if not own:
                hint = "" if self.settings.dir else " Set save.dir, so that the next job looks in the same place."
                context.say(f"There is no checkpoint in {self.folder} yet, so training starts at step 0.{hint}")
        found = open_checkpoint(wanted, context.world, context.say) if wanted else None
        asked_for_newest = wanted and Path(wanted).expanduser().resolve() in (self.folder.resolve(), self.folder.parent)
        continues = found and own and (asked_for_newest or found.folder.resolve() == own[0].resolve())
        if own and self.settings.enabled and not continues:
            raise RecipeError(
                f"{self.folder} already holds checkpoints, up to {own[0].name}, which this job would replace. "
                "Continue them with resume=auto, or set another save.dir."
            )
        if found and "samples_seen" not in found.manifest["notes"]:
            raise RecipeError(f"{found.folder} comes from run.save, and has no data position. Use model.weights.")
        return found

    def _prune(self, step: int, best: int | None) -> None:
        """Runs once the checkpoint of `step` is complete. Only intact ones count towards those that are kept."""
        newest, keep = self._path(step), self.settings.keep
        self._known_intact[newest] = on_disk.file_stamps(newest)
        earlier = [path for path in sorted(self.folder.glob("step-" + "[0-9]" * 8), reverse=True) if path < newest]
        if not keep or len(earlier) < keep:
            return
        kept = 1
        for path in earlier:
            is_wanted = kept < keep or (best is not None and path == self._path(best))
            if is_wanted and self._is_intact(path):
                kept += 1
            else:
                on_disk.remove(path)

    def _is_intact(self, path: Path) -> bool:
        """Files that this job wrote or checked are read again only if they have been touched since."""
        stamps = on_disk.file_stamps(path)
        if self._known_intact.get(path) != stamps:
            try:
                on_disk.check_files(path, on_disk.read_manifest(path)["files"])
            except on_disk.DamagedError:
                return False
            self._known_intact[path] = stamps
        return True

    def _data_notes(self, samples: Samples) -> dict[str, Any]:
        """Data that is made by code is known by its settings."""
        data, content = self.job.data, samples.facts.content
        if content is None:
            made_by = redacted([data.kind, data._target_, data.arguments])
            content = hashlib.sha256(json.dumps(made_by, sort_keys=True, default=str).encode()).hexdigest()
        return {"content": content, "seed": self.job.seed, "samples": len(samples), "seq_len": self.job.seq_len}
