"""Decides the dtype of each weight, and of the arithmetic."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from optforge.errors import RecipeError
from optforge.recipe.options.precision import Precision
from optforge.techniques.patches import Patches
from optforge.techniques.precision.mixed_dtypes import cast_inputs_to_weights, widen_weights_to_inputs
from optforge.techniques.technique import Dtypes, Technique, Transformed


def _apply(target: Transformed) -> None:
    model, recipe, device, patches = target.model, target.recipe, target.device, target.patches
    if target.optimizer:
        target.dtypes = set_precision(model, recipe.precision, device, patches, recipe.gathers_in_half)
        return
    # Nothing is updated, so a mixed precision needs no fp32 masters and no cast at every call.
    target.dtypes = set_precision(model, recipe.precision.without_masters, device, patches)
    for weight in model.parameters():
        weight.data = weight.data.to(target.dtypes.casts.get(id(weight), weight.dtype))
    model.to(device)


PRECISION = Technique("precision", _apply)


def set_precision(
    model: nn.Module, precision: Precision, device: torch.device, patches: Patches, half_gathers: bool = False
) -> Dtypes:
    compute = getattr(torch, precision.compute_dtype)
    storage = compute if precision.stores_half else torch.float32
    floats = {key: weight for key, weight in model.named_parameters() if weight.is_floating_point()}
    for key, weight in floats.items():
        if weight.dtype == torch.float64 and compute != storage:
            raise RecipeError(
                f"{key} is float64, which precision={precision.name} cannot lower. Call model.float() first."
            )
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
    if precision.in_tf32:
        patches.scopes.append(_tf32_matmuls)
    elif not precision.in_half and device.type == "cuda":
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
