"""Runs one job from its config to its results.json. torch is imported only once the config has passed."""

import os
import signal
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from optforge.errors import RecipeError, file_problem
from optforge.jobs.settle import settled_job
from optforge.launch.save_dir import claim_save_dir
from optforge.recipe.job import Job, LoggerSettings, check_job_ranks
from optforge.recipe.limits import check_local_ranks
from optforge.recipe.recipe import check_hardware
from optforge.recipe.schema import parse
from optforge.reporting.events import EventFile
from optforge.reporting.report import Report
from optforge.reporting.results import Origin
from optforge.reporting.secrets import hiding
from optforge.tasks.compare import run_comparison


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def run_job(config: dict[str, Any], folder: Path, origin: Origin, expects_zero: bool = False) -> dict[str, Any]:
    """Returns the results. With `expects_zero`, DeepSpeed is imported once for this job and those after it."""
    with hiding(config, origin.arguments):
        if under_torchrun() and os.environ["RANK"] != "0":
            return {"status": _follow(config, origin)}
        return _lead(Report(config, folder, origin), expects_zero)


def _lead(report: Report, expects_zero: bool) -> dict[str, Any]:
    config, origin, in_sweep = report.results["config"], report.origin, report.origin.sweep is not None
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with ExitStack() as closing:
        closing.callback(signal.signal, signal.SIGTERM, before)
        try:
            claim_save_dir(config, closing)
            job, taken = settled_job(config, origin.arguments, in_sweep)
            report.results["config"] = dict(job.config)
            if taken:
                report.handle({"say": f"Taken from the checkpoint: {', '.join(taken)}"})
            if job.task == "compare":
                run_comparison(job, report.folder, report.results)
                return report.results
            _execute(job, _ranks(job), report, in_sweep, expects_zero)
        except RecipeError as error:
            report.fail("refused", str(error))
            if in_sweep:  # so that the sweep's group shows every job
                with suppress(RecipeError):
                    report.open(parse(LoggerSettings, config["logger"], "logger."))
        except OSError as error:
            report.fail("failed", file_problem(error, report.folder))
        except KeyboardInterrupt:
            EventFile(report.folder).drain(report.handle)  # torchrun stops this rank when another has failed
            report.fail("interrupted", "The job was interrupted.")
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        return report.close()


def _ranks(job: Job) -> int:
    starts_ranks = job.estimate.check or job.plan.measure if job.predicts else not under_torchrun()
    if starts_ranks and job.task != "inspect":
        check_local_ranks(job)

    from optforge.runtime.devices import machine_of, pick_device
    from optforge.runtime.launcher import default_ranks

    if job.predicts:
        if under_torchrun():
            raise RecipeError(f"task={job.task} is one process. Run it with python -m optforge and ranks=N.")
        return 1
    device = pick_device(job.device)
    check_hardware(job.recipe, machine_of(device))
    if under_torchrun():
        ranks = int(os.environ["WORLD_SIZE"])
        if job.ranks not in ("auto", ranks):
            raise RecipeError(f"ranks={job.ranks}, but torchrun started {ranks}. Drop ranks under torchrun.")
        if job.timeout_s or job.max_restarts:
            raise RecipeError(
                "timeout_s and max_restarts act on ranks that the job starts itself. Under torchrun drop them, and "
                "restart with torchrun --max-restarts=N and save.dir=DIR save.every=N resume=auto."
            )
    elif job.ranks == "auto":
        ranks = 1 if ":" in job.device else default_ranks(job.recipe, device)
    else:
        ranks = job.ranks
        if device.type == "cuda" and ranks > 1:
            pick_device(f"cuda:{ranks - 1}")
    check_job_ranks(job, ranks)
    return ranks


def _execute(job: Job, ranks: int, report: Report, in_sweep: bool, expects_zero: bool) -> None:
    import torch

    from optforge.launch.run_rank import run_launched, run_rank
    from optforge.launch.supervisor import JobSupervisor
    from optforge.runtime.launcher import RankDiedError, launch, start_server

    folder, events = report.folder, EventFile(report.folder)
    if under_torchrun() or job.predicts or not (ranks > 1 or in_sweep or job.timeout_s or job.max_restarts):
        if under_torchrun():
            _share_folder(job, folder)
        report.open(LoggerSettings("none") if job.task == "inspect" else job.logger, job.log_every)

        def handle(event: dict[str, Any]) -> None:
            if "status" in event:  # another rank may have failed first
                events.drain(report.handle)
            report.handle(event)

        run_rank(job, folder, handle, report.origin.arguments, report.results["config"])
        return
    shared = [f"optforge.tasks.{job.task}", "optforge.launch.run_rank"]
    # Beside a GPU, importing DeepSpeed may start CUDA, which a forked process cannot use.
    if (expects_zero or job.recipe.sharding.zero_stage) and not torch.cuda.is_available():
        shared.append("optforge.parallel.data.zero.preload")
    start_server(shared)
    report.open(job.logger, job.log_every)
    supervisor = JobSupervisor(job, report, events)
    try:
        with events.followed(supervisor.handle):
            launch(ranks, run_launched, job, folder, report.origin.arguments, supervisor=supervisor)
    except RankDiedError as error:
        report.fail("failed", str(error))
    except RuntimeError as error:  # a rank could not even write down why it failed
        lines = str(error).strip().splitlines()
        report.fail("failed", " ".join(dict.fromkeys([lines[0], lines[-1]])))
    except KeyboardInterrupt:
        if report.results["status"] == "failed" and not supervisor.would_recur:  # a rank only lost its stopped peer
            report.results["status"] = "ok"
        raise


def _follow(config: dict[str, Any], origin: Origin) -> str:
    """A rank of torchrun other than the first, which reports for all."""
    try:
        job, _ = settled_job(config, origin.arguments, origin.sweep is not None)
        _ranks(job)
    except RecipeError:
        return "ok"  # the first rank is refusing the same job, and torchrun would stop it if this one failed sooner
    if job.task == "compare":
        return "ok"
    from optforge.launch.run_rank import run_rank

    folder = _share_folder(job, None)
    return "ok" if run_rank(job, folder, EventFile(folder).emit) else "failed"


def _share_folder(job: Job, folder: Path | None) -> Path:
    from optforge.runtime.devices import pick_device
    from optforge.runtime.world import World

    return World(pick_device(job.device)).broadcast(folder)
