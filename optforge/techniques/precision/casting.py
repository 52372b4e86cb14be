"""Decides the dtype of each weight, and of the arithmetic.

    precision          trained weights   matmuls
    fp32, tf32         fp32              fp32, or TF32
    bf16, fp16, fp8    fp32              half precision, under autocast
    bf16_true ...      half precision    half precision

A frozen weight that was loaded in half precision stays so under a precision that stores fp32, since nothing is added to
it. Such a model has weights of several dtypes, and mixed_dtypes.py makes it run.
"""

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
    model = target.model
    recipe = target.recipe
    if target.optimizer is not None:
        target.dtypes = set_precision(model, recipe.precision, target.device, target.patches, recipe.gathers_in_half)
        return
    # Nothing is updated, so a mixed precision needs no fp32 master weights and no cast at every call.
    target.dtypes = set_precision(model, recipe.precision.without_masters, target.device, target.patches)
    for weight in model.parameters():
        weight.data = weight.data.to(target.dtypes.casts.get(id(weight), weight.dtype))
    model.to(target.device)


PRECISION = Technique("precision", _apply)


def set_precision(
    model: nn.Module, precision: Precision, device: torch.device, patches: Patches, half_gathers: bool = False
) -> Dtypes:
    """Readies the model's layers for `precision`, and returns its dtypes. The caller casts the weights, by `casts`.

    `half_gathers` says that the forward pass will see half-precision copies of fp32 shards.
    """
    compute = getattr(torch, precision.compute_dtype)
    storage = compute if precision.stores_half else torch.float32

    casts = {}
    dtypes_in_use = {buffer.dtype for buffer in model.buffers() if buffer.is_floating_point()}
    for name, weight in model.named_parameters():
        if not weight.is_floating_point():
            continue
        if weight.dtype == torch.float64 and precision.is_mixed:
            raise RecipeError(
                f"{name} is float64, which precision={precision.name} cannot lower. Call model.float() first."
            )
        stored_dtype = _stored_dtype(weight, storage)
        dtypes_in_use.add(stored_dtype)
        if stored_dtype != weight.dtype:
            casts[id(weight)] = stored_dtype

    has_mixed_dtypes = len(dtypes_in_use | {storage}) > 1 and dtypes_in_use != {torch.float64}
    if half_gathers:
        widen_weights_to_inputs(model, compute, device, patches)
    elif has_mixed_dtypes:
        cast_inputs_to_weights(model, casts, patches, also_fp32_layers=compute == torch.float32)

    if precision.in_tf32:
        patches.scopes.append(_tf32_matmuls)
    elif not precision.in_half and device.type == "cuda":
        patches.scopes.append(without_cudnn_tf32)

    return Dtypes(
        device=device,
        storage=storage,
        compute=compute,
        model_needs_autocast=dtypes_in_use != {compute},
        casts=casts,
        gathered=compute if half_gathers else None,
    )


def _stored_dtype(weight: nn.Parameter, storage: torch.dtype) -> torch.dtype:
    """Returns the dtype in which the run will hold this weight."""
    is_trained_and_narrow = weight.requires_grad and weight.dtype.itemsize < 4
    # Half-precision storage takes the frozen weights too, unless they are smaller still, as float8 weights are.
    fits_half_storage = storage != torch.float32 and weight.dtype.itemsize >= storage.itemsize
    return storage if is_trained_and_narrow or fits_half_storage else weight.dtype


@contextmanager
def without_cudnn_tf32() -> Iterator[None]:
    """Keeps cuDNN's convolutions and RNNs in fp32. By default it runs them in TF32."""
    cudnn: Any = torch.backends.cudnn
    conv_before = cudnn.conv.fp32_precision
    rnn_before = cudnn.rnn.fp32_precision
    cudnn.allow_tf32 = False  # This older switch sets both of the newer ones, and Inductor can still read it.
    try:
        yield
    finally:
        cudnn.allow_tf32 = "tf32" in (conv_before, rnn_before)
        cudnn.conv.fp32_precision = conv_before
        cudnn.rnn.fp32_precision = rnn_before


@contextmanager
def _tf32_matmuls() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
