"""estimate.cases: many estimates in parallel, into one CSV."""

import multiprocessing
import shlex
import warnings
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

from optforge.errors import RecipeError, first_line
from optforge.estimate.estimator import Estimator
from optforge.jobs.context import Context
from optforge.jobs.job_workload import as_it_would_train, ranks_of, workload_of
from optforge.jobs.settle import settled_job
from optforge.recipe.job import Job
from optforge.recipe.loading import compose_config, short_errors
from optforge.reporting.csv_files import write_csv
from optforge.reporting.progress import progress
from optforge.runtime.devices import usable_cores
from optforge.runtime.quiet import no_logging

_FIGURES = ("peak_active_bytes", "peak_reserved_bytes", "step_time_ms", "tokens_per_s", "mfu", "bound", "verdict")
_SETTINGS = ("model", "batch_size", "seq_len", "image_size", "precision", "checkpointing", "hardware")
_COLUMNS = [*_SETTINGS, *_FIGURES, "status", "reason", "overrides"]
_MOST_WORKERS = 8


def run_cases(context: Context) -> None:
    cases = context.job.estimate.cases
    if context.job.estimate.check:
        raise RecipeError("estimate.check runs one step for real. Drop it, or drop estimate.cases.")
    jobs = [_job_of(context.arguments, case) for case in cases]
    times_here = any(job.hardware["name"] == "local" for job in jobs)  # and so needs the machine to itself
    workers, rows = 1 if times_here else min(usable_cores(), len(jobs), _MOST_WORKERS), []
    threads = (torch.get_num_threads() if times_here else 1,)
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), torch.set_num_threads, threads)
    try:
        with progress() as show:
            for case, row in zip(cases, pool.map(_row_of, jobs), strict=True):
                rows.append([(row | {"overrides": case}).get(column) for column in _COLUMNS])
                show("Estimating", len(rows), len(cases))
    finally:
        pool.shutdown(cancel_futures=True)
    path = write_csv(context.folder / "estimates.csv", _COLUMNS, rows)
    named = [dict(zip(_COLUMNS, row, strict=True)) for row in rows]
    context.report(estimate={"cases": named})
    context.emit({"table": "estimates", "columns": _COLUMNS, "rows": rows})
    context.emit({"file": str(path)})
    counts = Counter(row["verdict"] or row["status"] for row in named)
    context.say(f"{len(rows)} estimates ({', '.join(f'{what}: {n}' for what, n in counts.items())}) in {path}")
    if failed := [row for row in named if row["status"] == "failed"]:
        context.emit({"status": "failed", "reason": f"{failed[0]['overrides']}: {failed[0]['reason']}"})


def _job_of(arguments: Sequence[str], case: str) -> Job:
    flags = dict(text.split("=", 1) for text in arguments if text.startswith("--"))
    folder = Path(flags["--config-dir"]) if "--config-dir" in flags else None
    try:
        given = [text for text in arguments if not text.startswith("--")] + shlex.split(case)
        overrides = list({text.partition("=")[0]: text for text in given}.values())
        with short_errors():
            composed = compose_config(flags.get("--config-name", "config"), overrides, folder)
            config: Any = OmegaConf.to_container(composed, resolve=True)
        return settled_job(config, [*(f"{k}={v}" for k, v in flags.items()), *overrides], in_sweep=False)[0]
    except ValueError as error:
        raise RecipeError(f"In estimate.cases, '{case}': {error}") from None


def _row_of(job: Job) -> dict[str, Any]:
    row: dict[str, Any] = {"batch_size": job.batch_size}
    row |= {"seq_len": None if job.image_size else job.seq_len, "image_size": job.image_size}
    row |= {key: getattr(job.recipe, key).name for key in ("precision", "checkpointing")}
    row |= {"model": job.model.name or job.model.kind, "hardware": job.hardware["name"]}
    try:
        with warnings.catch_warnings(action="ignore"), no_logging():
            job = as_it_would_train(job)
            row["seq_len"] = row["seq_len"] and job.seq_len
            estimator = Estimator(workload_of(job)[0], job.hardware, job.estimate.mode, job.device)
            found = estimator.estimate(job.recipe, ranks_of(job))
    except Exception as error:  # one case must not cost the others their results
        return row | {"status": "refused" if isinstance(error, RecipeError) else "failed", "reason": first_line(error)}
    return row | {key: getattr(found, key) for key in _FIGURES} | {"status": "ok"}
