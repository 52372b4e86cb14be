"""RMSNorm, `x / sqrt(mean(x^2) + eps) * (offset + weight)`, as one kernel forward and one backward.

Written out in torch it takes about 23 kernels, and keeps two fp32 copies of its input for the backward pass. This keeps
the input as it is, and one number for each row. The offset is 1 in Gemma and 0 in Llama.

torch's own kernel takes a weight of the input's dtype and no offset. Liger's serves where rounding `offset + weight` to
a half dtype would lose some of it.
"""

from typing import Any

import torch
from torch import Tensor

from optforge.kernels import private
from optforge.kernels.checked import Kernel, Variant
from optforge.kernels.higher_order import differentiable_gradients

_IN_FP32 = "gemma"  # This is Liger's name for multiplying by the weight before rounding.


def rms_norm(inputs: Tensor, weight: Tensor | None, eps: float, offset: float = 0.0) -> Tensor:
    """Normalizes the last dimension. It computes in fp32, and returns the input's dtype."""
    return _RmsNorm.apply(inputs.contiguous(), weight, eps, offset)


def plain_rms_norm(inputs: Tensor, weight: Tensor | None, eps: float, offset: float = 0.0) -> Tensor:
    """Computes the same as `rms_norm`, with torch's operators and their autograd."""
    wide = inputs.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    if weight is not None:
        normed = normed * (offset + weight.float())
    return normed.to(inputs.dtype)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
        normed, inverse_roots = FORWARD(inputs, weight, eps, offset)
        ctx.save_for_backward(inputs, weight, inverse_roots)
        ctx.eps = eps
        ctx.offset = offset
        return _without_base(normed)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, inverse_roots = ctx.saved_tensors
        if torch.is_grad_enabled():

            def plain(inputs: Tensor, weight: Tensor | None) -> Tensor:
                return plain_rms_norm(inputs, weight, ctx.eps, ctx.offset)

            return *differentiable_gradients(plain, [inputs, weight], upstream), None, None
        trains_weight = ctx.needs_input_grad[1]
        gradients = BACKWARD(upstream.contiguous(), inputs, weight, inverse_roots, ctx.offset, trains_weight)
        d_weight = gradients.pop() if trains_weight else None
        (d_inputs,) = gradients
        return d_inputs, d_weight, None, None


def _without_base(result: Tensor) -> Tensor:
    """Makes Liger's view a tensor of its own, since autograd forbids changing a Function's view in place."""
    return result.detach()


def _scale(weight: Tensor, offset: float, dtype: torch.dtype) -> Tensor:
    scale = weight.to(dtype)
    return scale + offset if offset else scale


def _forward_reference(inputs: Tensor, weight: Tensor | None, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    """Returns the result, and each row's `1 / sqrt(mean(x^2) + eps)`."""
    lengths = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
    inverse_roots = lengths.square_().div_(inputs.shape[-1]).add_(eps).rsqrt_()
    normed = inputs * inverse_roots
    if weight is not None:
        normed *= _scale(weight, offset, torch.float32)
    return normed.to(inputs.dtype), inverse_roots


def _backward_reference(
    upstream: Tensor, inputs: Tensor, weight: Tensor | None, inverse_roots: Tensor, offset: float, trains_weight: bool
) -> list[Tensor]:
    """Returns the input's gradient, and then the weight's if it is trained."""
    normed = inputs * inverse_roots
    of_weight = []
    if weight is None:
        d_normed = upstream.to(torch.float32, copy=True)
    else:
        d_normed = upstream * _scale(weight, offset, torch.float32)
        if trains_weight:
            of_weight = [(upstream * normed).reshape(-1, len(weight)).sum(0).to(weight.dtype)]
    # The part of the gradient along the row itself only changes the row's length, which the norm takes out.
    along_row = (d_normed * normed).mean(-1, keepdim=True)
    d_inputs = d_normed.addcmul_(normed, along_row, value=-1).mul_(inverse_roots)
    return [d_inputs.to(inputs.dtype), *of_weight]


def _needs_liger(inputs: Tensor, weight: Tensor | None, offset: float) -> bool:
    if weight is None or inputs.dtype == torch.float32:
        return False
    return bool(offset) or weight.dtype != inputs.dtype


def _forward_on_gpu(inputs: Tensor, weight: Tensor | None, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    if _needs_liger(inputs, weight, offset):
        from liger_kernel.ops.rms_norm import rms_norm_forward

        normed, _, inverse_roots, *_ = rms_norm_forward(inputs, weight, eps, offset, _IN_FP32, row_mode=True)
    else:
        scale = None if weight is None else _scale(weight, offset, inputs.dtype)
        normed, inverse_roots = private.fused_rms_norm(inputs, scale, eps)
    return normed, inverse_roots.view(*inputs.shape[:-1], 1)


def _backward_on_gpu(
    upstream: Tensor, inputs: Tensor, weight: Tensor | None, inverse_roots: Tensor, offset: float, trains_weight: bool
) -> list[Tensor]:
    if _needs_liger(inputs, weight, offset):
        from liger_kernel.ops.rms_norm import _str_to_casting_mode, rms_norm_backward
        from liger_kernel.ops.utils import calculate_settings

        width = inputs.shape[-1]
        block, warps = calculate_settings(width)
        operands = upstream, inputs.view(-1, width), weight, inverse_roots.flatten()
        settings = offset, _str_to_casting_mode[_IN_FP32], block, warps
        d_inputs, d_weight = rms_norm_backward(
            *operands, *settings, in_place=False, row_mode=True, needs_dw=trains_weight
        )
    else:
        scale = None if weight is None else _scale(weight, offset, inputs.dtype)
        d_inputs, d_weight = private.fused_rms_norm_backward(upstream, inputs, inverse_roots, scale, trains_weight)
    if weight is None or d_weight is None:
        return [d_inputs]
    return [d_inputs, d_weight.to(weight.dtype)]


def _forward_like(inputs: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(inputs), inputs.new_empty(*inputs.shape[:-1], 1, dtype=torch.float32)


def _backward_like(
    upstream: Tensor, inputs: Tensor, weight: Tensor | None, inverse_roots: Tensor, offset: float, trains_weight: bool
) -> list[Tensor]:
    gradients = [torch.empty_like(inputs)]
    if trains_weight and weight is not None:
        gradients.append(torch.empty_like(weight))
    return gradients


def _forward_variant(inputs: Tensor, weight: Tensor | None, eps: float, offset: float) -> Variant:
    weight_dtype = None if weight is None else weight.dtype
    return inputs.shape[-1], inputs.dtype, weight_dtype, offset


def _backward_variant(
    upstream: Tensor, inputs: Tensor, weight: Tensor | None, inverse_roots: Tensor, offset: float, trains_weight: bool
) -> Variant:
    return *_forward_variant(inputs, weight, 0.0, offset), trains_weight


def _forward_example(width: int, dtype: torch.dtype, weight_dtype: torch.dtype | None, offset: float) -> Any:
    weight = None if weight_dtype is None else torch.randn(width).to(weight_dtype)
    eps = 0.5  # It is so large that a kernel which ignored it would fail.
    return torch.randn(1, 3, width).to(dtype), weight, eps, offset


def _backward_example(
    width: int, dtype: torch.dtype, weight_dtype: torch.dtype | None, offset: float, trains_weight: bool
) -> Any:
    inputs, weight, eps, _ = _forward_example(width, dtype, weight_dtype, offset)
    _, inverse_roots = _forward_reference(inputs, weight, eps, offset)
    return torch.randn_like(inputs), inputs, weight, inverse_roots, offset, trains_weight


FORWARD = Kernel(
    "rms_norm",
    fast=_forward_on_gpu,
    reference=_forward_reference,
    variant=_forward_variant,
    example=_forward_example,
    like=_forward_like,
)
BACKWARD = Kernel(
    "rms_norm_backward",
    fast=_backward_on_gpu,
    reference=_backward_reference,
    variant=_backward_variant,
    example=_backward_example,
    like=_backward_like,
)
