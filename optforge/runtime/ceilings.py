"""The peak FLOP/s and memory bandwidth of the device in use, which MFU and local estimates are relative to.

They come from the `hardware` table if it lists the device, and are measured if it does not.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch

from optforge.recipe.hardware import Hardware, hardware_table
from optforge.recipe.options.precision import Precision
from optforge.runtime import private
from optforge.runtime.cache import cached
from optforge.runtime.clock import time_ms
from optforge.runtime.devices import device_name, machine_of

_RANKS_PER_CPU_NODE = 2**20  # All CPU ranks are taken to be on one machine.


def published(device: torch.device) -> Hardware | None:
    """Returns the entry of the `hardware` table for this device, if it has one."""
    name = device_name(device)
    for gpu in hardware_table().values():
        if gpu.device_name == name:
            return gpu
    return None


def peak_flops(device: torch.device, precision: Precision) -> tuple[float, str]:
    """Returns the peak FLOP/s at this precision, and whether that figure is "published" or "measured"."""
    gpu = published(device)
    if gpu is not None:
        return gpu.flops(precision.unit), "published"
    return measured_flops(device, precision), "measured"


def local_hardware(device: torch.device) -> Hardware:
    """Returns the figures of this machine's device. Rates that have to be measured are cached on the disk."""
    if device.type == "cuda":
        memory_bytes = torch.cuda.get_device_properties(device).total_memory
        devices_per_node = torch.cuda.device_count()
    else:
        memory_bytes = psutil.virtual_memory().total
        devices_per_node = _RANKS_PER_CPU_NODE
    local_figures: dict[str, Any] = {
        "name": "local",
        "memory_gb": memory_bytes / 2**30,
        "device_name": device_name(device),
        "gpus_per_node": devices_per_node,
    }
    gpu = published(device)
    if gpu is not None:
        return replace(gpu, **local_figures)

    def measure(folder: Path) -> None:
        (folder / "ceilings.json").write_text(json.dumps(_measured_rates(device)))

    folder = cached(("ceilings", device_name(device), torch.get_num_threads(), torch.__version__), measure)
    rates = json.loads((folder / "ceilings.json").read_text())
    return Hardware(capability=machine_of(device).capability, **local_figures, **rates)


def _measured_rates(device: torch.device) -> dict[str, float]:
    """Returns the rates under the names of `Hardware`'s fields."""
    half = Precision("fp16" if device.type == "cuda" else "bf16")
    return {
        "fp32_tflops": measured_flops(device, Precision("fp32")) / 1e12,
        "tf32_tflops": measured_flops(device, Precision("tf32")) / 1e12,
        "half_tflops": measured_flops(device, half) / 1e12,
        "memory_gb_per_s": measured_bandwidth(device) / 1e9,
    }


def measured_flops(device: torch.device, precision: Precision) -> float:
    """Returns the best FLOP/s of a large square matmul, by the fastest library that the device has."""
    dtype = getattr(torch, precision.compute_dtype)
    on_cpu = device.type == "cpu"
    if on_cpu and dtype != torch.float32 and not private.cpu_has_native(dtype):
        dtype = torch.float32  # `fusion.cpu_matmul` widens such matmuls too.
    # A CPU's matrix grows with its threads, so that each of them has enough to do.
    size = 128 * round(6 * torch.get_num_threads() ** 0.5) if on_cpu else 8192
    # A generator of its own leaves the training's random numbers as they are.
    matrix = torch.randn(size, size, device=device, generator=torch.Generator(device)).to(dtype)

    matmul_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if precision.in_tf32 else matmul_precision)
    try:
        times_ms = time_ms(lambda: matrix @ matrix, device, repeats=4)
        if on_cpu and torch.backends.mkldnn.is_available():
            times_ms += time_ms(lambda: private.onednn_linear(matrix, matrix), device, repeats=5)
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
    return 2 * size**3 / (min(times_ms) / 1e3)


def measured_bandwidth(device: torch.device) -> float:
    """Returns the best rate, in bytes a second, at which a tensor far larger than the caches is read."""
    matrix = torch.ones(2**15, 2**12, device=device)  # It has 512 MiB.
    times_ms = time_ms(matrix.sum, device, repeats=5)
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        # A product with two rows does little but read the matrix, as decoding does.
        prepacked = private.onednn_prepack(matrix, rows=2)
        times_ms += time_ms(lambda: private.onednn_linear(matrix[:2], prepacked), device, repeats=5)
    return matrix.nbytes / (min(times_ms) / 1e3)
