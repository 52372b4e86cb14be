"""Watches the ranks that a job has started: its time limit, ranks that go silent, and which failures restart."""

import time

from optforge.recipe.job import Job
from optforge.reporting.events import Event, EventFile
from optforge.reporting.report import Report
from optforge.runtime.agent import Supervisor


class JobSupervisor(Supervisor):
    def __init__(self, job: Job, report: Report, events: EventFile) -> None:
        self.job, self.report, self.events = job, report, events
        self.max_restarts = job.max_restarts
        self._started = self._last_heard = time.monotonic()
        self._own_verdict: tuple[str, str] | None = None  # why this supervisor killed the ranks
        self.would_recur = False

    def handle(self, event: Event) -> None:
        self._last_heard = time.monotonic()
        self.would_recur |= bool(event.get("would_recur"))
        self.report.handle(event)

    def wants_ranks_killed(self) -> bool:
        job, now = self.job, time.monotonic()
        if job.timeout_s and now - self._started > job.timeout_s:
            self._own_verdict, self.would_recur = ("timeout", f"The job passed timeout_s={job.timeout_s:g}."), True
        elif job.max_restarts and now - self._last_heard > job.stall_s:
            self._own_verdict = "failed", f"The ranks stopped answering for stall_s={job.stall_s:g}."
        return self._own_verdict is not None

    def on_failure(self, killed: str | None, can_restart: bool) -> bool:
        self.events.drain(self.handle)
        verdict, self._own_verdict = self._own_verdict, None
        if verdict is None and killed and not self.would_recur:
            verdict = "failed", f"{killed} The system may have run out of memory." if "SIGKILL" in killed else killed
        if verdict:  # what the other ranks then raised only follows from it
            self.report.results.update(status=verdict[0], reason=verdict[1])
        if self.would_recur or not can_restart:
            return False
        self.report.restarting()
        self._last_heard = time.monotonic()
        return True
