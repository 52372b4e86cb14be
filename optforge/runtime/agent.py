"""torch's elastic agent, with a caller's say over when its ranks are killed and restarted.

It overrides two of the agent's protected hooks and sets its count of restarts; tests/jobs/test_recovery.py covers them.
"""

import multiprocessing
import os
import signal
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
from torch.distributed.elastic.agent.server import RunResult, WorkerGroup, WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Supervisor:
    """By default it lets the ranks run, and restarts none."""

    max_restarts = 0

    def wants_ranks_killed(self) -> bool:
        return False

    def on_failure(self, killed: str | None, can_restart: bool) -> bool:
        """Returns whether to restart. `killed` names the rank that a signal ended, if one did."""
        return False


class Agent(LocalElasticAgent):
    def __init__(self, ranks: int, function: Callable[..., Any], args: tuple[Any, ...], supervisor: Supervisor) -> None:
        meeting = RendezvousParameters("c10d", "127.0.0.1:0", uuid.uuid4().hex, 1, 1, local_addr="127.0.0.1")
        spec = WorkerSpec(
            role="rank",
            local_world_size=ranks,
            entrypoint=function,
            args=args,
            rdzv_handler=registry.get_rendezvous_handler(meeting),
            max_restarts=supervisor.max_restarts,
            monitor_interval=0.05,
            local_addr="127.0.0.1",
        )
        super().__init__(spec, DefaultLogsSpecs(log_dir=os.devnull), start_method="forkserver")
        self.supervisor, self.meeting = supervisor, spec.rdzv_handler
        self.interrupted = False
        self.killed: str | None = None
        self._ranks: dict[int, Any] = {}

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        pids = super()._start_workers(worker_group)
        children = {child.pid: child for child in multiprocessing.active_children()}
        self._ranks = {rank: children[pid] for rank, pid in pids.items() if pid in children}
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:  # the agent's own handler would give the ranks only 30 s to save
                signal.signal(number, self._on_signal)
        return pids

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        if self.supervisor.wants_ranks_killed():
            self._kill_ranks()
        result = super()._monitor_workers(worker_group)
        if result.is_failed():
            self.killed = self._first_killed()
            can_restart = self._remaining_restarts > 0
            if self.interrupted or not self.supervisor.on_failure(self.killed, can_restart):
                self._remaining_restarts = 0
        return result

    def _on_signal(self, *_: object) -> None:
        """The first asks the ranks to stop, and the second does not wait for them."""
        if self.interrupted:
            self._kill_ranks()
        self.interrupted = True
        for process in self._ranks.values():
            process.terminate()

    def _kill_ranks(self) -> None:
        for process in self._ranks.values():
            with suppress(psutil.NoSuchProcess):
                for member in [*psutil.Process(process.pid).children(recursive=True), process]:
                    member.kill()

    def _first_killed(self) -> str | None:
        """The agent reports whichever rank it saw end first, which may only have lost its peer."""
        for rank, process in self._ranks.items():
            if (process.exitcode or 0) < 0 and process.exitcode != -signal.SIGTERM:
                return f"Rank {rank} was killed by {signal.Signals(-process.exitcode).name}."
        return None
