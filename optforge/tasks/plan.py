"""task=plan."""

import math
import shlex
from dataclasses import fields, replace
from typing import Any

import torch

from optforge.jobs.context import Context
from optforge.jobs.job_workload import as_it_would_train, described, ranks_of, samples_of, workload_of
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

_OF_THE_PLAN = ("task", "plan", "estimate", "hardware", "ranks", "hydra", *(field.name for field in fields(Recipe)))


def run_task(context: Context) -> None:
    job = as_it_would_train(context.job)
    # As the job that trains under fp16_true would have it.
    optimizer = replace(job.optimizer, eps=job.optimizer.eps or 1e-4) if job.plan.allow_lossy else job.optimizer
    workload, interface = workload_of(replace(job, optimizer=optimizer))
    steps = math.ceil(job.epochs * len(samples_of(job, interface)) / job.batch_size) if job.epochs else job.steps
    ranks, fixed = _ranks(job), keys_named_in(context.arguments)
    where = "each GPU" if job.plan.hardware else f"{ranks} x {job.hardware['name']}"
    title = f"{described(job, interface)}, on {where}"
    context.say(f"Planning {title}\n")
    found = make_plan(workload, job.recipe, fixed, job.plan, job.hardware, ranks, steps, job.estimate.mode, job.device)
    context.report(plan=found.as_dict())
    if found.best or found.gpus:
        context.say(str(found))
    _show(context, found, title)
    if found.best is None:
        reason = found.why if found.gpus else "\n".join([found.why, *found.notes])
        context.emit({"status": "out_of_memory", "reason": reason})
    elif found.verdict is not None and not found.verdict.ok:
        context.emit({"status": "failed", "reason": f"The winner does not pass verify. {found.verdict.summary()}"})
    else:
        _hand_over(context, found.best)
    if found.verdict is not None:
        context.report(verify={"ok": found.verdict.ok, "causes": found.verdict.causes, "notes": found.verdict.notes})


def _ranks(job: Job) -> int:
    """With `auto`, a plan for this machine takes all its GPUs."""
    if job.ranks == "auto" and not read_hardware(job.hardware) and ":" not in job.device:
        return torch.cuda.device_count() if pick_device(job.device).type == "cuda" else ranks_of(job)
    return ranks_of(job)


def _show(context: Context, found: Plan, title: str) -> None:
    rows = [_flat(each.as_dict()) for each in found.gpus or found.candidates]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    context.emit({"table": "plan", "columns": columns, "rows": [[row.get(key) for key in columns] for row in rows]})
    numbered = enumerate(found.candidates, 1)
    labels = [f"{each.ranks} x {each.estimate.hardware}" if found.gpus else str(n) for n, each in numbered]
    points = [_point(each, label) for each, label in zip(found.candidates, labels, strict=True)]
    points += [_point(each, "") for each in found.others]
    if points:
        limit = None if found.gpus else (found.candidates or found.others)[0].estimate.capacity_bytes
        path = draw_plan(points, limit, title, context.folder)
        context.emit({"picture": "pareto", "path": str(path)})
        context.say(f"Picture: {path}")


def _point(candidate: Candidate, label: str) -> Point:
    found = candidate.estimate
    fits = found.verdict == "fits" and not (candidate.measured and candidate.measured.status != "ok")
    return Point(candidate.needed_bytes, found.tokens_per_s, fits, label, " ".join(candidate.overrides))


def _hand_over(context: Context, best: Candidate) -> None:
    own = [*best.overrides, f"ranks={best.ranks}"] if best.ranks > 1 else list(best.overrides)
    if context.job.splits_by_tokens and "micro_batch" not in keys_named_in(own):
        own.append("micro_batch=null")  # or the training would split its batches in a way of its own
    kept = [text for text in context.arguments if not keys_named_in([text]) & set(_OF_THE_PLAN)]
    command = shlex.join(["python", "-m", "optforge", *kept, *own])
    rest = {key: value for key, value in context.config.items() if key not in _OF_THE_PLAN}
    path = write_config(redacted(rest), own, context.folder / "plan.yaml")
    context.report(plan={"command": command, "config": str(path)}, metrics=predicted_metrics(best.estimate))
    context.emit({"file": str(path)})
    by_file = shlex.join(["python", "-m", "optforge", "--config-dir", str(path.parent), "--config-name", path.stem])
    context.say(f"\nTo train:\n  {command}\nor, from its YAML:\n  {by_file}\n")


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    measured = {f"measured_{key}": value for key, value in row.pop("measured", {}).items()}
    return row | measured | {"overrides": " ".join(row.get("overrides", ()))}
