"""Multiplies consecutive groups of rows, each by a weight of its own, as the experts of a mixture do.

`ends` holds the row at which each group ends. With `ends = [3, 3, 8]`, rows 0 to 2 are multiplied by `weights[0]`, no
row by `weights[1]`, and rows 3 to 7 by `weights[2]`.

torch has a grouped kernel, which reads `ends` on the device, only for bf16 on Hopper and B200 GPUs. The operators here
serve everywhere else. They multiply the groups in turn, for which the host has to know `ends`. The caller copies them
once with `ends_to_host`, and that copy serves both of a layer's matmuls and their backward passes. torch's own fallback
would wait for the GPU in each of those six.

They are torch operators so that no shape that the compiler sees depends on the groups' sizes.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optforge.runtime.devices import machine_of

ALIGNMENT = 8
"""torch's grouped kernel takes only weights whose two sizes are multiples of this."""

_READS_ON_HOST = (torch.Tag.cudagraph_unsafe,)  # Inductor leaves an operator with this tag out of its CUDA graphs.


@torch.compiler.assume_constant_result
def has_grouped_kernel(device: torch.device) -> bool:
    """Whether `F.grouped_mm` multiplies bf16 on this device without reading the groups' sizes on the host."""
    is_nvidia = torch.version.hip is None  # AMD's GPUs have capabilities with the same numbers.
    major, _ = machine_of(device).capability
    return is_nvidia and major in (9, 10)


@torch.library.custom_op("optforge::group_ends_to_host", mutates_args=(), tags=_READS_ON_HOST)
def ends_to_host(ends: Tensor) -> Tensor:
    """Waits for the GPU. Selective checkpointing keeps the results of optforge's operators, so it waits only once."""
    return ends.cpu()


@ends_to_host.register_fake
def _ends_like(ends: Tensor) -> Tensor:
    return torch.empty_like(ends, device="cpu")


@torch.library.custom_op("optforge::grouped_product", mutates_args=(), tags=_READS_ON_HOST)
def grouped_product(rows: Tensor, weights: Tensor, ends: Tensor, is_transposed: bool) -> Tensor:
    """Multiplies each group of rows by its own weight.

    Args:
        rows: The rows of all groups, as (rows, inputs).
        weights: They are (groups, outputs, inputs), or with `is_transposed` (groups, inputs, outputs).
        ends: The row at which each group ends, on the host.
        is_transposed: See `weights`.
    """
    result = _product_like(rows, weights, ends, is_transposed)
    right_factors = weights if is_transposed else weights.transpose(1, 2)
    for group, weight in zip(_groups(ends), right_factors, strict=True):
        _multiply_into(result[group], rows[group], weight)
    return result


@torch.library.custom_op("optforge::grouped_outer_product", mutates_args=(), tags=_READS_ON_HOST)
def _grouped_outer_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """Returns `left[group].t() @ right[group]` for each group, stacked. These are the gradients of the weights."""
    result = _outer_product_like(left, right, ends)
    for group, part in zip(_groups(ends), result, strict=True):
        _multiply_into(part, left[group].t(), right[group])
    return result


def _groups(ends: Tensor) -> list[slice]:
    edges = [0, *np.from_dlpack(ends).tolist()]
    return [slice(start, end) for start, end in pairwise(edges)]


def _multiply_into(result: Tensor, left: Tensor, right: Tensor) -> None:
    if result.is_cuda or result.dtype == torch.float32:
        torch.mm(left, right, out=result)
    else:  # fusion.cpu_matmul widens only the plain operator.
        result.copy_(left @ right)


def _product_like(rows: Tensor, weights: Tensor, ends: Tensor, is_transposed: bool) -> Tensor:
    outputs = weights.shape[2] if is_transposed else weights.shape[1]
    return rows.new_empty(rows.shape[0], outputs)


def _outer_product_like(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weights, ends, is_transposed = inputs
    ctx.is_transposed = is_transposed
    # Only the gradient of the weights needs the rows, so frozen experts do not keep them.
    ctx.save_for_backward(rows if weights.requires_grad else None, weights, ends)


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    rows, weights, ends = ctx.saved_tensors
    d_rows = None
    if ctx.needs_input_grad[0]:
        d_rows = grouped_product(upstream, weights, ends, not ctx.is_transposed)
    if rows is None:
        d_weights = None
    elif ctx.is_transposed:
        d_weights = _grouped_outer_product(rows, upstream, ends)
    else:
        d_weights = _grouped_outer_product(upstream, rows, ends)
    return d_rows, d_weights, None, None


grouped_product.register_fake(_product_like)
grouped_product.register_autograd(_backward, setup_context=_save_for_backward)
_grouped_outer_product.register_fake(_outer_product_like)
