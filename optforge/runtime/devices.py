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

standing_in_for_gpu: ContextVar[bool] = ContextVar("standing_in_for_gpu", default=False)  # while a step is traced


def runs_as_gpu(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda or standing_in_for_gpu.get()


def pick_device(wanted: str | torch.device | None) -> torch.device:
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
    index = device.index if device.index is not None else int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    if index >= count:
        raise RecipeError(f"There is no cuda:{index}: torch sees {count} GPU(s). Use fewer ranks or another device.")
    return torch.device("cuda", index)


def machine_of(device: torch.device) -> Machine:
    return Machine(True, torch.cuda.get_device_capability(device)) if device.type == "cuda" else Machine(False)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return cpu_info("model name") or platform.processor() or platform.machine()


@functools.cache
def cpu_info(field: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), "")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def threads_of(ranks: int) -> Iterator[None]:
    """For a rank that works while the others on its machine wait."""
    own = torch.get_num_threads()
    torch.set_num_threads(max(own, min(usable_cores(), own * ranks)))
    try:
        yield
    finally:
        torch.set_num_threads(own)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def scalar(value: float | torch.Tensor, device: torch.device) -> torch.Tensor:
    """An fp32 scalar on the device. Filling, unlike copying from the host, neither waits nor breaks a capture."""
    if isinstance(value, torch.Tensor):
        return value.detach().to(device, torch.float32).reshape(())
    return torch.full((), value, dtype=torch.float32, device=device)
