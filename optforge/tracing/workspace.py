"""The memory that a CUDA kernel holds only while it runs. A trace cannot see it, and yet it may set the peak."""

import functools
import math

from optforge.kernels.grouped_matmul import groups_converted_at_once
from optforge.tracing.operator_costs import MATMULS, matmul_factors
from optforge.tracing.operators import Op, Spec

_BLOCKS_AT_ONCE = 132 * 16  # the thread blocks of a reduction that the largest GPUs run together
_COLUMNS_PER_BLOCK = 128
_ROWS_AT_ONCE = 4  # of one block
_FEWEST_VALUES_PER_THREAD = 16
_MOST_VALUES_PER_THREAD = 256


@functools.cache
def scratch_on_gpu(op: Op) -> int:
    """Returns the bytes of a kernel's workspace, or of the contiguous copies that it makes of its inputs."""
    name = op.base
    inputs = op.inputs
    if name.startswith("_scaled_dot_product") and name.endswith("backward"):
        _, query, *_ = inputs
        return 4 * query.numel  # the query's gradient is summed in fp32
    if name == "logsumexp":
        return inputs[0].nbytes  # it first subtracts the largest value from a copy
    if name == "_softmax_backward_data":
        return inputs[0].nbytes  # CUDA's kernel first multiplies the gradient by the output
    if "layer_norm" in name or "softmax" in name:
        return sum(spec.dtype.itemsize * spec.numel for spec in inputs[:2] if not _is_contiguous(spec))
    if name in MATMULS:  # cuBLAS needs the rows or the columns to be contiguous
        return sum(spec.nbytes for spec in matmul_factors(op) if 1 not in spec.strides[-2:] and spec.numel > 1)
    if name == "grouped_product":
        return _converted_experts_bytes(op)
    if name == "sum" and len(op.args) > 1:
        summed, dims, *_ = op.args
        if dims and summed.numel:
            return _partial_sums_bytes(summed, dims, columns=op.outputs[0].numel)
    return 0


def _converted_experts_bytes(op: Op) -> int:
    """Returns the room for the few experts that a grouped product decodes or casts at a time."""
    rows, weights, *_ = op.inputs
    if weights.dtype == rows.dtype:
        return 0
    elements_of_a_group = rows.shape[1] * op.outputs[0].shape[1]
    groups = min(weights.shape[0], groups_converted_at_once(elements_of_a_group, "cuda"))
    return groups * elements_of_a_group * rows.dtype.itemsize


def _partial_sums_bytes(summed: Spec, dims: tuple[int, ...], columns: int) -> int:
    """Returns the staging buffer of a long sum down columns, such as that for a bias's gradient.

    Torch shares such a sum out among several thread blocks, and each of them stores its partial sums.
    """
    values_per_thread = summed.numel // columns // _ROWS_AT_ONCE
    is_along_rows = any(summed.strides[dim] == 1 for dim in dims)
    if values_per_thread < _MOST_VALUES_PER_THREAD or is_along_rows:
        return 0
    if columns > _COLUMNS_PER_BLOCK * _BLOCKS_AT_ONCE:  # the columns alone fill the GPU
        return 0
    blocks_to_fill_gpu = math.ceil(_BLOCKS_AT_ONCE / math.ceil(columns / _COLUMNS_PER_BLOCK))
    most_blocks = math.ceil(values_per_thread / _FEWEST_VALUES_PER_THREAD)
    fewest_blocks = math.ceil(values_per_thread / _MOST_VALUES_PER_THREAD)
    blocks = max(min(blocks_to_fill_gpu, most_blocks), fewest_blocks)
    if blocks == 1:
        return 0
    return 4 * _COLUMNS_PER_BLOCK * columns * blocks


def _is_contiguous(spec: Spec) -> bool:
    expected_stride = 1
    for size, stride in zip(reversed(spec.shape), reversed(spec.strides), strict=True):
        if size > 1 and stride != expected_stride:
            return False
        expected_stride *= size
    return True
