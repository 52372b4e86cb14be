"""task=train."""

import time
from contextlib import ExitStack
from typing import Any

from optforge.data.loader import training_order
from optforge.errors import RecipeError
from optforge.runtime.clock import median_and_spread
from optforge.runtime.memory import track_memory
from optforge.tasks.context import Context
from optforge.tasks.measuring import WARM_UP_STEPS, ceiling, flops_per_token, memory_figures, profiled
from optforge.training.run import trainer_of
from optforge.training.step_log import Row, StepLog


def run_task(context: Context) -> None:
    job, device = context.job, context.world.device
    built = context.build_model()
    samples, validation = context.build_data(built)
    assert samples is not None
    total = len(samples) * job.epochs if job.epochs else job.steps * job.batch_size
    steps = -(-total // job.batch_size)
    if job.profile and steps <= WARM_UP_STEPS:
        raise RecipeError(f"profile=true profiles the step after the warm-up. Use steps={WARM_UP_STEPS + 1} or more.")
    context.describe(built)
    if validation is None:
        context.say("There is no validation data. Set data.val_path or data.val_fraction to get a validation loss.")
    flops = flops_per_token(context, built, samples.batch([0] * 2))
    rows: list[Row] = []
    profiles: list[str] = []

    def note(row: Row) -> None:
        if "loss" in row:
            rows.append(row)
        context.emit({"row": row})

    started = time.perf_counter()
    with context.apply(built, steps) as run, ExitStack() as whole_run:
        set_up_s = time.perf_counter() - started
        log = StepLog(trainer_of(run).updater, note, job.log_every)
        batches = context.batches(samples, training_order(len(samples), job.batch_size, total, job.seed))
        context.emit({"steps": steps})
        last_validation: Row = {}
        if device.type == "cuda":
            memory = whole_run.enter_context(track_memory(device))
        for step in range(1, steps + 1):
            with ExitStack() as this_step:
                if device.type == "cpu" and step == min(WARM_UP_STEPS, steps):
                    memory = this_step.enter_context(track_memory(device))
                if job.profile and step == WARM_UP_STEPS + 1:
                    this_step.enter_context(profiled(context, profiles))
                log.start()
                inputs, target = next(batches)
                log.count(inputs)
                log.finish(run.step(inputs, target))
            if step == 1 or device.type == "cpu":  # where reading costs nothing
                log.flush()
            due = step == steps or (job.eval_every and step % job.eval_every == 0)
            if due and validation is not None and job.eval_batches != 0:
                last_validation = log.validated(run.evaluate(context.validation_batches(validation)))
        log.flush()
        whole_run.close()
        metrics = _summary(rows, WARM_UP_STEPS + job.profile, set_up_s) | last_validation | memory_figures(run, memory)
        metrics |= ceiling(context)
        metrics["mfu"] = flops * metrics["tokens_per_s"] / metrics["peak_flops"] if flops else None
        context.report(applied=run.applied, metrics=metrics)
    for table in profiles:
        context.say(table)


def _summary(rows: list[Row], untimed: int, set_up_s: float) -> dict[str, Any]:
    timed = rows[untimed:] or rows[-1:]
    metrics: dict[str, Any] = {"loss": rows[-1]["loss"], "timed_steps": len(rows[untimed:]), "spread": {}}
    for key in ("step_time_ms", "tokens_per_s", "samples_per_s"):
        metrics[key], metrics["spread"][key] = median_and_spread([row[key] for row in timed])
    metrics["warmup_s"] = set_up_s + sum(row["step_time_ms"] for row in rows[:WARM_UP_STEPS]) / 1e3
    return metrics | {key: rows[-1][key] for key in ("loss_scale", "skipped_steps") if key in rows[-1]}
