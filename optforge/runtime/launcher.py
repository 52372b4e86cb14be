"""Starts the ranks of a job on this machine through torch's elastic launcher."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import forkserver
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import psutil
import torch
from torch.distributed.elastic.multiprocessing import SignalException

from optforge.errors import RecipeError
from optforge.recipe.layout import Layout
from optforge.recipe.recipe import Recipe, runs_alone
from optforge.runtime.agent import STOP_SIGNALS, Agent, Supervisor
from optforge.runtime.devices import usable_cores
from optforge.runtime.pickles import unpickle
from optforge.runtime.quiet import no_logging
from optforge.runtime.world import close_process_group, loopback_environment

# Ranks are forked from a server that has these imported, which makes a launch cost little more than one import.
_PRELOADED = ["torch", "torch._dynamo", "torch.distributed.fsdp", "optforge.runtime.launcher"]


class RankDiedError(RuntimeError):
    pass


def default_ranks(recipe: Recipe, device: torch.device) -> int:
    if runs_alone(recipe):
        return 1
    if device.type == "cuda":
        return torch.cuda.device_count()
    return Layout.least(recipe).ranks * (4 if recipe.sharding.is_hybrid else 2 if recipe.sharding.is_on else 1)


def start_server(modules: Iterable[str] = ()) -> None:
    """Returns at once. The server imports while the caller does other things. The first call decides what."""
    multiprocessing.set_forkserver_preload([*_PRELOADED, *modules])
    with _signals_restored():
        if threading.current_thread() is threading.main_thread():
            # The server inherits this. It has to outlast a SIGTERM to the whole group, while the ranks save.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        forkserver.ensure_running()


def launch(ranks: int, function: Callable[..., Any], *args: Any, supervisor: Supervisor | None = None) -> list[Any]:
    """Run `function(*args)` on each of `ranks` fresh processes, and return their results by rank."""
    start_server()
    environment = {**os.environ, **loopback_environment()}
    environment.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // ranks)))
    work = cloudpickle.dumps((function, args))
    with tempfile.TemporaryDirectory(prefix="optforge-") as errors, _signals_restored(), no_logging(), _without_main():
        agent = Agent(ranks, _rank_main, (environment, os.getpid(), work, Path(errors)), supervisor or Supervisor())
        try:
            result = agent.run()
        except SignalException:
            raise KeyboardInterrupt from None
        finally:
            agent.meeting.shutdown()
        if agent.interrupted:
            raise KeyboardInterrupt
        if not result.is_failed():
            current_gpu = torch.device("cuda")
            return [unpickle(result.return_values[rank], current_gpu) for rank in range(ranks)]
        if not agent.killed:  # or that is the cause of whatever the others then raised
            for file in sorted(Path(errors).glob("*.error"), key=os.path.getmtime):
                raise pickle.loads(file.read_bytes())
        codes = [f"Rank {rank} exited with {failure.exitcode}." for rank, failure in result.failures.items()]
        raise RankDiedError(agent.killed or next(iter(codes), "A rank stopped."))


@contextmanager
def _signals_restored() -> Iterator[None]:
    handlers = {number: signal.getsignal(number) for number in (*STOP_SIGNALS, signal.SIGQUIT)}
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, handler)


@contextmanager
def _without_main() -> Iterator[None]:
    # With the work pickled by value, the ranks need not import the user's script, which would run it again.
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _rank_main(environment: dict[str, str], parent: int, work: bytes, errors: Path) -> bytes:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the agent passes Ctrl-C on as SIGTERM
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # A forked rank has the environment of the first launch, plus what the agent has just set.
    from_agent = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    kept = {key: value for key, value in os.environ.items() if key.endswith(from_agent) or "TORCHELASTIC" in key}
    os.environ.clear()
    os.environ.update({**environment, **kept})
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    threading.Thread(target=_exit_with, args=(psutil.Process(parent),), daemon=True).start()
    if hasattr(os, "SCHED_BATCH"):
        # A woken gloo thread would preempt the holder of its lock and then spin, for milliseconds a collective.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gc.freeze()  # or every collection would walk, and so copy, all that the server imported
    function, args = unpickle(work, _own_gpu())
    try:
        result = cloudpickle.dumps(function(*args))
    except Exception as error:  # raised again in the caller
        failure = RuntimeError(f"Rank {os.environ['RANK']} failed:\n{traceback.format_exc()}")
        told = error if isinstance(error, RecipeError) else failure
        draft = errors / f"{os.getpid()}.draft"
        draft.write_bytes(pickle.dumps(told))
        draft.rename(draft.with_suffix(".error"))
        os._exit(1)
    close_process_group()  # a forked process does not run atexit
    return result


def _own_gpu() -> torch.device:
    """Where the caller's CUDA tensors go. Ranks that train on the CPU may be more than the GPUs."""
    gpus = max(1, torch.cuda.device_count())
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)


def _exit_with(parent: psutil.Process) -> None:
    try:
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            threading.Event().wait(0.2)
    finally:
        os._exit(1)
