"""Runs one job, from its config to its results.json.

One process leads the job: it checks the config, owns the `Report`, and writes the results. The ranks run in one of
three ways:

- In this process, for a job of one rank, and for a task that only predicts.
- In child processes that this one starts and supervises. That is so for several ranks, for the jobs of a sweep, and for
  a job with a time limit or restarts.
- In processes that torchrun has started. Then rank 0 leads, and the others follow it.

torch is imported only inside functions, once the config has passed, so that a mistake is reported at once.
"""

import os
import signal
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from optforge.errors import RecipeError, file_problem
from optforge.jobs.settle import settled_job
from optforge.launch.save_dir import claim_save_dir
from optforge.recipe.given import is_given
from optforge.recipe.job import Job, check_job_ranks
from optforge.recipe.limits import check_local_ranks
from optforge.recipe.recipe import check_hardware, runs_alone
from optforge.recipe.schema import parse
from optforge.recipe.settings import LoggerSettings
from optforge.reporting.events import Event, EventFile
from optforge.reporting.report import Report
from optforge.reporting.results import Origin
from optforge.reporting.secrets import hiding
from optforge.runtime.start_up import skip_collection_at_exit
from optforge.tasks.compare import run_comparison


def under_torchrun() -> bool:
    """Returns whether this process is a rank that torchrun, or a launcher with the same variables, has started."""
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def run_job(config: dict[str, Any], folder: Path, origin: Origin, expects_zero: bool = False) -> dict[str, Any]:
    """Runs a job, and returns its results. A refusal or a failure is not raised, but is the results' "status".

    Args:
        config: The job's resolved config.
        folder: Its output folder.
        origin: How it was asked for.
        expects_zero: Whether a later job of the sweep uses DeepSpeed, which the fork server then imports once for all.
    """
    with hiding(config, origin.arguments):
        if under_torchrun() and os.environ["RANK"] != "0":
            return {"status": _follow(config, origin)}
        return _lead(Report(config, folder, origin), expects_zero)


def _lead(report: Report, expects_zero: bool) -> dict[str, Any]:
    config = report.results["config"]
    in_sweep = report.origin.sweep is not None
    with ExitStack() as cleanup:
        # SIGTERM raises KeyboardInterrupt, as Ctrl-C does, so that the results are still written.
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        cleanup.callback(signal.signal, signal.SIGTERM, previous_handler)
        try:
            claim_save_dir(config, cleanup)
            job, taken_keys = settled_job(config, report.origin.arguments, in_sweep)
            report.results["config"] = dict(job.config)
            if taken_keys:
                report.handle({"say": f"Taken from the checkpoint: {', '.join(taken_keys)}"})
            if job.task == "compare":
                run_comparison(job, report.folder, report.results)
                return report.results

            ranks = _count_ranks(job)
            needs_supervisor = ranks > 1 or in_sweep or job.timeout_s or job.max_restarts
            if under_torchrun() or job.predicts or not needs_supervisor:
                _run_in_this_process(job, report)
            else:
                _run_in_child_processes(job, ranks, report, expects_zero)
        except RecipeError as error:
            report.fail("refused", str(error))
            if in_sweep:
                # A refused job gets a W&B run too, so that the sweep's group shows every job.
                with suppress(RecipeError):
                    report.open(parse(LoggerSettings, config["logger"], "logger."))
        except OSError as error:
            report.fail("failed", file_problem(error, report.folder))
        except KeyboardInterrupt:
            # torchrun also stops this rank when another one has failed. That rank has then left the cause in the file.
            EventFile(report.folder).drain(report.handle)
            report.fail("interrupted", "The job was interrupted.")
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Nothing may interrupt the writing of the results.
        return report.close()


def _count_ranks(job: Job) -> int:
    """Returns the number of processes that run the job, and refuses a job that this machine cannot run."""
    if _starts_ranks(job):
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
        names_one_gpu = ":" in job.device
        if names_one_gpu:
            ranks = 1
        elif job.auto and device.type == "cuda":
            ranks = _gpus_to_plan_for(job)
        else:
            ranks = default_ranks(job.recipe, device)
    else:
        ranks = job.ranks
        if device.type == "cuda" and ranks > 1:
            pick_device(f"cuda:{ranks - 1}")  # It refuses more ranks than there are GPUs.
    has_open_layout = job.auto and not _sets_sharding(job) and ":" not in job.device
    if not has_open_layout:
        check_job_ranks(job, ranks)
    return ranks


def _gpus_to_plan_for(job: Job) -> int:
    """Returns the most GPUs of this machine that the job's batch and the user's part of its layout can take."""
    import torch

    count = torch.cuda.device_count()
    if not runs_alone(job.recipe):
        return count
    if _sets_sharding(job):
        return 1
    return max(gpus for gpus in range(1, count + 1) if job.batch_size % gpus == 0)


def _sets_sharding(job: Job) -> bool:
    return is_given("sharding", job.given) or job.recipe.sharding.is_on


def _starts_ranks(job: Job) -> bool:
    """Returns whether this process will start the job's ranks on this machine."""
    if job.task == "inspect":
        return False
    if job.predicts:
        return bool(job.estimate.check or job.plan.measure)  # These run real steps beside their predictions.
    return not under_torchrun()


def _run_in_this_process(job: Job, report: Report) -> None:
    from optforge.launch.run_rank import run_rank

    if under_torchrun():
        _broadcast_folder(job, report.folder)
    if job.predicts:
        skip_collection_at_exit()
    logger = LoggerSettings("none") if job.task == "inspect" else job.logger
    report.open(logger, job.log_every)
    events_of_other_ranks = EventFile(report.folder)

    def handle(event: Event) -> None:
        if "status" in event:
            # This rank has failed. If another one failed first, that is the cause to report.
            events_of_other_ranks.drain(report.handle)
        report.handle(event)

    run_rank(job, report.folder, handle, report.origin.arguments, report.results["config"])


def _run_in_child_processes(job: Job, ranks: int, report: Report, expects_zero: bool) -> None:
    import torch

    from optforge.launch.run_rank import run_launched
    from optforge.launch.supervisor import JobSupervisor
    from optforge.runtime.launcher import RankDiedError, launch, start_server

    preloaded = [f"optforge.tasks.{job.task}", "optforge.launch.run_rank"]
    # Beside a GPU, importing DeepSpeed may start CUDA, which a forked process cannot use.
    if (expects_zero or job.recipe.sharding.zero_stage) and not torch.cuda.is_available():
        preloaded.append("optforge.parallel.data.zero.preload")
    start_server(preloaded)  # The server imports while W&B starts.
    report.open(job.logger, job.log_every)

    events = EventFile(report.folder)
    supervisor = JobSupervisor(job, report, events)
    try:
        with events.followed(supervisor.handle):
            launch(ranks, run_launched, job, report.folder, report.origin.arguments, supervisor=supervisor)
    except RankDiedError as error:
        report.fail("failed", str(error))
    except RuntimeError as error:
        # A rank could not even report why it failed. The first line names the rank, and the last has the exception.
        lines = str(error).strip().splitlines()
        report.fail("failed", " ".join(dict.fromkeys([lines[0], lines[-1]])))
    except KeyboardInterrupt:
        if report.results["status"] == "failed" and not supervisor.would_recur:
            # A rank has only lost a peer that stopped sooner, so the job counts as interrupted and not as failed.
            report.results["status"] = "ok"
        raise


def _follow(config: dict[str, Any], origin: Origin) -> str:
    """Runs a rank of torchrun other than the first, and returns its status. The first rank reports for all."""
    try:
        job, _ = settled_job(config, origin.arguments, origin.sweep is not None)
        _count_ranks(job)
    except RecipeError:
        # The first rank is refusing the same job. If this one failed sooner, torchrun would stop it before it said why.
        return "ok"
    if job.task == "compare":
        return "ok"

    from optforge.launch.run_rank import run_rank

    folder = _broadcast_folder(job, None)
    succeeded = run_rank(job, folder, EventFile(folder).emit)
    return "ok" if succeeded else "failed"


def _broadcast_folder(job: Job, folder: Path | None) -> Path:
    """Returns the first rank's output folder on every rank of torchrun. The others pass None."""
    from optforge.runtime.devices import pick_device
    from optforge.runtime.world import World

    return World(pick_device(job.device)).broadcast(folder)
