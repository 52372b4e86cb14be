"""Memory readings that mean the same on a CPU and a GPU: the bytes held by live tensors."""

import bisect
import gc
import os
import resource
import sys
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from optforge.runtime import private
from optforge.runtime.devices import pick_device

without_values: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # address space that holds no memory


class MemoryReading:
    """The peaks are set when the `track_memory` block ends. The properties read the present."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.peak_bytes = 0
        self.peak_reserved_bytes = 0

    @property
    def allocated_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.memory_allocated(self.device)
        return sum(_live_cpu_storages().values())

    @property
    def reserved_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.memory_reserved(self.device)
        return psutil.Process().memory_info().rss

    @property
    def free_bytes(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0]
        return psutil.virtual_memory().available


@contextmanager
def track_memory(device: str | torch.device | None = None) -> Iterator[MemoryReading]:
    """Measure the peak of live tensor bytes over a block, counting the tensors that were there before it.

    On a CPU this runs the torch profiler, so it slows the block a little and cannot be nested in another profile.
    """
    reading = MemoryReading(pick_device(device))
    if reading.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(reading.device)
        try:
            yield reading
        finally:
            reading.peak_bytes = torch.cuda.memory_stats(reading.device).get("active_bytes.all.peak", 0)
            reading.peak_reserved_bytes = torch.cuda.max_memory_reserved(reading.device)
        return
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce itself
    before = _live_cpu_storages()
    profile = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
    try:
        with profile:
            yield reading
    finally:
        reading.peak_bytes = _peak(before, private.cpu_allocations(profile))
        reading.peak_reserved_bytes = peak_rss_bytes()


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


def peak_rss_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _peak(live: dict[int, int], changes: list[tuple[int, int]]) -> int:
    """The profiler misses frees of older blocks and frees on gloo's threads. Such a block ends when it is reused."""
    addresses = sorted(live)
    peak = total = sum(live.values())
    for address, size in changes:
        first = bisect.bisect_left(addresses, address)
        if first and addresses[first - 1] + live[addresses[first - 1]] > address:
            first -= 1
        last = bisect.bisect_left(addresses, address + abs(size))
        total -= sum(live.pop(gone) for gone in addresses[first:last])
        addresses[first:last] = [address] if size > 0 else []
        if size > 0:
            live[address] = size
            total += size
            peak = max(peak, total)
    return peak


def _live_cpu_storages() -> dict[int, int]:
    """The CPU allocator keeps no total, so find the address and size of the storages that Python can reach."""
    gc.collect()
    sizes = {}
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
    with warnings.catch_warnings(action="ignore"):
        for tensor in tensors + [item.grad for item in tensors if item.is_leaf and type(item.grad) is torch.Tensor]:
            if tensor.device.type == "cpu" and tensor.layout == torch.strided:
                try:
                    storage = tensor.untyped_storage()
                    sizes[storage.data_ptr()] = 0 if storage in without_values else storage.nbytes()
                except RuntimeError:  # a tracing tensor has no storage
                    continue
    return {address: size for address, size in sizes.items() if address and size}
