"""torch's elastic agent for the ranks of one machine, with a caller's say over when they are killed and restarted.

torch's agent restarts its workers after any failure, and gives them 30 seconds after a signal. A job needs other rules:
a refusal is not worth a restart, a time limit has to end the ranks, and a checkpoint may take minutes to save. The
agent has no public hooks for that, so this subclass overrides the protected `_start_workers` and `_monitor_workers` and
sets `_remaining_restarts`. tests/jobs/test_recovery.py covers them.
"""

import multiprocessing
import os
import signal
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any

import psutil
from torch.distributed.elastic.agent.server import RunResult, WorkerGroup, WorkerSpec
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Supervisor:
    """Decides for the agent when ranks are killed and restarted. This base class lets them run, and restarts none."""

    max_restarts = 0

    def wants_ranks_killed(self) -> bool:
        """Returns whether to kill the ranks now. The agent asks every 50 ms."""
        return False

    def on_failure(self, killed: str | None, can_restart: bool) -> bool:
        """Is told that a rank has failed, and returns whether to restart all ranks.

        Args:
            killed: A sentence that names the rank that a signal ended, if one did.
            can_restart: Whether any of the `max_restarts` are left.
        """
        return False


class Agent(LocalElasticAgent):
    """Runs `function(*args)` in `ranks` processes from the fork server, which meet on the loopback address.

    Attributes:
        rendezvous: The handler of the ranks' store, which the caller shuts down after `run`.
        interrupted: Whether this process has got one of the `STOP_SIGNALS`.
        killed: After a failure, a sentence that names the rank that a signal ended, if one did.
    """

    def __init__(self, ranks: int, function: Callable[..., Any], args: tuple[Any, ...], supervisor: Supervisor) -> None:
        parameters = RendezvousParameters(
            backend="c10d",
            endpoint="127.0.0.1:0",  # Port 0 takes any free port.
            run_id=uuid.uuid4().hex,
            min_nodes=1,
            max_nodes=1,
            local_addr="127.0.0.1",
        )
        spec = WorkerSpec(
            role="rank",
            local_world_size=ranks,
            entrypoint=function,
            args=args,
            rdzv_handler=registry.get_rendezvous_handler(parameters),
            max_restarts=supervisor.max_restarts,
            monitor_interval=0.05,
            local_addr="127.0.0.1",
        )
        super().__init__(spec, DefaultLogsSpecs(log_dir=os.devnull), start_method="forkserver")
        self.supervisor = supervisor
        self.rendezvous = spec.rdzv_handler
        self.interrupted = False
        self.killed: str | None = None
        self._processes: dict[int, BaseProcess] = {}

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        pids = super()._start_workers(worker_group)
        children = {child.pid: child for child in multiprocessing.active_children()}
        self._processes = {rank: children[pid] for rank, pid in pids.items() if pid in children}
        if threading.current_thread() is threading.main_thread():
            # torch has just installed its own handlers, which would give the ranks only 30 seconds to save.
            for number in STOP_SIGNALS:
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
        """The first signal asks the ranks to stop, and the second kills them."""
        if self.interrupted:
            self._kill_ranks()
        self.interrupted = True
        for process in self._processes.values():
            process.terminate()

    def _kill_ranks(self) -> None:
        """Kills each rank together with its children, such as data loader workers."""
        for process in self._processes.values():
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
                process.kill()

    def _first_killed(self) -> str | None:
        """Finds a rank that a signal ended. The rank that torch reports may only have lost its peer."""
        for rank, process in self._processes.items():
            exit_code = process.exitcode or 0
            # A negative code is a signal's number. SIGTERM is how the agent itself stops the other ranks.
            if exit_code < 0 and exit_code != -signal.SIGTERM:
                return f"Rank {rank} was killed by {signal.Signals(-exit_code).name}."
        return None
