"""The ranks of a job, and the ways in which they communicate.

A `World` is a set of ranks with two process groups. Tensors travel on one, which is NCCL on GPUs. Small messages, such
as counts, flags and pickled objects, travel on a gloo group, so that they never wait for a GPU.

The first `World` of a process opens the default process group, unless the user's script or a trainer has, and arranges
to close it at exit. All further groups are made once, and are shared by the runs of the process.
"""

import atexit
import copy
import faulthandler
import os
import pickle
import socket
import sys
import time
import weakref
from array import array
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from optforge.errors import RecipeError
from optforge.runtime import private_distributed
from optforge.runtime.pickles import unpickle
from optforge.runtime.rendezvous import Rendezvous, meet

_NCCL_TIMEOUT = timedelta(minutes=10)  # This is NCCL's own. torch would give a group that also has gloo 30 minutes.
_EXIT_WAIT_S = 60


@dataclass
class _ProcessState:
    restarts: int = 0  # The ranks agree on this count when they meet.
    failed: bool = False
    opened_for_itself: bool = False  # Whether optforge has opened the default group, for this process alone.


_state = _ProcessState()
# The groups that have been made beside each default group, by their purpose and their members.
_groups: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()

# This is true while the estimator traces a run in this process. That run must not communicate with the real ranks.
tracing_alone = ContextVar("tracing_alone", default=False)


def launched_ranks() -> int:
    """Returns the size of the process group that exists, or that a launcher such as torchrun has prepared."""
    if tracing_alone.get():
        return 1
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", 1))


def ranks_are_running() -> bool:
    """Returns whether the user or a launcher has set up ranks. A group that optforge has opened for itself is none."""
    return launched_ranks() > 1 or (dist.is_initialized() and not _state.opened_for_itself)


def loopback_environment() -> dict[str, str]:
    """Returns the variables that keep the ranks of one machine off the network. A value that the user has set stays."""
    loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
    return {key: os.environ.get(key, loopback) for key in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}


class World:
    """A set of ranks. Every method that communicates is a collective, which all of its members have to call.

    Args:
        device: This rank's device. A GPU becomes torch's current device.
        alone: Whether this is a world of one rank that needs no process group, even if the process has one.

    Attributes:
        rank: This rank's index among the members.
        size: The number of members.
        local_size: The number of the job's ranks on this machine.
        members: The members' ranks in the default process group.
        group: The process group for tensors. None is the default group.
        control: The gloo group for messages.
    """

    def __init__(self, device: torch.device, *, alone: bool = False) -> None:
        self.device = device
        self.rank = 0
        self.size = 1
        self.local_size = 1
        self.members: Sequence[int] = [0]
        self.group: Any = None
        self.control: Any = None
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if alone:
            return

        if not dist.is_initialized():
            _open_process_group(device)
        elif dist.group.WORLD not in _groups:
            _join_process_group()
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        self.members = range(self.size)
        self.control = _group("control", self.members, device)

    def reconnect(self) -> None:
        """Moves the world of all ranks to the default process group that `reopen_process_group` has opened."""
        self.control = _group("control", self.members, self.device)

    def subset(self, choices: Iterable[Sequence[int]]) -> "World | None":
        """Makes groups for each of these sets of ranks, and returns the world of the set that has this rank.

        All ranks of the job call it with the same sets. With `[[0, 1], [2, 3]]`, rank 2 becomes rank 0 of a world of
        two.
        """
        own_subset = None
        for members in choices:
            group = _group("tensors", members, self.device)
            control = _group("control", members, self.device)
            if self.rank in members:
                own_subset = copy.copy(self)
                own_subset.members = members
                own_subset.rank = members.index(self.rank)
                own_subset.size = len(members)
                own_subset.group = group
                own_subset.control = control
        return own_subset

    def for_background(self) -> "World":
        """Returns the same ranks for a second thread, whose messages must not mix with those of this one."""
        other = copy.copy(self)
        other.control = _group("background", self.members, self.device) if self.size > 1 else None
        return other

    def on_each(self, function: Callable[[], Any]) -> list[Any]:
        """Calls `function` on every rank, and returns all results by rank.

        If it raises a `RecipeError` on any rank, all ranks raise that error, so that none is left waiting.
        """
        try:
            own_outcome = function()
        except RecipeError as error:
            own_outcome = error
        outcomes = self.gather(own_outcome)
        for outcome in outcomes:
            if isinstance(outcome, RecipeError):
                raise outcome
        return outcomes

    def on_first(self, function: Callable[[], Any]) -> Any:
        """Calls `function` on rank 0 alone. Every rank gets its result, or raises its `RecipeError`."""
        outcomes = self.on_each(function if self.rank == 0 else lambda: None)
        return outcomes[0]

    def exchange(self, *numbers: float) -> list[list[float]]:
        """Returns every rank's `numbers`, by rank. It takes one collective, where `gather` takes two."""
        if self.size == 1:
            return [list(numbers)]
        # The numbers live in Python arrays that the tensors only view, so that no tensor's value has to be read.
        rows = [array("d", numbers) for _ in range(self.size)]
        received = [torch.frombuffer(row, dtype=torch.float64) for row in rows]
        sent = torch.frombuffer(array("d", numbers), dtype=torch.float64)
        dist.all_gather(received, sent, group=self.control)
        return [list(row) for row in rows]

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's `value`, by rank. CUDA tensors in them arrive on this rank's device."""
        if self.size == 1:
            return [value]
        messages = [b""] * self.size
        dist.all_gather_object(messages, pickle.dumps(value), group=self.control)
        return [unpickle(message, self.device) for message in messages]

    def broadcast(self, value: Any, source: int = 0) -> Any:
        """Returns the `value` of rank `source`. CUDA tensors in it arrive on this rank's device."""
        if self.size == 1:
            return value
        is_source = self.rank == source
        messages = [pickle.dumps(value) if is_source else b""]
        dist.broadcast_object_list(messages, self.members[source], group=self.control)
        return value if is_source else unpickle(messages[0], self.device)

    def sum(self, tensor: Tensor, group: Any = None) -> Tensor:
        """Sums `tensor` over the ranks in place, and returns it. `group` replaces this world's group for tensors."""
        if self.size > 1:
            dist.all_reduce(tensor, group=group or self.group)
        return tensor

    def merge_parts(self, tensor: Tensor) -> Tensor:
        """Completes, in place, a contiguous tensor of which each rank has filled its own part and left the rest zero.

        The ranks add up its bytes, because neither gloo nor NCCL can add every dtype: int16 is one that they refuse.
        Only one rank has a nonzero value for each byte, so the sum is an exact copy.
        """
        if tensor.numel():
            self.sum(tensor.view(-1).view(torch.uint8))
        return tensor

    def copy_from_first(self, tensor: Tensor, source: int = 0) -> None:
        """Overwrites `tensor` with that of rank `source`. It may be on any device, and travels as bytes."""
        if self.size > 1 and tensor.numel():
            staged = tensor.detach().to(self.device).contiguous()
            dist.broadcast(staged.view(-1).view(torch.uint8), self.members[source], self.group)
            tensor.data.copy_(staged)


def close_process_group() -> None:
    """Destroys the default process group and all others, if there are any."""
    _groups.clear()
    _state.opened_for_itself = False
    if dist.is_initialized():
        dist.destroy_process_group()


def reopen_process_group(store: dist.Store, rank: int, size: int, device: torch.device) -> None:
    """Replaces process groups that have been aborted by a new default group, whose ranks meet in `store`."""
    if device.type == "cuda":
        _groups.clear()
        private_distributed.abort_all_groups()
    else:
        close_process_group()
    backend, timeout = _backend_and_timeout(device)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def note_failure() -> None:
    """Notes that this rank has failed. The others may be waiting for it, so it must not wait for them at exit."""
    _state.failed = True


def restart_count() -> int:
    """Returns how often a launcher has restarted the job's ranks."""
    return max(_state.restarts, int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)))


def _group(purpose: Literal["tensors", "control", "background"], members: Sequence[int], device: torch.device) -> Any:
    """Returns the process group of `members` for this purpose. The first call makes it, and is a collective."""
    groups = _groups.setdefault(dist.group.WORLD, {})
    key = (purpose, *members)
    if key in groups:
        return groups[key]
    if purpose == "tensors":
        groups[key] = dist.new_group(list(members))
        if dist.get_rank() in members:
            # torch does not pass the default group's timeout on to a new group.
            private_distributed.set_timeout(groups[key], private_distributed.timeout_of(dist.group.WORLD, device))
    else:
        groups[key] = _new_gloo_group(members)
    return groups[key]


def _new_gloo_group(members: Sequence[int]) -> Any:
    """Makes a gloo group with no call to NCCL on any rank.

    After `init_process_group(device_id=...)`, torch makes new groups with ncclCommSplit, which all ranks have to call.
    The ranks outside a new group call it even if that is a gloo group, whose members do not, and then wait for ever.
    torch leaves the call out while the default group is bound to no device.
    """
    default: Any = dist.group.WORLD
    bound_device = default.bound_device_id
    default.bound_device_id = None
    try:
        return dist.new_group(list(members), backend="gloo")
    finally:
        default.bound_device_id = bound_device


def _join_process_group() -> None:
    """Prepares for gloo groups beside a process group that the user's script or a trainer has opened."""
    if dist.get_world_size() == 1:
        return
    store = private_distributed.default_store()
    rendezvous = meet(store, dist.get_rank(), dist.get_world_size(), _master_of(store), restart_count())
    _choose_interface(rendezvous)


def _master_of(store: Any) -> str:
    """Returns the first node's name. A script that passes `init_method="tcp://..."` has it only in its store."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        return store.host
    return os.environ.get("MASTER_ADDR", "localhost")


def _choose_interface(rendezvous: Rendezvous) -> None:
    if rendezvous.interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", rendezvous.interface)


def _backend_and_timeout(device: torch.device) -> tuple[str, timedelta | None]:
    if device.type == "cuda":
        return "cpu:gloo,cuda:nccl", _NCCL_TIMEOUT
    return "gloo", None


def _open_process_group(device: torch.device) -> None:
    """Opens the default group: of the ranks that a launcher has started, or else of this process alone."""
    backend, timeout = _backend_and_timeout(device)
    if "WORLD_SIZE" not in os.environ:
        os.environ.update(loopback_environment())
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
        _state.opened_for_itself = True
    else:
        try:
            store, rank, size = next(dist.rendezvous("env://"))
            rendezvous = meet(store, rank, size, os.environ["MASTER_ADDR"], restart_count())
            _state.restarts = rendezvous.restarts
            _choose_interface(rendezvous)
            dist.init_process_group(backend, store=rendezvous.store, rank=rank, world_size=size, timeout=timeout)
        except (ValueError, TimeoutError, dist.DistNetworkError, dist.DistStoreError) as error:
            raise RecipeError(
                f"The ranks cannot meet: {str(error).splitlines()[0]}\n"
                "Start them with torchrun and a free --master-port, or unset WORLD_SIZE."
            ) from None
    atexit.register(_leave, device)  # A gloo group that is left open can abort the process at exit.


def _leave(device: torch.device) -> None:
    """Closes the process groups at exit, without waiting for ranks that may never come.

    Destroying an NCCL group waits for the other ranks. After a failure those are waiting in a collective, and since no
    process has exited yet, no launcher ends them. So NCCL's groups are aborted.
    """
    if not dist.is_initialized():
        return
    ended_by_exception = hasattr(sys, "last_value")
    failed = _state.failed or ended_by_exception
    if failed and dist.get_world_size() > 1:
        # If gloo waits too, this prints where, and ends the process.
        faulthandler.dump_traceback_later(_EXIT_WAIT_S, exit=True, file=2)
    if device.type == "cuda":
        # Even without a known failure the wait has a limit, because a `sys.exit(1)` cannot be seen from here.
        _finish_queued_work(device, 0 if failed else _EXIT_WAIT_S)
        _groups.clear()
        private_distributed.abort_all_groups()
    else:
        close_process_group()


def _finish_queued_work(device: torch.device, seconds: float) -> None:
    """Waits until the GPU's current stream is idle, or for `seconds` at most."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not torch.cuda.current_stream(device).query():
        time.sleep(0.01)
