"""`task=train`: sets a training up, runs it, and reports its results. The loop is in jobs/training_loop.py."""

import math
import time
from contextlib import ExitStack

from optforge.data.samples import Batch, Samples
from optforge.data.summary import figures, short_form
from optforge.data.tokens.packing import PackedRows
from optforge.errors import RecipeError
from optforge.jobs.bottleneck import report_bottleneck
from optforge.jobs.checkpointer import Checkpointer
from optforge.jobs.context import Context
from optforge.jobs.metrics import WARM_UP_STEPS, FlopCounter, ceiling
from optforge.jobs.rollouts import rollouts_of
from optforge.jobs.sample_texts import SampleTexts
from optforge.jobs.training_loop import TrainingLoop
from optforge.models.bundle import ModelBundle
from optforge.recipe.defaults import PEFT_ALPHA, steps_for


def run_task(context: Context) -> None:
    """Trains the job's model, from its checkpoint if it resumes one."""
    with ExitStack() as closing:
        checkpointer = Checkpointer(context, closing)
        bundle = context.build_model()
        samples, validation = context.build_data(bundle)
        assert samples is not None
        job = context.job  # Only from here on does it have the `seq_len` that the data needs.
        steps = _total_steps(context, checkpointer, len(samples))

        context.describe(bundle)
        _describe_data(context, samples, validation)
        _describe_settings(context, bundle, steps, len(samples))
        flop_counter = FlopCounter(context, bundle, _unpacked_batch(samples))
        texts = SampleTexts(context, bundle, samples.facts) if job.generate.at_eval else None
        rollouts = rollouts_of(context, bundle, samples, closing)
        if job.eval_batches == 0:
            validation = None

        started = time.perf_counter()
        run = closing.enter_context(context.apply(bundle, steps, samples))
        progress = checkpointer.restore(run, bundle, samples, steps)
        loop = TrainingLoop(context, run, checkpointer, progress, samples, validation, steps, texts, rollouts)
        set_up_s = time.perf_counter() - started

        was_interrupted = loop.run_all()
        closing.callback(loop.feed.end_workers)

        metrics = loop.summary(set_up_s)
        rank_times = context.world.gather(loop.timer.times())
        metrics |= checkpointer.finish(progress)
        if "tokens_per_s" in metrics and not was_interrupted:
            metrics |= ceiling(context)
        for fusion, reason in run.applied.get("not_fused", {}).items():
            context.say(f"Not fused, {fusion}: {reason}.")
        if "ran_padded" in run.applied:
            context.say(f"Some batches ran with their padding: {run.applied['ran_padded']}.")
        context.report(applied=run.applied, metrics=metrics)
        if was_interrupted:
            reason = f"The job was interrupted after step {run.steps}. Continue it with resume={checkpointer.folder}"
            context.emit({"status": "interrupted", "reason": reason})
    for table in loop.profiles:
        context.say(table)
    if context.world.rank == 0 and "peak_flops" in metrics:
        flops = flop_counter.per_token()
        mfu = flops * metrics["real_tokens_per_s"] / metrics["peak_flops"] if flops else None
        context.report(metrics={"mfu": mfu})
        report_bottleneck(context, rank_times, steps)


def _total_steps(context: Context, checkpointer: Checkpointer, sample_count: int) -> int:
    """Returns the step at which the job ends, counted from the start of the training that it may resume."""
    job = context.job
    resumed = checkpointer.resumed
    steps_done = resumed.step if resumed else 0
    samples_seen = resumed.manifest["notes"]["samples_seen"] if resumed else 0
    if job.epochs:
        # The earlier steps may have had another batch size.
        samples_left = sample_count * job.epochs - samples_seen
        steps = steps_done + math.ceil(samples_left / job.batch_size)
    elif job.follows_data("steps"):
        steps = steps_for(sample_count, job.batch_size)
    else:
        steps = job.steps

    if steps < steps_done:
        key = "epochs" if job.epochs else "steps"
        raise RecipeError(
            f"The checkpoint is at step {steps_done}, past the end of this job. `{key}` is the total: raise it."
        )
    profiled_step = steps_done + WARM_UP_STEPS + 1
    if job.profile and steps < profiled_step:
        raise RecipeError(f"profile=true profiles the step after the warm-up. Use steps={profiled_step} or more.")
    return steps


def _describe_data(context: Context, samples: Samples, validation: Samples | None) -> None:
    """Prints and reports what the data holds, and refuses a job that needs validation data and has none."""
    for line in short_form(samples, validation):
        context.say(line)
    context.report(data=figures(samples, validation))
    if validation is not None:
        return
    fix = "Set data.val_path or data.val_fraction to get a validation loss."
    if context.job.early_stop.patience:
        raise RecipeError(f"early_stop needs validation data. {fix}")
    if context.job.save.best:
        raise RecipeError(f"save.best needs validation data. {fix}")
    context.say(f"There is no validation data. {fix}")


def _describe_settings(context: Context, bundle: ModelBundle, steps: int, sample_count: int) -> None:
    """Reports the values that were left to the data. A fine-tune chooses much by itself, and prints all of that."""
    job = context.job
    chosen = {"steps": steps, "seq_len": job.seq_len}
    context.report(config={key: value for key, value in chosen.items() if job.config[key] == "auto"})
    if not job.is_fine_tune:
        return
    epochs = "" if job.data.streaming else f" ({steps * job.batch_size / sample_count:.1f} epochs)"
    settings = [
        f"steps={steps}{epochs}",
        f"batch_size={job.batch_size}",
        f"seq_len={job.seq_len}",
        f"optimizer.lr={job.optimizer.lr:g}",
        f"schedule.warmup={job.schedule.warmup_steps(steps)}",
        f"clip_norm={job.recipe.clip_norm or 'null'}",
        f"precision={job.recipe.precision.name}",
    ]
    if isinstance(job.model.lora, dict):
        settings.append(f"lora_alpha={job.model.lora.get('lora_alpha', PEFT_ALPHA)}")
    if job.splits_by_tokens and bundle.interface.objective != "image":
        settings.append(f"{context.token_budget(bundle):,} tokens a micro-batch")
    context.say(f"Settings: {', '.join(settings)}")


def _unpacked_batch(samples: Samples) -> Batch:
    """Returns a batch of two samples on which to count FLOPs.

    The count runs on fake tensors, so the batch has no `position_ids`, whose values a model would read.
    """
    records = samples.records if isinstance(samples, PackedRows) else samples
    inputs, target = records.batch([0, 0])
    if isinstance(inputs, dict) and "position_ids" in inputs:
        return inputs["input_ids"], target
    return inputs, target
