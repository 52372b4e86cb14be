"""Runs one job from its config to its results.json. torch is imported only once the config has passed."""

import os
import signal
from pathlib import Path
from typing import Any

from optforge.errors import RecipeError
from optforge.recipe.job import Job, check_job_ranks, parse_job
from optforge.recipe.rules import check_hardware
from optforge.reporting.events import EventFile
from optforge.reporting.report import Report


def under_torchrun() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def run_job(config: dict[str, Any], folder: Path, isolate: bool) -> str:
    """Returns the status. With `isolate`, even a job of one rank gets a process of its own."""
    if under_torchrun() and os.environ["RANK"] != "0":
        return _follow(config)
    report = Report(config, folder)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        job = parse_job({key: value for key, value in config.items() if key != "choices"})
        _execute(job, _ranks(job), folder, report, isolate)
    except RecipeError as error:
        report.fail("refused", str(error))
    except KeyboardInterrupt:
        EventFile(folder).drain(report.handle)  # torchrun stops this rank when another has failed
        report.fail("interrupted", "The job was interrupted.")
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        return report.close()["status"]
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _ranks(job: Job) -> int:
    from optforge.runtime.devices import machine_of, pick_device
    from optforge.runtime.launcher import default_ranks

    device = pick_device(job.device)
    check_hardware(job.recipe, machine_of(device))
    if under_torchrun():
        ranks = int(os.environ["WORLD_SIZE"])
        if job.ranks not in ("auto", ranks):
            raise RecipeError(f"ranks={job.ranks}, but torchrun started {ranks}. Drop ranks under torchrun.")
    elif job.ranks == "auto":
        ranks = 1 if ":" in job.device else default_ranks(job.recipe.sharding.name, device)
    else:
        ranks = job.ranks
        if device.type == "cuda" and ranks > 1:
            pick_device(f"cuda:{ranks - 1}")
    check_job_ranks(job, ranks)
    return ranks


def _execute(job: Job, ranks: int, folder: Path, report: Report, isolate: bool) -> None:
    from optforge.runtime.launcher import RankDiedError, RankKilledError, launch, start_server
    from optforge.tasks.rank import run_launched, run_rank

    events = EventFile(folder)
    if under_torchrun() or (ranks == 1 and not isolate):
        if under_torchrun():
            _share_folder(job, folder)
        report.open(job)

        def handle(event: dict[str, Any]) -> None:
            if "status" in event:  # another rank may have failed first
                events.drain(report.handle)
            report.handle(event)

        run_rank(job, folder, handle)
        return
    start_server()
    report.open(job)
    try:
        with events.followed(report.handle):
            launch(ranks, run_launched, job, folder)
    except RankKilledError as error:
        hint = " The system may have run out of memory." if "SIGKILL" in str(error) else ""
        report.results.update(status="failed", reason=f"{error}{hint}")
    except RankDiedError as error:
        report.fail("failed", str(error))


def _follow(config: dict[str, Any]) -> str:
    """A rank of torchrun other than the first, which reports for all."""
    try:
        job = parse_job({key: value for key, value in config.items() if key != "choices"})
        _ranks(job)
    except RecipeError:
        return "ok"  # the first rank is refusing the same job, and torchrun would stop it if this one failed sooner
    from optforge.tasks.rank import run_rank

    folder = _share_folder(job, None)
    return "ok" if run_rank(job, folder, EventFile(folder).emit) else "failed"


def _share_folder(job: Job, folder: Path | None) -> Path:
    from optforge.runtime.devices import pick_device
    from optforge.runtime.world import World

    return World(pick_device(job.device)).broadcast(folder)
