"""Chooses the device and says what it is."""

import functools
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch

from optforge.errors import RecipeError
from optforge.recipe.options.option import Machine

# This is true while the estimator traces, on CPU tensors, a step that is meant for a GPU.
standing_in_for_gpu: ContextVar[bool] = ContextVar("standing_in_for_gpu", default=False)
# This is the compute capability of that GPU, and None at any other time.
traced_capability: ContextVar[tuple[int, int] | None] = ContextVar("traced_capability", default=None)


def runs_as_gpu(tensor: torch.Tensor) -> bool:
    """Returns whether code should take its GPU path for `tensor`: it is on a GPU, or is traced as if it were."""
    return tensor.is_cuda or standing_in_for_gpu.get()


def pick_device(wanted: str | torch.device | None) -> torch.device:
    """Returns the device for a `device` setting, or refuses one that this machine does not have.

    None and "auto" give a GPU if there is one. "cuda" without an index gives the GPU of this rank's LOCAL_RANK, or else
    torch's current one.
    """
    if wanted in (None, "auto"):
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    if str(wanted).partition(":")[0] not in ("cpu", "cuda"):
        raise RecipeError(f"device={wanted} is not supported. Use auto, cpu, cuda or cuda:N.")
    device = torch.device(str(wanted))
    if device.type == "cpu":
        return torch.device("cpu")

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not count:
        raise RecipeError(f"device={wanted} needs a CUDA GPU, and torch sees none. Use device=cpu.")
    index = device.index
    if index is None:
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    if index >= count:
        raise RecipeError(f"There is no cuda:{index}: torch sees {count} GPU(s). Use fewer ranks or another device.")
    return torch.device("cuda", index)


def machine_of(device: torch.device) -> Machine:
    """Returns what a recipe's options need to know of `device`."""
    if device.type == "cuda":
        return Machine(cuda=True, capability=torch.cuda.get_device_capability(device))
    return Machine(cuda=False)


def device_name(device: torch.device) -> str:
    """Returns the product name of the GPU or the CPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return cpu_info("model name") or platform.processor() or platform.machine()


@functools.cache
def cpu_info(field: str) -> str:
    """Returns the value of a field of /proc/cpuinfo, or "" if there is no such field or file."""
    file = Path("/proc/cpuinfo")
    if not file.exists():
        return ""
    for line in file.read_text().splitlines():
        if line.startswith(field):
            return line.partition(":")[2].strip()
    return ""


def usable_cores() -> int:
    """Returns the number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@contextmanager
def threads_of(ranks: int) -> Iterator[None]:
    """Gives torch the threads of `ranks` ranks, for a rank that works while the others on its machine wait."""
    own_threads = torch.get_num_threads()
    borrowed = min(usable_cores(), own_threads * ranks)
    torch.set_num_threads(max(own_threads, borrowed))
    try:
        yield
    finally:
        torch.set_num_threads(own_threads)


def synchronize(device: torch.device) -> None:
    """Waits until `device` has finished its queued work. A CPU has none."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def scalar(value: float | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns `value` as an fp32 scalar on `device`."""
    if isinstance(value, torch.Tensor):
        return value.detach().to(device, torch.float32).reshape(())
    # A fill, unlike a copy from the host, neither waits for the GPU nor breaks the capture of a CUDA graph.
    return torch.full((), value, dtype=torch.float32, device=device)
