"""A training job's steps, with its validations and checkpoints between them."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from optforge.data.samples import Samples
from optforge.errors import GivenUpError, RecipeError, TrainingStoppedError
from optforge.jobs.checkpointer import Checkpointer, Progress
from optforge.jobs.context import Context
from optforge.jobs.early_stop import count_if_stale, note_if_best, reason_to_stop
from optforge.jobs.feeds import TrainingBatch, feed_of
from optforge.jobs.metrics import WARM_UP_STEPS, memory_figures, profiled, stage_figures
from optforge.jobs.sample_texts import SampleTexts
from optforge.jobs.stopping import check_losses, check_outcome, deferring_signals
from optforge.runtime.clock import median_and_spread
from optforge.runtime.memory import track_memory
from optforge.training.managed_run import ManagedRun
from optforge.training.step_log import Row, labels_in


class TrainingLoop:
    def __init__(
        self,
        context: Context,
        run: ManagedRun,
        checkpointer: Checkpointer,
        progress: Progress,
        samples: Samples,
        validation: Samples | None,
        steps: int,
        texts: SampleTexts | None,
    ) -> None:
        self.context, self.job, self.run, self.checkpointer = context, context.job, run, checkpointer
        self.samples, self.validation, self.steps, self.texts = samples, validation, steps, texts
        self.progress = progress
        self.first = run.steps
        self.stopped_early = False
        if run.steps < steps and (reason := reason_to_stop(self.job.early_stop, progress)):
            context.say(f"This training stopped early: {reason}. A larger early_stop.patience would go on with it.")
            self.stopped_early = True
            self.steps = run.steps
        # After a failure on one of several ranks, the others may be anywhere, and a save needs them all.
        self._all_can_save = context.world.size == 1
        self._data_error: Exception | None = None
        self.log = run.make_step_log(self._note, self.job.log_every)
        self.rows: list[Row] = []
        self.profiles: list[str] = []
        self.last_validation: Row = {}
        self.memory: Any = None
        self._learned = 0  # tokens, on this rank and not yet in `progress`

    def run_all(self) -> bool:
        """Returns whether a signal ended it."""
        context, job, progress = self.context, self.job, self.progress
        seen = progress.samples_seen
        total = len(self.samples) * job.epochs if job.epochs else seen + (self.steps - self.first) * job.batch_size
        context.emit({"steps": self.steps, "losses": progress.losses})
        with ExitStack() as whole_run:
            self.feed = feed_of(context, self.samples, progress, total, whole_run)
            deferring = deferring_signals(self.run)
            asked_to_stop = whole_run.enter_context(deferring) if job.save.enabled else bool
            if self.run.device.type == "cuda":
                self.memory = whole_run.enter_context(track_memory(self.run.device))
            whole_run.enter_context(self._saving_on_failure())
            if self.first == self.steps:
                self._after_step(self.steps, stopping=False)
            for step in range(self.first + 1, self.steps + 1):
                with self._measured(step - self.first):
                    self.log.start()
                    (inputs, target), real_tokens = self._take_batch()
                    self.log.count(inputs, real_tokens)
                    self.log.finish(self.run.step(inputs, target))
                self.feed.confirm()
                self._learned += labels_in(inputs, target)
                progress.samples_seen = min(total, progress.samples_seen + job.batch_size)
                context.emit({"at_step": step})
                stopping = asked_to_stop() and step < self.steps
                self._after_step(step, stopping)
                if stopping or self.stopped_early:
                    break
            self.feed.tell()
            self.checkpointer.saver.writer.wait()  # while a signal still cannot cut the save short
        return self.run.steps < self.steps and not self.stopped_early

    def summary(self, set_up_s: float) -> dict[str, Any]:
        rows, untimed = self.rows, WARM_UP_STEPS + self.job.profile
        metrics: dict[str, Any] = {"loss": self.progress.losses[-1], **self.last_validation}
        if (best_step := self.progress.best_step) is not None:
            metrics |= {"best_step": best_step, "best_val_loss": self.progress.best_val_loss}
            if self.job.early_stop.patience:  # the job's result is its best weights
                metrics |= {key: value for key, value in self.progress.best_validation.items() if key != "step"}
        if learned := self._total_learned():
            metrics["learned_tokens"] = learned
        self.feed.settle()
        if tokens := self.progress.source_tokens:
            metrics["source_tokens"] = tokens
            self.context.say("Tokens by source: " + ", ".join(f"{name} {count:,}" for name, count in tokens.items()))
        metrics |= {"stopped_early_at": self.run.steps} if self.stopped_early else {}
        if not rows:  # resumed at its end
            return metrics
        timed = rows[untimed:] or rows[-1:]
        metrics |= {"timed_steps": len(rows[untimed:]), "spread": {}}
        for key in ("step_time_ms", "tokens_per_s", "real_tokens_per_s", "samples_per_s"):
            metrics[key], metrics["spread"][key] = median_and_spread([row[key] for row in timed])
        metrics["peak_samples_per_s"] = max(row["samples_per_s"] for row in timed)
        seconds = sum(row["step_time_ms"] for row in timed) / 1e3
        samples = sum(row["samples_per_s"] * row["step_time_ms"] for row in timed) / 1e3
        metrics["mean_samples_per_s"] = samples / seconds
        metrics["data_wait_share"] = sum(self.feed.waits_s[-len(timed) :]) / seconds
        metrics |= stage_figures(self.context, self.run, metrics["timed_steps"], metrics["step_time_ms"])
        metrics["warmup_s"] = set_up_s + sum(row["step_time_ms"] for row in rows[:WARM_UP_STEPS]) / 1e3
        metrics |= {key: rows[-1][key] for key in ("loss_scale", "skipped_steps", "balancing_loss") if key in rows[-1]}
        return metrics | (memory_figures(self.run, self.memory) if self.memory else {})

    def _take_batch(self) -> TrainingBatch:
        """A rank that cannot read its batch tells the others, which wait for it at the start of the step."""
        try:
            return self.feed.take()
        except Exception as error:
            mesh = self.context.mesh
            peers_wait_for_batch = self.job.data.kind == "custom" and mesh.data_group.size < mesh.all_ranks.size
            if self._all_can_save or peers_wait_for_batch:
                raise
            self.run.give_up()
            self._data_error = error
            raise GivenUpError from error

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """The steps before a failure are good ones, unless the training has diverged."""
        try:
            yield
        except TrainingStoppedError:
            raise
        except GivenUpError:
            causes = self.context.world.gather(self._data_error and str(self._data_error))
            self._save_good_steps()
            if isinstance(self._data_error, RecipeError) or self._data_error is None:
                cause = next(filter(None, causes), "A batch could not be read.")
                raise RecipeError(cause) from self._data_error
            raise self._data_error from None
        except Exception:
            if self._all_can_save:
                with suppress(Exception):  # the failure may have taken the device with it, and it is the news
                    self._save_good_steps()
            raise

    def _save_good_steps(self) -> None:
        is_whole = not self.run.failed_in_optimizer_step
        if not (self.job.save.enabled and is_whole and self.run.steps > self.first):
            return
        self.log.flush()
        if len(self.progress.losses) == self.run.steps and math.isfinite(self.progress.losses[-1]):
            self._save(self.run.steps, None)
            self.checkpointer.finish(self.progress)
            self.context.say(
                f"The steps up to {self.run.steps} are saved, and resume={self.checkpointer.folder} goes on."
            )
            self.context.world.gather(None)  # a rank that ended now would take the others with it

    def _save(self, step: int, val_loss: float | None) -> None:
        self._total_learned()
        self.feed.settle()
        self.checkpointer.save(step, self.progress, val_loss)

    def _total_learned(self) -> int:
        self.progress.learned_tokens += sum(self.context.mesh.data_group.gather(self._learned))
        self._learned = 0
        return self.progress.learned_tokens

    def _note(self, row: Row) -> None:
        if "loss" in row:
            self.rows.append(row)
            self.progress.losses.append(row["loss"])
        self.context.emit({"row": row})

    @contextmanager
    def _measured(self, count: int) -> Iterator[None]:
        """`count` is the step's number among those of this job."""
        with ExitStack() as stack:
            if self.run.device.type == "cpu" and count == min(WARM_UP_STEPS, self.steps - self.first):
                self.checkpointer.saver.writer.wait()  # its copy of the weights is not the step's memory
                self.memory = stack.enter_context(track_memory(self.run.device))
            if self.job.profile and count == WARM_UP_STEPS + 1:
                stack.enter_context(profiled(self.context, self.profiles))
            yield

    def _after_step(self, step: int, stopping: bool) -> None:
        job, progress, last = self.job, self.progress, step == self.steps
        saves = stopping or self.checkpointer.is_due(step, last)
        if saves or last or step == self.first + 1 or self.run.device.type == "cpu":  # where reading costs nothing
            self.log.flush()
        with self._finishing_if_diverged():
            check_losses(progress.losses)
        val_loss = None
        if not stopping and (last or (job.eval_every and step % job.eval_every == 0)):
            val_loss = self._evaluate(step)
            last |= self.stopped_early
            saves |= self.checkpointer.is_due(step, last)
        if last:
            with self._finishing_if_diverged():
                check_outcome(progress.losses, self.rows[-1]["grad_norm"] if self.rows else 0, val_loss)
                self.checkpointer.saver.check_finite(squares_too=True)
        if job.save.best and val_loss is not None:
            saves |= note_if_best(job.early_stop, progress, self.last_validation, step)
        # After a non-finite loss the weights are in doubt, and a periodic save can wait for the next.
        is_due = last or stopping or step == progress.best_step
        if saves and (is_due or math.isfinite(progress.losses[-1] + (val_loss or 0))):
            self._save(step, val_loss)

    @contextmanager
    def _finishing_if_diverged(self) -> Iterator[None]:
        try:
            yield
        except TrainingStoppedError:
            self.checkpointer.finish(self.progress)
            raise

    def _evaluate(self, step: int) -> float | None:
        context, loss = self.context, None
        self.feed.tell()
        if self.validation is not None:
            alive = lambda _: context.emit({"alive": True})  # noqa: E731  # a long validation is no stall
            evaluation = context.validate(self.run, self.validation, alive, is_last=step == self.steps)
            self.last_validation = self.log.validated(evaluation)
            loss = self.last_validation["val_loss"]
            if step > self.first:  # the checkpoint has counted its own step
                self._check_for_early_stop(step)
        if self.texts:
            self.texts.show(self.run)
        return loss

    def _check_for_early_stop(self, step: int) -> None:
        try:
            count_if_stale(self.job.early_stop, self.progress, self.last_validation)
        except RecipeError:  # the metric is missing, as it is on every rank
            self._all_can_save = True
            raise
        reason = reason_to_stop(self.job.early_stop, self.progress)
        if reason and step < self.steps:
            self.stopped_early = True
            self.context.say(f"Stopping early at step {step}: {reason}.")
