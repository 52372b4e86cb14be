"""Starts the ranks of a job on this machine through torch's elastic launcher."""

import logging
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import traceback
import uuid
from collections.abc import Callable
from multiprocessing import forkserver
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import psutil
import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from optforge.errors import RecipeError
from optforge.runtime.devices import usable_cores
from optforge.runtime.world import close_process_group, loopback_environment

# Ranks are forked from a server that has these imported, which makes a launch cost little more than one import.
_PRELOADED = ["torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.launcher.api"]


class RankDiedError(RuntimeError):
    pass


class RankKilledError(RankDiedError):
    pass


def default_ranks(sharding: str, device: torch.device) -> int:
    if sharding == "none":
        return 1
    if device.type == "cuda":
        return torch.cuda.device_count()
    return 4 if sharding == "hybrid" else 2


def start_server() -> None:
    """Returns at once. The server imports while the caller does other things."""
    multiprocessing.set_forkserver_preload(_PRELOADED)
    forkserver.ensure_running()


def launch(ranks: int, function: Callable[..., Any], *args: Any) -> list[Any]:
    """Run `function(*args)` on each of `ranks` fresh processes, and return their results by rank."""
    start_server()
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        monitor_interval=0.05,
        start_method="forkserver",
        logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
    )
    environment = {**os.environ, **loopback_environment()}
    environment.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // ranks)))
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    previous = logging.root.manager.disable
    logging.disable(logging.CRITICAL)  # the agent would print a traceback for a failure that the caller reports
    work = cloudpickle.dumps((function, args))
    # With the work pickled by value, the ranks need not import the user's script, which would run it again.
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    errors = Path(tempfile.mkdtemp(prefix="optforge-"))
    try:
        results = elastic_launch(config, _rank_main)(environment, os.getpid(), work, errors)
    except SignalException:
        raise KeyboardInterrupt from None
    except ChildFailedError as error:
        for rank, failure in error.failures.items():  # the cause of whatever the others then raised
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
                raise RankKilledError(f"Rank {rank} was killed by {failure.signal_name()}.") from error
        for file in sorted(errors.glob("*.error"), key=os.path.getmtime):
            raise pickle.loads(file.read_bytes()) from None
        rank, failure = error.get_first_failure()
        cause = f"was killed by {failure.signal_name()}" if failure.exitcode < 0 else f"exited with {failure.exitcode}"
        raise RankDiedError(f"Rank {rank} {cause}.") from error
    finally:
        shutil.rmtree(errors, ignore_errors=True)
        sys.modules["__main__"] = main
        logging.disable(previous)
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, handler)
    return [pickle.loads(results[rank]) for rank in range(ranks)]


def _rank_main(environment: dict[str, str], parent: int, work: bytes, errors: Path) -> bytes:
    # A forked rank has the environment of the first launch, plus what the agent has just set.
    from_agent = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    kept = {key: value for key, value in os.environ.items() if key.endswith(from_agent) or "TORCHELASTIC" in key}
    os.environ.clear()
    os.environ.update({**environment, **kept})
    torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
    threading.Thread(target=_exit_with, args=(psutil.Process(parent),), daemon=True).start()
    function, args = pickle.loads(work)
    try:
        result = cloudpickle.dumps(function(*args))
    except Exception as error:  # raised again in the caller
        told = (
            error
            if isinstance(error, RecipeError)
            else RuntimeError(f"Rank {os.environ['RANK']} failed:\n{traceback.format_exc()}")
        )
        draft = errors / f"{os.getpid()}.draft"
        draft.write_bytes(pickle.dumps(told))
        draft.rename(draft.with_suffix(".error"))
        os._exit(1)
    close_process_group()  # a forked process does not run atexit
    return result


def _exit_with(parent: psutil.Process) -> None:
    try:
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            threading.Event().wait(0.5)
    finally:
        os._exit(1)
