"""Watches the ranks that a job has started: its time limit, ranks that go silent, and which failures restart."""

import time
from typing import NamedTuple

from optforge.recipe.job import Job
from optforge.reporting.events import Event, EventFile
from optforge.reporting.report import Report
from optforge.runtime.agent import Supervisor


class _Failure(NamedTuple):
    status: str
    reason: str


class JobSupervisor(Supervisor):
    """Applies a job's `timeout_s`, `stall_s` and `max_restarts`. The ranks' events pass through it to the report.

    Attributes:
        would_recur: Whether there has been a failure that a restart would only repeat, such as a refusal.
    """

    def __init__(self, job: Job, report: Report, events: EventFile) -> None:
        self.job = job
        self.report = report
        self.events = events
        self.max_restarts = job.max_restarts
        self.would_recur = False
        self._started = time.monotonic()
        self._last_heard = self._started
        self._why_killed: _Failure | None = None  # It is set when this supervisor has the ranks killed.

    def handle(self, event: Event) -> None:
        """Notes that the ranks are alive, and passes their event on."""
        self._last_heard = time.monotonic()
        if event.get("would_recur"):
            self.would_recur = True
        self.report.handle(event)

    def wants_ranks_killed(self) -> bool:
        job = self.job
        now = time.monotonic()
        if job.timeout_s and now - self._started > job.timeout_s:
            self._why_killed = _Failure("timeout", f"The job passed timeout_s={job.timeout_s:g}.")
            self.would_recur = True
        elif job.max_restarts and now - self._last_heard > job.stall_s:
            self._why_killed = _Failure("failed", f"The ranks stopped answering for stall_s={job.stall_s:g}.")
        return self._why_killed is not None

    def on_failure(self, killed: str | None, can_restart: bool) -> bool:
        self.events.drain(self.handle)
        cause = self._why_killed
        self._why_killed = None
        if cause is None and killed and not self.would_recur:
            hint = " The system may have run out of memory." if "SIGKILL" in killed else ""
            cause = _Failure("failed", killed + hint)
        if cause is not None:
            # This replaces whatever the other ranks have reported, since their errors only follow from it.
            self.report.results.update(status=cause.status, reason=cause.reason)

        if self.would_recur or not can_restart:
            return False
        self.report.restarting()
        self._last_heard = time.monotonic()
        return True
