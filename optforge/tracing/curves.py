"""How long an operator or a collective takes on a GPU, from the GPU's ceilings."""

import functools
import json
import math
from importlib.resources import files
from typing import Any, NamedTuple

from optforge.recipe.hardware import Hardware
from optforge.tracing.operator_costs import ARITHMETIC, Work

# How much slower arithmetic kernels, and all others, run in a real step than in the timings, which are of the simplest
# layouts. scripts/validate_estimates fits them to whole runs.
SLOWDOWNS = (1.02, 1.38)

# What stands in for a kind that has no timings of its own.
_LIKE = {
    "matmul_unaligned": "matmul_half",
    "matmul_tf32": "matmul_half",
    "matmul_fp8": "matmul_half",
    "convolution_half": "convolution_tf32",
    "convolution_fp32": "matmul_fp32",
    "depthwise": "convolution_tf32",
    "recurrent": "convolution_tf32",
    "attention_efficient": "attention_flash",
    "attention_efficient_backward": "attention_flash_backward",
    "attention_fp32": "matmul_fp32",
    "attention_fp32_backward": "matmul_fp32",
    "layer_norm_backward": "layer_norm",
    "batch_norm": "layer_norm",
    "batch_norm_backward": "layer_norm",
    "softmax_backward": "softmax",
}


class Curve(NamedTuple):
    """Shares of the two ceilings, and how small sizes fall short of them."""

    compute: float
    memory: float
    launch_ms: float = 0.0
    half_depth: float = 0.0  # at which the arithmetic runs at half its rate
    half_breadth: float = 0.0
    sharpness: float = 64.0  # high where arithmetic and memory traffic overlap fully

    def slowed(self, factor: float) -> "Curve":
        compute, memory = self.compute / factor, self.memory / factor
        return self._replace(compute=compute, memory=memory, launch_ms=self.launch_ms * factor)

    def parts_ms(self, work: Work, hardware: Hardware) -> tuple[Any, Any]:
        """For the arithmetic and for the memory traffic. Works on tensors too, for the fit."""
        slowdown = (1 + self.half_depth / work.depth) * (1 + self.half_breadth / work.breadth)
        compute = 1e3 * work.flops * slowdown / (self.compute * hardware.flops(work.unit))
        return compute, work.nbytes / (1e6 * self.memory * hardware.memory_gb_per_s)

    def total_ms(self, work: Work, hardware: Hardware) -> Any:
        compute, memory = self.parts_ms(work, hardware)
        both = compute + memory + 1e-12
        blend = ((compute / both) ** self.sharpness + (memory / both) ** self.sharpness) ** (1 / self.sharpness)
        return work.launches * self.launch_ms + both * blend


@functools.cache
def fitted() -> dict[str, Any]:
    """Written by scripts/fit_operators."""
    return json.loads((files("optforge.tracing") / "curves.json").read_text())


def source_of_curves(hardware: Hardware) -> str:
    """The GPU with timings that is most like this one."""
    return (
        hardware.name if hardware.name in fitted()["gpus"] else "h100" if hardware.capability[0] in (9, 10) else "a100"
    )


@functools.cache
def learned_curve(kind: str, hardware: Hardware, slowdowns: tuple[float, float] = SLOWDOWNS) -> Curve:
    curve = _curve_alone(kind, hardware)
    if not kind.startswith(ARITHMETIC):
        return curve if kind == "foreach" else curve.slowed(slowdowns[1])  # its tensors are flat, as in the timings
    curve = curve.slowed(slowdowns[0])
    return curve if "fp32" in kind else curve._replace(compute=curve.compute * hardware.arithmetic_speed)


def _curve_alone(kind: str, hardware: Hardware) -> Curve:
    gpus = fitted()["gpus"]
    for name in (source_of_curves(hardware), *gpus):
        if kind in gpus[name]:
            return Curve(**gpus[name][kind])
    return _curve_alone(_LIKE.get(kind, "pointwise"), hardware)


def roofline_curve(kind: str, hardware: Hardware) -> Curve:
    """The same two shares for every operator and GPU: those that the median large operator reaches."""
    return Curve(**fitted()["roofline"])


def collective_ms(kind: str, nbytes: float, ranks: int, hardware: Hardware, stride: int = 1) -> float:
    """A ring over `ranks` GPUs that are `stride` apart. `nbytes` is the size of the whole tensor."""
    if ranks == 1:
        return 0.0
    ring = fitted()["rings"]["h100" if hardware.capability >= (9, 0) else "a100"]
    rate = hardware.link_gb_per_s
    if ranks * stride > hardware.gpus_per_node:  # each of the ring's GPUs in a node brings its own network link
        rate = min(rate, hardware.network_gb_per_s * math.ceil(hardware.gpus_per_node / stride))
    rounds = 2 if kind == "all_reduce" else 1
    share = 1 if kind == "send" else (ranks - 1) / ranks
    return ring["start_ms"] + rounds * ((ranks - 1) * ring["hop_ms"] + nbytes * share / (1e6 * rate * ring["share"]))
