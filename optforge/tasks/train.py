"""task=train."""

import time
from contextlib import ExitStack

from optforge.data.samples import Batch, Samples
from optforge.data.summary import figures, short_form
from optforge.data.tokens.packing import PackedRows
from optforge.errors import RecipeError
from optforge.jobs.checkpointer import Checkpointer
from optforge.jobs.context import Context
from optforge.jobs.metrics import WARM_UP_STEPS, ceiling, flops_per_token
from optforge.jobs.sample_texts import SampleTexts
from optforge.jobs.training_loop import TrainingLoop
from optforge.models.bundle import ModelBundle
from optforge.recipe.defaults import PEFT_ALPHA, steps_for


def run_task(context: Context) -> None:
    with ExitStack() as closing:
        checkpointer = Checkpointer(context, closing)
        bundle = context.build_model()
        samples, validation = context.build_data(bundle)
        job = context.job
        assert samples is not None
        steps = _total_steps(context, checkpointer, len(samples))
        context.describe(bundle)
        for line in short_form(samples, validation):
            context.say(line)
        context.report(data=figures(samples, validation))
        if validation is None:
            fix = "Set data.val_path or data.val_fraction to get a validation loss."
            if job.save.best or job.early_stop.patience:
                raise RecipeError(
                    f"{'early_stop' if job.early_stop.patience else 'save.best'} needs validation data. {fix}"
                )
            context.say(f"There is no validation data. {fix}")
        _tell_settings(context, bundle, steps, len(samples))
        flops = flops_per_token(context, bundle, _unpacked(samples))
        texts = SampleTexts(context, bundle, samples.facts) if job.generate.at_eval else None

        started = time.perf_counter()
        run = closing.enter_context(context.apply(bundle, steps, samples))
        progress = checkpointer.restore(run, bundle, samples, steps)
        validation = validation if job.eval_batches != 0 else None
        loop = TrainingLoop(context, run, checkpointer, progress, samples, validation, steps, texts)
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
    is_packed = isinstance(inputs, dict) and "position_ids" in inputs
    return inputs["input_ids"] if is_packed else inputs, target


def _total_steps(context: Context, checkpointer: Checkpointer, samples: int) -> int:
    job, done, seen = context.job, 0, 0
    if checkpointer.resumed:
        done, seen = checkpointer.resumed.step, checkpointer.resumed.manifest["notes"]["samples_seen"]
    steps = done + -(-(samples * job.epochs - seen) // job.batch_size) if job.epochs else job.steps
    if job.follows_data("steps") and not job.epochs:
        steps = steps_for(samples, job.batch_size)
    if steps < done:
        key = "epochs" if job.epochs else "steps"
        raise RecipeError(
            f"The checkpoint is at step {done}, past the end of this job. `{key}` is the total: raise it."
        )
    if job.profile and steps - done <= WARM_UP_STEPS:
        least = done + WARM_UP_STEPS + 1
        raise RecipeError(f"profile=true profiles the step after the warm-up. Use steps={least} or more.")
    return steps


def _tell_settings(context: Context, bundle: ModelBundle, steps: int, samples: int) -> None:
    """A fine-tune chooses much by itself, so it shows all of that in one line. results.json gets the values too."""
    job = context.job
    counts = {"steps": steps, "seq_len": job.seq_len}
    context.report(config={key: value for key, value in counts.items() if job.config[key] == "auto"})
    if not job.is_fine_tune:
        return
    epochs = "" if job.data.streaming else f" ({steps * job.batch_size / samples:.1f} epochs)"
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
