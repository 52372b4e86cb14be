"""What surrounds a CUDA graph's capture: finding waits beforehand, the memory beside its pool, and a failure's mess."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from optforge.runtime import private

_WAIT = "called a synchronizing CUDA operation"


@contextmanager
def noting_waits() -> Iterator[list[str]]:
    """Gives a list that gets the file and line of each call that made the host wait for the GPU."""
    waits: list[str] = []
    show = warnings.showwarning

    def note(message: Any, category: Any, filename: str, lineno: int, *rest: Any) -> None:
        if _WAIT in str(message):
            waits.append(f"{filename}:{lineno}")
        else:
            show(message, category, filename, lineno, *rest)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _WAIT)
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        warnings.showwarning = note  # type: ignore[assignment]
        watches = not torch.cuda.get_sync_debug_mode()
        if watches:
            torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            if watches:
                torch.cuda.set_sync_debug_mode("default")


def held_bytes(device: torch.device) -> int:
    """What torch cannot give back to the GPU: its live tensors, and the pools of its graphs."""
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)


def spare_bytes(device: torch.device, pool_bytes: int) -> float:
    """What new tensors can still take, beside graphs that hold `pool_bytes`."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device) - pool_bytes


def leave_failed_capture(device: torch.device, pool: Any) -> None:
    """torch leaves its allocator and its random generator in capture mode, where every later draw is an error."""
    with suppress(RuntimeError):  # it did end, if Python raised and CUDA itself saw nothing wrong
        private.stop_allocating_from(pool, device)
    # Only the end of a good capture resets the generator.
    with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        torch.zeros(1, device=device)
