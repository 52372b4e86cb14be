"""What each precision stores and computes in. The back ends follow it, so a name means the same on all."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from optforge.errors import RecipeError
from optforge.transforms.mixed_dtypes import cast_inputs_to_weights, widen_weights_to_inputs
from optforge.transforms.patches import Patches

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Dtypes:
    device: torch.device
    storage: torch.dtype
    compute: torch.dtype
    model_needs_autocast: bool
    casts: dict[int, torch.dtype]  # by the id of each weight; made as it is placed, once nothing can be refused
    gathered: torch.dtype | None = None  # of the copies that the passes see, if that is not the dtype of the shards

    def autocast(self, *, for_loss: bool = False) -> AbstractContextManager[Any]:
        """A model that is all half runs without, but its loss still gets fp32 from autocast."""
        if self.compute == torch.float32:
            return nullcontext()
        enabled = for_loss or self.model_needs_autocast
        # The cache would keep a cast of every weight alive, and would go stale inside a CUDA graph.
        return torch.autocast(self.device.type, self.compute, enabled, cache_enabled=False)

    def describe(self) -> dict[str, str]:
        names = {"weights": self.storage, "compute": self.compute, "gradient_sums": self.storage}
        names |= {"gathered": self.gathered} if self.gathered else {}
        return {key: str(dtype).removeprefix("torch.") for key, dtype in names.items()}


def compute_dtype(precision: str) -> torch.dtype:
    return _HALVES.get(precision[:4], torch.float32)


def set_precision(
    model: nn.Module, name: str, device: torch.device, patches: Patches, half_gathers: bool = False
) -> Dtypes:
    compute = compute_dtype(name)
    storage = compute if name.endswith("_true") else torch.float32
    floats = {key: weight for key, weight in model.named_parameters() if weight.is_floating_point()}
    for key, weight in floats.items():
        if weight.dtype == torch.float64 and compute != storage:
            raise RecipeError(f"{key} is float64, which precision={name} cannot lower. Call model.float() first.")
    casts = {}
    for weight in floats.values():
        narrows = storage != torch.float32 and weight.dtype.itemsize >= storage.itemsize
        if weight.dtype != storage and (narrows or (weight.requires_grad and weight.dtype.itemsize < 4)):
            casts[id(weight)] = storage

    in_use = {casts.get(id(t), t.dtype) for t in (*floats.values(), *model.buffers()) if t.is_floating_point()}
    if half_gathers:
        widen_weights_to_inputs(model, compute, device, patches)
    elif len(in_use | {storage}) > 1 and in_use != {torch.float64}:
        cast_inputs_to_weights(model, casts, patches, everywhere=compute == torch.float32)
    if name == "tf32":
        patches.scopes.append(_tf32_matmuls)
    if name == "fp32" and device.type == "cuda":
        patches.scopes.append(without_cudnn_tf32)
    return Dtypes(device, storage, compute, in_use != {compute}, casts, compute if half_gathers else None)


@contextmanager
def without_cudnn_tf32() -> Iterator[None]:
    """cuDNN runs convolutions and RNNs in TF32 unless it is told not to."""
    cudnn: Any = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.allow_tf32 = False  # the older switch sets both, and Inductor can still read it
    try:
        yield
    finally:
        cudnn.allow_tf32 = "tf32" in before
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before


@contextmanager
def _tf32_matmuls() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
