"""The ranks of a job, and the ways in which they talk."""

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
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from optforge.errors import RecipeError
from optforge.runtime import private
from optforge.runtime.meeting import Meeting, meet
from optforge.runtime.pickles import unpickle

_NCCL_TIMEOUT = timedelta(minutes=10)  # NCCL's own; torch gives a group that also has gloo 30
_EXIT_WAIT_S = 60

_state = SimpleNamespace(restarts=0, failed=False)
_groups: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()


tracing_alone = ContextVar("tracing_alone", default=False)  # while a rank traces a run of its own


def launched_ranks() -> int:
    """The size of the process group that exists, or that a launcher such as torchrun has prepared."""
    if tracing_alone.get():
        return 1
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def loopback_environment() -> dict[str, str]:
    """Keeps the ranks of one machine off the network."""
    name = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
    return {key: os.environ.get(key, name) for key in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")}


class World:
    """Tensors travel on the default group. Messages have a gloo group of their own, so they never wait for a GPU."""

    def __init__(self, device: torch.device, *, alone: bool = False) -> None:
        self.device = device
        self.rank, self.size, self.local_size = 0, 1, 1
        self.members: Sequence[int] = [0]  # their ranks in the default group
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
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        self.members = range(self.size)
        self.control = _group("control", self.members, device)

    def subset(self, choices: Iterable[Sequence[int]]) -> "World | None":
        """The one of these sets of ranks that this rank is in. All ranks call it, with the same sets."""
        found = None
        for members in choices:
            groups = [_group(purpose, members, self.device) for purpose in ("tensors", "control")]
            if self.rank in members:
                found = copy.copy(self)
                found.members, found.rank, found.size = members, members.index(self.rank), len(members)
                found.group, found.control = groups
        return found

    def for_background(self) -> "World":
        """The same ranks, for a second thread, whose messages must not mix with this one's."""
        other = copy.copy(self)
        other.control = _group("background", self.members, self.device) if self.size > 1 else None
        return other

    def on_each(self, function: Callable[[], Any]) -> list[Any]:
        """Every rank's result. If any rank is refused, all are, so that none waits for it."""
        try:
            outcome = function()
        except RecipeError as error:
            outcome = error
        outcomes = self.gather(outcome)
        for outcome in outcomes:
            if isinstance(outcome, RecipeError):
                raise outcome
        return outcomes

    def on_first(self, function: Callable[[], Any]) -> Any:
        return self.on_each(function if self.rank == 0 else lambda: None)[0]

    def exchange(self, *numbers: float) -> list[list[float]]:
        """Every rank's numbers, by rank."""
        if self.size == 1:
            return [list(numbers)]
        rows = [array("d", numbers) for _ in range(self.size + 1)]  # the tensors only view them, so none is read
        *table, own = (torch.frombuffer(row, dtype=torch.float64) for row in rows)
        dist.all_gather(table, own, group=self.control)
        return [list(row) for row in rows[:-1]]

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, by rank. CUDA tensors in them arrive on this rank's device."""
        if self.size == 1:
            return [value]
        messages = [b""] * self.size
        dist.all_gather_object(messages, pickle.dumps(value), group=self.control)
        return [unpickle(message, self.device) for message in messages]

    def broadcast(self, value: Any, source: int = 0) -> Any:
        """The value of rank `source`. CUDA tensors in it arrive on this rank's device."""
        if self.size == 1:
            return value
        is_source = self.rank == source
        box = [pickle.dumps(value) if is_source else b""]
        dist.broadcast_object_list(box, self.members[source], group=self.control)
        return value if is_source else unpickle(box[0], self.device)

    def sum(self, tensor: Tensor, group: Any = None) -> Tensor:
        """Sums in place."""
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
        if self.size > 1 and tensor.numel():
            staged = tensor.detach().to(self.device).contiguous()
            dist.broadcast(staged.view(-1).view(torch.uint8), self.members[source], self.group)
            tensor.data.copy_(staged)


def close_process_group() -> None:
    _groups.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def note_failure() -> None:
    """The other ranks may be waiting for this one, so it must not wait for them when it exits."""
    _state.failed = True


def restart_count() -> int:
    return max(_state.restarts, int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)))


def _group(purpose: str, members: Sequence[int], device: torch.device) -> Any:
    """Made once, and shared by the runs of a process."""
    groups = _groups.setdefault(dist.group.WORLD, {})
    key = (purpose, *members)
    if key in groups:
        return groups[key]
    if purpose == "tensors":
        groups[key] = dist.new_group(list(members))
        if dist.get_rank() in members:  # torch does not pass the default group's timeout on
            private.set_timeout(groups[key], private.timeout_of(dist.group.WORLD, device))
    else:
        groups[key] = _new_gloo_group(members)
    return groups[key]


def _new_gloo_group(members: Sequence[int]) -> Any:
    """Makes it with no call to NCCL on any rank.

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
    store = private.default_store()
    meeting = meet(store, dist.get_rank(), dist.get_world_size(), _master_of(store), restart_count())
    _choose_interface(meeting)


def _master_of(store: Any) -> str:
    """The first node's name. A script that passes `init_method="tcp://..."` has it only in its store."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        return store.host
    return os.environ.get("MASTER_ADDR", "localhost")


def _choose_interface(meeting: Meeting) -> None:
    if meeting.interface:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", meeting.interface)


def _open_process_group(device: torch.device) -> None:
    backend, timeout = ("cpu:gloo,cuda:nccl", _NCCL_TIMEOUT) if device.type == "cuda" else ("gloo", None)
    if "WORLD_SIZE" not in os.environ:
        os.environ.update(loopback_environment())
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    else:
        try:
            store, rank, size = next(dist.rendezvous("env://"))
            meeting = meet(store, rank, size, os.environ["MASTER_ADDR"], restart_count())
            _state.restarts = meeting.restarts
            _choose_interface(meeting)
            dist.init_process_group(backend, store=meeting.store, rank=rank, world_size=size, timeout=timeout)
        except (ValueError, TimeoutError, dist.DistNetworkError, dist.DistStoreError) as error:
            raise RecipeError(
                f"The ranks cannot meet: {str(error).splitlines()[0]}\n"
                "Start them with torchrun and a free --master-port, or unset WORLD_SIZE."
            ) from None
    atexit.register(_leave, device)  # an open gloo group can abort the process at exit


def _leave(device: torch.device) -> None:
    """Destroying an NCCL group waits for the other ranks. After a failure they wait too, and no launcher ends them."""
    if not dist.is_initialized():
        return
    failed = _state.failed or hasattr(sys, "last_value")  # an exception has ended the script
    if failed and dist.get_world_size() > 1:
        faulthandler.dump_traceback_later(_EXIT_WAIT_S, exit=True, file=2)  # should gloo wait too
    if device.type == "cuda":
        _finish_queued_work(device, 0 if failed else _EXIT_WAIT_S)  # sys.exit(1) cannot be seen from here
        _groups.clear()
        private.abort_all_groups()
    else:
        close_process_group()


def _finish_queued_work(device: torch.device, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and not torch.cuda.current_stream(device).query():
        time.sleep(0.01)
