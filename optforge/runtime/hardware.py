"""The ceilings of the device in use."""

import torch

from optforge.runtime import private
from optforge.runtime.clock import time_ms
from optforge.runtime.devices import device_name

# Dense TFLOP/s as NVIDIA publishes them: fp32, tf32, half. The first name that matches counts.
_PUBLISHED_TFLOPS = {
    "H100 PCIe": (51, 378, 756),
    "H100 80GB HBM3": (67, 494, 989),
    "H200 NVL": (60, 417, 835),
    "H200": (67, 494, 989),
    "A100": (19.5, 156, 312),
    "L40S": (91.6, 183, 362),
    "Tesla T4": (8.1, 8.1, 65),
}


def peak_flops(device: torch.device, precision: str) -> tuple[float, str]:
    """FLOP/s at this precision, and whether the figure is "published" or "measured"."""
    if device.type == "cuda":
        for name, rates in _PUBLISHED_TFLOPS.items():
            if name in device_name(device):
                return rates[{"fp32": 0, "tf32": 1}.get(precision, 2)] * 1e12, "published"
    return measured_flops(device, precision), "measured"


def measured_flops(device: torch.device, precision: str) -> float:
    """The best rate of a large matmul, by the fastest library."""
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision[:4], torch.float32)
    on_cpu = device.type == "cpu"
    if on_cpu and dtype != torch.float32 and not private.cpu_has_native(dtype):
        dtype = torch.float32
    size = 128 * round(6 * torch.get_num_threads() ** 0.5) if on_cpu else 8192
    matrix = torch.randn(size, size, device=device, generator=torch.Generator(device)).to(dtype)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if precision == "tf32" else before)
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
