"""Multiplies consecutive groups of rows, each by a weight of its own, as the experts of a mixture do.

`ends` holds the row at which each group ends. With `ends = [3, 3, 8]`, rows 0 to 2 are multiplied by `weights[0]`, no
row by `weights[1]`, and rows 3 to 7 by `weights[2]`.

    where                           what multiplies                  the host waits
    Hopper and B200, in bf16        torch's grouped kernel           never
    any other GPU from the A100 on  grouped_triton.py                never
    older GPUs, and the CPU         one matmul for each group        once a layer, in `ends_to_host`

Weights that are quantized, or stored in another dtype, are converted a few groups at a time, forward and again
backward. Only the stored form is kept, so not even one layer's experts are ever all decoded.

A LoRA adapter adds `scale * (x A') B'` to each group's product, where a prime marks a transpose. That takes two more
grouped matmuls, which are as thin as the rank, and never makes `B A`. The gradient of `x` is the same kind of product,
with the weights transposed and the two factors swapped, so one operator serves both passes.

The products are torch operators so that no shape that the compiler sees depends on the groups' sizes.
"""

import importlib.util
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from optforge.kernels.dequantize import dequantize
from optforge.kernels.grouped_kernels import group_edges, multiply_groups, sum_outer_products
from optforge.kernels.quantize import QuantizedLayout
from optforge.runtime.devices import machine_of

OLDEST_CAPABILITY = (8, 0)
"""Triton uses the tensor cores only from the A100 on."""

_ALIGNMENT = 8  # torch's grouped kernel takes only weights whose two sizes are multiples of this.
_KERNEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
# A CPU keeps this many values in its cache. On a GPU, fewer would leave multiprocessors idle.
_ELEMENTS_CONVERTED_AT_ONCE = {"cpu": 2**20, "cuda": 2**26}
# Inductor leaves an operator with this tag out of its CUDA graphs. It cannot know whether the loop on the host runs.
_MAY_READ_ON_HOST = (torch.Tag.cudagraph_unsafe,)


class GroupedAdapter(NamedTuple):
    """One LoRA adapter for each group. The factors may be views with any strides, and have a wider dtype."""

    down: Tensor  # A, of (groups, rank, inputs)
    up: Tensor  # B transposed, of (groups, rank, outputs)
    scale: float


def grouped_linear(
    rows: Tensor,
    weights: Tensor,
    ends: Tensor,
    is_transposed: bool,
    layout: QuantizedLayout | None = None,
    adapter: GroupedAdapter | None = None,
) -> Tensor:
    """Multiplies each group of rows by its own weight, in the dtype of `rows`.

    Args:
        rows: The rows of all groups, as (rows, inputs).
        weights: They are (groups, outputs, inputs), or with `is_transposed` (groups, inputs, outputs).
        ends: The row at which each group ends, in int32. It has to be on the host unless `reads_ends_on_device`.
        is_transposed: See `weights`.
        layout: How `weights` are quantized, if they are.
        adapter: What LoRA adds to the weights.
    """
    if weights.requires_grad:
        weights = weights.to(rows.dtype)
    if adapter is None and _suits_torch_kernel(rows, weights):
        return F.grouped_mm(rows, weights if is_transposed else weights.mT, offs=ends)
    bits = layout.bits if layout else 0
    columns = layout.columns if layout else weights.shape[2]
    down, up, scale = adapter or (None, None, 1.0)
    result, _ = _grouped_product(rows, weights, ends, is_transposed, bits, columns, down, up, scale)
    return result


@torch.compiler.assume_constant_result
def reads_ends_on_device(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether this GPU has a grouped matmul for `dtype`."""
    is_recent = machine_of(device).capability >= OLDEST_CAPABILITY
    return is_recent and dtype in _KERNEL_DTYPES and importlib.util.find_spec("triton") is not None


def groups_converted_at_once(elements_of_a_group: int, device_type: str) -> int:
    """Returns how many groups' weights are decoded or cast at a time."""
    return max(1, _ELEMENTS_CONVERTED_AT_ONCE[device_type] // elements_of_a_group)


@torch.library.custom_op("optforge::group_ends_to_host", mutates_args=(), tags=_MAY_READ_ON_HOST)
def ends_to_host(ends: Tensor) -> Tensor:
    """Waits for the GPU. Selective checkpointing keeps the results of optforge's operators, so it waits only once."""
    return ends.cpu()


@ends_to_host.register_fake
def _ends_like(ends: Tensor) -> Tensor:
    return torch.empty_like(ends, device="cpu")


@torch.compiler.assume_constant_result
def _has_torch_kernel(device: torch.device) -> bool:
    """Whether `F.grouped_mm` multiplies bf16 on this device without reading the groups' sizes on the host."""
    is_nvidia = torch.version.hip is None  # AMD's GPUs have capabilities with the same numbers.
    major, _ = machine_of(device).capability
    return is_nvidia and major in (9, 10) and reads_ends_on_device(device, torch.bfloat16)


def _suits_torch_kernel(rows: Tensor, weights: Tensor) -> bool:
    is_aligned = all(size % _ALIGNMENT == 0 for size in weights.shape[1:])
    return rows.dtype == weights.dtype == torch.bfloat16 and is_aligned and _has_torch_kernel(rows.device)


@torch.library.custom_op("optforge::grouped_product", mutates_args=(), tags=_MAY_READ_ON_HOST)
def _grouped_product(
    rows: Tensor,
    weights: Tensor,
    ends: Tensor,
    is_transposed: bool,
    bits: int,
    columns: int,
    down: Tensor | None,
    up: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """Returns the product, and the adapter's `scale * x A'`, which has no columns if there is no adapter."""
    rows = rows.contiguous()
    result = _base_product(rows, weights, ends, is_transposed, bits, columns)
    if down is None or up is None:
        return result, rows.new_empty(len(rows), 0)

    low = rows.new_empty(len(rows), down.shape[1])
    multiply_groups(low, rows, _contiguous_as(down * scale, rows.dtype), ends, is_transposed=False)
    multiply_groups(result, low, _contiguous_as(up, rows.dtype), ends, is_transposed=True, adds=True)
    return result, low


def _base_product(rows: Tensor, weights: Tensor, ends: Tensor, is_transposed: bool, bits: int, columns: int) -> Tensor:
    if _suits_torch_kernel(rows, weights):
        return F.grouped_mm(rows, weights if is_transposed else weights.mT, offs=ends)

    result = rows.new_empty(len(rows), columns if is_transposed else weights.shape[1])
    if weights.dtype == rows.dtype:
        multiply_groups(result, rows, weights, ends, is_transposed=is_transposed)
        return result

    at_once = groups_converted_at_once(weights.shape[1] * columns, rows.device.type)
    edges = None if ends.is_cuda else group_edges(ends)
    for first in range(0, len(weights), at_once):
        stored = weights[first : first + at_once]
        if edges is not None and edges[first] == edges[first + len(stored)]:  # In decoding, most experts get no row.
            continue
        matrices = dequantize(stored, bits, columns, rows.dtype) if bits else _contiguous_as(stored, rows.dtype)
        multiply_groups(result, rows, matrices, ends, is_transposed=is_transposed, first_group=first)
        del matrices  # The next ones then take the same memory.
    return result


def _contiguous_as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, memory_format=torch.contiguous_format).contiguous()


@_grouped_product.register_fake
def _product_like(
    rows: Tensor,
    weights: Tensor,
    ends: Tensor,
    is_transposed: bool,
    bits: int,
    columns: int,
    down: Tensor | None,
    up: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    outputs = columns if is_transposed else weights.shape[1]
    rank = 0 if down is None else down.shape[1]
    return rows.new_empty(rows.shape[0], outputs), rows.new_empty(rows.shape[0], rank)


@torch.library.custom_op("optforge::grouped_outer_product", mutates_args=(), tags=_MAY_READ_ON_HOST)
def _grouped_outer_product(left: Tensor, right: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `left[group].t() @ right[group]` for each group, stacked. These are the gradients of the weights."""
    result = _outer_product_like(left, right, ends, dtype)
    sum_outer_products(result, left.contiguous(), right.contiguous(), ends)
    return result


@_grouped_outer_product.register_fake
def _outer_product_like(left: Tensor, right: Tensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1], dtype=dtype)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    rows, weights, ends, is_transposed, bits, columns, down, up, scale = inputs
    _, low = output
    ctx.is_transposed = is_transposed
    ctx.bits = bits
    ctx.columns = columns
    ctx.scale = scale
    ctx.trains_weights = weights.requires_grad
    ctx.trains_down = down is not None and down.requires_grad
    ctx.trains_up = up is not None and up.requires_grad
    # Only the gradients of the weights and of A need the rows, so frozen experts do not keep them.
    keeps_rows = ctx.trains_weights or ctx.trains_down
    ctx.save_for_backward(rows if keeps_rows else None, weights, ends, down, up, low)


def _backward(ctx: Any, upstream: Tensor, _d_low: Tensor) -> tuple[Tensor | None, ...]:
    rows, weights, ends, down, up, low = ctx.saved_tensors
    d_rows = None
    d_weights = None
    d_down = None
    d_up = None
    if ctx.needs_input_grad[0] or ctx.trains_down:
        is_transposed = not ctx.is_transposed
        d_rows, d_low = _grouped_product(
            upstream, weights, ends, is_transposed, ctx.bits, ctx.columns, up, down, ctx.scale
        )
        if ctx.trains_down:
            d_down = _grouped_outer_product(d_low, rows, ends, down.dtype)
    if ctx.trains_up:
        d_up = _grouped_outer_product(low, upstream, ends, up.dtype)
    if ctx.trains_weights:
        left, right = (rows, upstream) if ctx.is_transposed else (upstream, rows)
        d_weights = _grouped_outer_product(left, right, ends, weights.dtype)
    return d_rows, d_weights, None, None, None, None, d_down, d_up, None


_grouped_product.register_autograd(_backward, setup_context=_save_for_backward)
