"""The ceilings of the device in use."""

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


def published(device: torch.device) -> Hardware | None:
    return next((gpu for gpu in hardware_table().values() if gpu.device_name == device_name(device)), None)


def peak_flops(device: torch.device, precision: Precision) -> tuple[float, str]:
    """FLOP/s at this precision, and whether the figure is "published" or "measured"."""
    if gpu := published(device):
        return gpu.flops(precision.unit), "published"
    return measured_flops(device, precision), "measured"


def local_hardware(device: torch.device) -> Hardware:
    """The table's entry for this device, or else its measured ceilings, which are cached."""
    on_gpu = device.type == "cuda"
    total = torch.cuda.get_device_properties(device).total_memory if on_gpu else psutil.virtual_memory().total
    own: dict[str, Any] = {"name": "local", "memory_gb": total / 2**30, "device_name": device_name(device)}
    own["gpus_per_node"] = torch.cuda.device_count() if on_gpu else 2**20
    if gpu := published(device):
        return replace(gpu, **own)

    def measure(folder: Path) -> None:
        precisions = Precision("fp32"), Precision("tf32"), Precision("fp16" if on_gpu else "bf16")
        rates = {f"{each.unit}_tflops": measured_flops(device, each) / 1e12 for each in precisions}
        (folder / "ceilings.json").write_text(json.dumps(rates | {"memory_gb_per_s": measured_bandwidth(device) / 1e9}))

    folder = cached(("ceilings", device_name(device), torch.get_num_threads(), torch.__version__), measure)
    own |= json.loads((folder / "ceilings.json").read_text())
    return Hardware(capability=machine_of(device).capability, **own)


def measured_flops(device: torch.device, precision: Precision) -> float:
    """The best rate of a large matmul, by the fastest library."""
    dtype = getattr(torch, precision.compute_dtype)
    on_cpu = device.type == "cpu"
    if on_cpu and dtype != torch.float32 and not private.cpu_has_native(dtype):
        dtype = torch.float32
    size = 128 * round(6 * torch.get_num_threads() ** 0.5) if on_cpu else 8192
    matrix = torch.randn(size, size, device=device, generator=torch.Generator(device)).to(dtype)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if precision.in_tf32 else before)
    try:
        times = time_ms(lambda: matrix @ matrix, device, 4)
        if on_cpu and torch.backends.mkldnn.is_available():
            times += time_ms(lambda: private.onednn_linear(matrix, matrix), device, 5)
    finally:
        torch.set_float32_matmul_precision(before)
    return 2 * size**3 / (min(times) / 1e3)


def measured_bandwidth(device: torch.device) -> float:
    """The best rate, in bytes a second, at which a tensor far larger than the caches is read."""
    matrix = torch.ones(2**15, 2**12, device=device)
    times = time_ms(matrix.sum, device, 5)
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        packed = private.onednn_pack(matrix, 2)
        times += time_ms(lambda: private.onednn_linear(matrix[:2], packed), device, 5)
    return matrix.nbytes / (min(times) / 1e3)
