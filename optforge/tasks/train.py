"""task=train."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from optforge.data.packing import PackedRows
from optforge.data.samples import Batch, Samples
from optforge.data.summary import figures, short_form
from optforge.errors import RecipeError, TrainingStoppedError
from optforge.jobs.checkpointer import Checkpointer
from optforge.jobs.context import Context
from optforge.jobs.early_stop import reason_to_stop
from optforge.jobs.feeds import feed_of
from optforge.jobs.metrics import WARM_UP_STEPS, ceiling, flops_per_token, memory_figures, profiled, stage_figures
from optforge.jobs.sample_texts import SampleTexts
from optforge.jobs.stopping import check_losses, check_outcome, deferring_signals
from optforge.runtime.clock import median_and_spread
from optforge.runtime.memory import track_memory
from optforge.training.run import Run, trainer_of
from optforge.training.step_log import Row, StepLog, labels_in


def run_task(context: Context) -> None:
    job = context.job
    with ExitStack() as closing:
        checkpointer = Checkpointer(context, closing)
        built = context.build_model()
        samples, validation = context.build_data(built)
        assert samples is not None
        steps = _total_steps(context, checkpointer, len(samples))
        context.describe(built)
        for line in short_form(samples, validation):
            context.say(line)
        context.report(data=figures(samples, validation))
        if validation is None:
            fix = "Set data.val_path or data.val_fraction to get a validation loss."
            if job.save.best or job.early_stop.patience:
                raise RecipeError(f"{'save.best' if job.save.best else 'early_stop'} needs validation data. {fix}")
            context.say(f"There is no validation data. {fix}")
        flops = flops_per_token(context, built, _unpacked(samples))
        texts = SampleTexts(context, built, samples.facts) if job.generate.at_eval else None

        started = time.perf_counter()
        run = closing.enter_context(context.apply(built, steps, samples))
        loop = _Loop(context, run, checkpointer, samples, validation if job.eval_batches != 0 else None, steps, texts)
        set_up_s = time.perf_counter() - started
        interrupted = loop.run_all()
        metrics = loop.summary(set_up_s) | checkpointer.finish(loop.progress)
        if "tokens_per_s" in metrics and not interrupted:
            metrics |= ceiling(context)
            metrics["mfu"] = flops * metrics["real_tokens_per_s"] / metrics["peak_flops"] if flops else None
        for fusion, reason in run.applied.get("not_fused", {}).items():
            context.say(f"Not fused, {fusion}: {reason}.")
        context.report(applied=run.applied, metrics=metrics)
        if interrupted:
            reason = f"The job was interrupted after step {run.steps}. Continue it with resume={checkpointer.folder}"
            context.emit({"status": "interrupted", "reason": reason})
    for table in loop.profiles:
        context.say(table)


def _unpacked(samples: Samples) -> Batch:
    inputs, target = (samples.records if isinstance(samples, PackedRows) else samples).batch([0] * 2)
    return inputs["input_ids"] if isinstance(inputs, dict) and list(inputs) == [
        "input_ids",
        "position_ids",
    ] else inputs, target


def _total_steps(context: Context, checkpointer: Checkpointer, samples: int) -> int:
    job, done, seen = context.job, 0, 0
    if checkpointer.resumed:
        done, seen = checkpointer.resumed.step, checkpointer.resumed.manifest["notes"]["samples_seen"]
    steps = done + -(-(samples * job.epochs - seen) // job.batch_size) if job.epochs else job.steps
    if steps < done:
        key = "epochs" if job.epochs else "steps"
        raise RecipeError(
            f"The checkpoint is at step {done}, past the end of this job. `{key}` is the total: raise it."
        )
    if job.profile and steps - done <= WARM_UP_STEPS:
        least = done + WARM_UP_STEPS + 1
        raise RecipeError(f"profile=true profiles the step after the warm-up. Use steps={least} or more.")
    return steps


class _Loop:
    def __init__(
        self,
        context: Context,
        run: Run,
        checkpointer: Checkpointer,
        samples: Samples,
        validation: Samples | None,
        steps: int,
        texts: SampleTexts | None,
    ) -> None:
        self.context, self.job, self.run, self.checkpointer = context, context.job, run, checkpointer
        self.samples, self.validation, self.steps, self.texts = samples, validation, steps, texts
        self.stopped_early = False
        self.progress = checkpointer.restore(run, samples)
        self.first = run.steps
        self.log = StepLog(trainer_of(run).updater, self._note, self.job.log_every)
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
            deferring = deferring_signals(trainer_of(self.run))
            asked_to_stop = whole_run.enter_context(deferring) if job.save.enabled else bool
            if self.run.device.type == "cuda":
                self.memory = whole_run.enter_context(track_memory(self.run.device))
            if self.first == self.steps:
                self._after_step(self.steps, stopping=False)
            for step in range(self.first + 1, self.steps + 1):
                with self._measured(step - self.first):
                    self.log.start()
                    (inputs, target), real_tokens = self.feed.take()
                    self.log.count(inputs, real_tokens)
                    self._learned += labels_in(inputs, target)
                    self.log.finish(self.run.step(inputs, target))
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
        if job.save.best and val_loss is not None and val_loss < progress.best_val_loss:
            progress.best_step, progress.best_val_loss, saves = step, val_loss, True
        # After a non-finite loss the weights are in doubt, and a periodic save can wait for the next.
        is_due = last or stopping or step == progress.best_step
        if saves and (is_due or math.isfinite(progress.losses[-1] + (val_loss or 0))):
            self._total_learned()
            self.feed.settle()
            self.checkpointer.save(step, progress, val_loss)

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
            self.last_validation = self.log.validated(context.validate(self.run, self.validation, alive))
            loss, reason = (
                self.last_validation["val_loss"],
                reason_to_stop(self.job.early_stop, self.progress, self.last_validation),
            )
            if reason and step < self.steps:
                self.stopped_early = True
                context.say(f"Stopping early at step {step}: {reason}.")
        if self.texts:
            self.texts.show(self.run)
        return loss
