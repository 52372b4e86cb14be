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
from optforge.models.bundle import ModelBundle
from optforge.models.identity import check_same_model, identity_notes
from optforge.recipe.job import Job
from optforge.reporting.secrets import redacted
from optforge.runtime.world import restart_count
from optforge.training.managed_run import ManagedRun

_OF_AN_UPDATE = ("optimizer", "schedule", "batch_size", "clip_norm")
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
    best_validation: dict[str, float] = field(default_factory=dict)  # all figures of the best step


class Checkpointer:
    def __init__(self, context: Context, closing: ExitStack) -> None:
        """Finds the checkpoint to resume from, before any time goes into the model."""
        self.context = context
        self.settings = context.job.save
        self.folder = Path(self.settings.dir or context.folder / "checkpoints").expanduser().absolute()
        self._stalls_ms: list[float] = []
        self._saved_step: int | None = None
        self._known_intact: dict[Path, Any] = {}
        if self.settings.enabled:
            context.world.on_first(lambda: self._claim_folder(closing))
        self.resumed = context.resumed = self._find()

    @property
    def job(self) -> Job:
        return self.context.job

    def restore(self, run: ManagedRun, bundle: ModelBundle, samples: Samples, steps: int) -> Progress:
        self._notes = settings_notes(self.job, steps, self.context.arguments)
        self._notes |= identity_notes(self.job.model, bundle, self.job.tokenizes)
        fresh, before = Progress(self._data_notes(samples)), self.context.trained_on
        self.saver, facts = run.saver, samples.facts
        # What this data has no say in, such as the chat template on plain text, stays as the weights learned it.
        self.facts = replace(facts, classes=facts.classes or before.classes, template=facts.template or before.template)
        if self.resumed is None:
            return fresh
        check_same_model(self.job.model, bundle, self.resumed, resumes=True)
        changed = self._check_data(fresh.data)
        asked = [{k: v for k, v in group.items() if k != "params"} for group in run.optimizer.param_groups]
        rates = list(run.scheduler.base_lrs)
        extra = self.saver.load(self.resumed)
        if self.resumed.step == steps:
            self._check_is_same_job()
        # The job's own settings hold from here on: `steps`, and with it the schedule, may have grown.
        run.scheduler.base_lrs = rates
        groups = run.optimizer.param_groups
        for group, options, rate, factor in zip(groups, asked, rates, run.scheduler.lr_lambdas, strict=True):
            group.update(options, lr=rate * factor(run.scheduler.last_epoch))
        progress = Progress(**extra)
        if changed:
            place = "the start of the stream" if self.job.data.streaming else f"sample {progress.samples_seen:,} of it"
            self.context.say(f"The data differs in its {' and '.join(changed)}. Training goes on at {place}.")
            progress.stream_places = []
            self.context.report(metrics={"data_changed": changed})
        progress.data = fresh.data
        if self.resumed.folder.resolve() == self._path(run.steps).resolve():
            self._saved_step = run.steps
        best = progress.best_step
        if best is not None and not self.context.world.on_first(lambda: self._is_intact(self._path(best))):
            progress.best_step = None
            progress.best_val_loss = math.inf
            progress.best_validation = {}
        self.context.say(f"Resumed from {self.resumed.folder}, step {run.steps}.")
        self.context.report(metrics={"resumed_from_step": run.steps})
        return progress

    def is_due(self, step: int, last: bool) -> bool:
        return bool((last and self.settings.final) or (self.settings.every and step % self.settings.every == 0))

    def save(self, step: int, progress: Progress, val_loss: float | None = None) -> None:
        if step == self._saved_step:
            return
        self._saved_step, started = step, time.perf_counter()
        notes = self._notes | {"data": asdict(self.facts), "val_loss": val_loss, "samples_seen": progress.samples_seen}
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
        return self.folder / on_disk.step_name(step)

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

    def _check_data(self, notes: dict[str, Any]) -> list[str]:
        """The position is a place in one order of one set of samples. Returns what differs, if that is allowed."""
        assert self.resumed is not None
        stored = self.resumed.own_state(0)["extra"]["data"]
        changed = [key for key, value in notes.items() if stored.get(key, value) != value]
        if changed and not self.job.allow_data_change:
            raise RecipeError(
                f"The data differs from that of {self.resumed.folder} in its {' and '.join(changed)}, so the "
                "checkpoint's position in it would mean something else. To start a new training from these weights, "
                "give the folder as model.weights in place of resume. To go on all the same, set allow_data_change=true"
            )
        return changed

    def _check_is_same_job(self) -> None:
        """With no step left, a job would report the checkpoint's results as those of its own settings."""
        assert self.resumed is not None
        stored = self.resumed.manifest["notes"].get("config", {})
        own = json.loads(json.dumps(self._notes["config"]))
        if changed := [key for key in _OF_AN_UPDATE if stored.get(key, own[key]) != own[key]]:
            raise RecipeError(
                f"{self.resumed.folder} is the end of a training with another {' and '.join(changed)}, so this job "
                "would train nothing. Give it its own save.dir, or more steps to go on from there."
            )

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
        notes = {"content": content, "seed": self.job.seed, "samples": len(samples), "seq_len": self.job.seq_len}
        if data.streaming:  # its content is known from the file, and not from what is made of it
            notes["tokens"] = _first_tokens(samples)
        return notes


def _first_tokens(samples: Samples) -> str:
    """A stream's first rows show how its records are read: which fields, which template and which tokenizer."""
    digest = hashlib.sha256()
    for index in range(len(samples)):
        row = samples.whole_row(index)
        digest.update(row.ids.tobytes() + row.labels.tobytes())
    return digest.hexdigest()
