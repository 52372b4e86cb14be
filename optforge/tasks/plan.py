"""`task=plan`: searches for the best recipe for a job, and gives the command that trains with it."""

import math
import shlex
from dataclasses import fields, replace

import torch

from optforge.jobs.context import Context
from optforge.jobs.job_workload import as_it_would_train, described, ranks_of, samples_of, workload_of
from optforge.losses.method_loss import MethodLoss
from optforge.plan.candidates import Candidate, Plan
from optforge.plan.planner import make_plan
from optforge.recipe.config_writer import write_config
from optforge.recipe.hardware import read_hardware
from optforge.recipe.job import Job
from optforge.recipe.loading import keys_named_in
from optforge.recipe.recipe import Recipe
from optforge.reporting.plan_picture import Point, draw_plan
from optforge.reporting.secrets import redacted
from optforge.runtime.devices import pick_device
from optforge.tasks.estimate import predicted_metrics

# The command that trains with the winner leaves these keys out. They steer the search, or the winner sets them.
_PLAN_KEYS = {"task", "plan", "estimate", "hardware", "ranks", "hydra", *(field.name for field in fields(Recipe))}


def run_task(context: Context) -> None:
    """Prints, reports and draws the plan. The job fails if nothing fits, or if the winner does not pass `verify`."""
    job = as_it_would_train(context.job)
    optimizer = job.optimizer
    if job.plan.allow_lossy:
        # The plan may try fp16_true, in which the usual eps is zero. A job that trains under it takes this one.
        optimizer = replace(optimizer, eps=optimizer.eps or 1e-4)
    workload, interface = workload_of(replace(job, optimizer=optimizer))
    steps = job.steps
    if job.epochs:
        steps = math.ceil(job.epochs * len(samples_of(job, interface)) / job.batch_size)
    ranks = _ranks_to_plan_for(job)
    where = "each GPU" if job.plan.hardware else f"{ranks} x {job.hardware['name']}"
    title = f"{described(job, interface)}, on {where}"
    context.say(f"Planning {title}\n")

    fixed_keys = keys_named_in(context.arguments)
    if isinstance(workload.options.loss_fn, MethodLoss):  # No pipeline's schedule has room for its extra passes.
        fixed_keys |= {"pipeline"}
    if workload.has_images:  # These two need the same layers to run for every micro-batch, and a tower may not.
        fixed_keys |= {"pipeline", "cuda_graphs"}
    plan = make_plan(
        workload, job.recipe, fixed_keys, job.plan, job.hardware, ranks, steps, job.estimate.mode, job.device
    )
    context.report(plan=plan.as_dict())
    if plan.best or plan.gpus:
        context.say(str(plan))
    _log_table(context, plan)
    _draw(context, plan, title)

    if plan.best is None:
        # A plan over all GPUs has been printed above with its notes.
        reason = plan.why if plan.gpus else "\n".join([plan.why, *plan.notes])
        context.emit({"status": "out_of_memory", "reason": reason})
    elif plan.verdict is not None and not plan.verdict.ok:
        context.emit({"status": "failed", "reason": f"The winner does not pass verify. {plan.verdict.summary()}"})
    else:
        _give_training_command(context, plan.best)
    if plan.verdict is not None:
        context.report(verify={"ok": plan.verdict.ok, "causes": plan.verdict.causes, "notes": plan.verdict.notes})


def _ranks_to_plan_for(job: Job) -> int:
    """With `ranks=auto`, a plan for this machine takes all of its GPUs, whatever the job's own recipe would use."""
    is_for_this_machine = job.ranks == "auto" and not read_hardware(job.hardware) and ":" not in job.device
    if is_for_this_machine and pick_device(job.device).type == "cuda":
        return torch.cuda.device_count()
    return ranks_of(job)


def _log_table(context: Context, plan: Plan) -> None:
    """Gives the logger one row for each GPU, or in a plan for one kind of GPU, one for each candidate."""
    rows = []
    for choice in plan.gpus or plan.candidates:
        row = choice.as_dict()
        for key, value in row.pop("measured", {}).items():
            row[f"measured_{key}"] = value
        row["overrides"] = " ".join(row.get("overrides", ()))
        rows.append(row)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    context.emit({"table": "plan", "columns": columns, "rows": [[row.get(key) for key in columns] for row in rows]})


def _draw(context: Context, plan: Plan, title: str) -> None:
    """Draws the speed of each recipe against its memory. Only the listed candidates get a label."""
    points = []
    for number, candidate in enumerate(plan.candidates, 1):
        label = f"{candidate.ranks} x {candidate.estimate.hardware}" if plan.gpus else str(number)
        points.append(_point(candidate, label))
    points += [_point(candidate, "") for candidate in plan.others]
    if not points:
        return
    capacity_bytes = None
    if not plan.gpus:
        any_candidate = (plan.candidates or plan.others)[0]
        capacity_bytes = any_candidate.estimate.capacity_bytes
    path = draw_plan(points, capacity_bytes, title, context.folder)
    context.emit({"picture": "pareto", "path": str(path)})
    context.say(f"Picture: {path}")


def _point(candidate: Candidate, label: str) -> Point:
    estimate = candidate.estimate
    failed_for_real = candidate.measured is not None and candidate.measured.status != "ok"
    fits = estimate.verdict == "fits" and not failed_for_real
    return Point(candidate.needed_bytes, estimate.tokens_per_s, fits, label, " ".join(candidate.overrides))


def _give_training_command(context: Context, winner: Candidate) -> None:
    """Prints the command that trains with the winning recipe, and writes the same job as plan.yaml."""
    overrides = list(winner.overrides)
    if winner.ranks > 1:
        overrides.append(f"ranks={winner.ranks}")
    if context.job.splits_by_tokens and "micro_batch" not in keys_named_in(overrides):
        # Without this, the training would split its batches by tokens, which the plan has not estimated.
        overrides.append("micro_batch=null")

    kept_arguments = [text for text in context.arguments if not keys_named_in([text]) & _PLAN_KEYS]
    command = shlex.join(["python", "-m", "optforge", *kept_arguments, *overrides])
    kept_config = {key: value for key, value in context.config.items() if key not in _PLAN_KEYS}
    path = write_config(redacted(kept_config), overrides, context.folder / "plan.yaml")
    context.report(plan={"command": command, "config": str(path)}, metrics=predicted_metrics(winner.estimate))
    context.emit({"file": str(path)})
    from_file = shlex.join(["python", "-m", "optforge", "--config-dir", str(path.parent), "--config-name", path.stem])
    context.say(f"\nTo train:\n  {command}\nor, from its YAML:\n  {from_file}\n")
