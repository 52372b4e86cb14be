"""The ranks of a job, and the ways in which they talk."""

import atexit
import os
import socket
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from optforge.errors import RecipeError

_control_groups: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def launched_ranks() -> int:
    """The size of the process group that exists, or that a launcher such as torchrun has prepared."""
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
        self.control: Any = None
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if alone:
            return
        if not dist.is_initialized():
            _open_process_group(device)
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        if dist.group.WORLD not in _control_groups:
            _control_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
        self.control = _control_groups[dist.group.WORLD]

    def exchange(self, *numbers: float) -> list[list[float]]:
        """Every rank's numbers, by rank."""
        if self.size == 1:
            return [list(numbers)]
        table = torch.empty(self.size, len(numbers), dtype=torch.float64, device="cpu")
        dist.all_gather(list(table), table.new_tensor(numbers), group=self.control)
        return table.tolist()

    def gather(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values

    def broadcast(self, value: Any, source: int = 0) -> Any:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, source, group=self.control)
        return box[0]

    def sum(self, tensor: Tensor, group: Any = None) -> Tensor:
        """Sums in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=group)
        return tensor

    def copy_from_first(self, tensor: Tensor) -> None:
        if self.size > 1 and tensor.numel():
            staged = tensor.detach().to(self.device).contiguous()
            dist.broadcast(staged.view(-1).view(torch.uint8), 0)
            tensor.data.copy_(staged)


def close_process_group() -> None:
    _control_groups.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def _open_process_group(device: torch.device) -> None:
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    if "WORLD_SIZE" not in os.environ:
        os.environ.update(loopback_environment())
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    else:
        try:
            dist.init_process_group(backend)
        except (ValueError, dist.DistNetworkError) as error:
            raise RecipeError(
                f"The ranks cannot meet: {str(error).splitlines()[0]}\n"
                "Start them with torchrun and a free --master-port, or unset WORLD_SIZE."
            ) from None
    atexit.register(close_process_group)  # an open gloo group can abort the process at exit
