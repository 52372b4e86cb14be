"""Helpers for capturing a CUDA graph.

They find the host syncs that would break a capture, measure the memory beside the graphs' pool, and clean up after a
capture that has failed.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from optforge.runtime import private

_SYNC_WARNING = "called a synchronizing CUDA operation"


@contextmanager
def noting_waits() -> Iterator[list[str]]:
    """Yields a list that gets the "file:line" of each call in the block that makes the host wait for the GPU.

    It turns on torch's sync debug mode, which warns of such calls, and collects those warnings in place of showing
    them.
    """
    syncs: list[str] = []
    show_warning = warnings.showwarning

    def collect(message: Any, category: type[Warning], filename: str, lineno: int, *rest: Any) -> None:
        if _SYNC_WARNING in str(message):
            syncs.append(f"{filename}:{lineno}")
        else:
            show_warning(message, category, filename, lineno, *rest)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _SYNC_WARNING)
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        warnings.showwarning = collect  # type: ignore[assignment]
        was_off = not torch.cuda.get_sync_debug_mode()  # A mode that the user has set is left as it is.
        if was_off:
            torch.cuda.set_sync_debug_mode("warn")
        try:
            yield syncs
        finally:
            if was_off:
                torch.cuda.set_sync_debug_mode("default")


def held_bytes(device: torch.device) -> int:
    """Returns the memory that torch cannot give back to the GPU: its live tensors, and the pools of its graphs."""
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(device)


def spare_bytes(device: torch.device, pool_bytes: int) -> float:
    """Returns the memory that new tensors can still take, beside graphs that hold `pool_bytes`."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    usable = min(free + torch.cuda.memory_reserved(device), allowed)
    return usable - torch.cuda.memory_allocated(device) - pool_bytes


def leave_failed_capture(device: torch.device, pool: Any) -> None:
    """Takes torch's allocator and its random generator out of capture mode, after a capture into `pool` has failed.

    torch leaves both in that mode, in which every later random draw is an error.
    """
    # If Python raised and CUDA saw nothing wrong, the capture did end, and this call fails.
    with suppress(RuntimeError):
        private.stop_allocating_from(pool, device)
    # Only the end of a good capture resets the generator, so a trivial graph is captured and thrown away.
    with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        torch.zeros(1, device=device)
