"""The two products that grouped_matmul.py is made of, each as a GPU kernel and as a plain loop over the groups.

`ends` holds the row at which each group ends, and where it lies decides which of the two runs. On a GPU it is read by
the Triton kernels of grouped_triton.py. On the host it is read by the loop, which calls one matmul for each group.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optforge.kernels.checked import FirstUseCheck

_LARGEST_TILE = 128
_TRITON_ALIGNMENT = 16  # Triton builds another kernel, with wider loads, for a size that this divides.
_EXAMPLE_ENDS = (3, 3, 3, _LARGEST_TILE + 8)  # It has empty groups, and one that takes more than one tile.


def multiply_groups(
    result: Tensor,
    rows: Tensor,
    weights: Tensor,
    ends: Tensor,
    *,
    is_transposed: bool,
    first_group: int = 0,
    adds: bool = False,
) -> None:
    """Multiplies some consecutive groups of rows by their weights. It leaves the other rows of `result` alone.

    Args:
        result: Where the products go, as (rows, outputs).
        rows: The rows of all groups, as (rows, inputs).
        weights: One matrix for each group from `first_group` on, in the dtype of `rows`.
        ends: The row at which each of all the groups ends.
        is_transposed: Whether a matrix is (inputs, outputs). Otherwise it is (outputs, inputs).
        first_group: The group that `weights[0]` belongs to.
        adds: Whether the products are added to what `result` holds.
    """
    sizes = (_example_size(rows.shape[1]), _example_size(result.shape[1]))
    if ends.is_cuda and PRODUCT.passes(rows.device, (rows.dtype, len(ends), *sizes, is_transposed, adds)):
        with torch.cuda.device(rows.device):  # Triton launches on the current device.
            _product_on_gpu(result, rows, weights.contiguous(), ends, first_group, is_transposed, adds)
    else:
        _product_in_turn(result, rows, weights, ends, first_group, is_transposed, adds)


def sum_outer_products(result: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
    """Writes `left[group].t() @ right[group]` into `result[group]`, which may have a wider dtype than they have."""
    sizes = (_example_size(left.shape[1]), _example_size(right.shape[1]))
    if ends.is_cuda and OUTER_PRODUCT.passes(left.device, (left.dtype, result.dtype, *sizes)):
        with torch.cuda.device(left.device):
            _outer_product_on_gpu(result, left, right, ends)
    else:
        _outer_product_in_turn(result, left, right, ends)


def group_edges(ends: Tensor) -> list[int]:
    """Returns the first row of each group, and then the number of rows. If `ends` is on a GPU, this waits for it."""
    return [0, *np.from_dlpack(ends.cpu()).tolist()]


def _product_in_turn(
    result: Tensor, rows: Tensor, weights: Tensor, ends: Tensor, first_group: int, is_transposed: bool, adds: bool
) -> None:
    edges = group_edges(ends)[first_group : first_group + len(weights) + 1]
    right_factors = weights if is_transposed else weights.transpose(1, 2)
    for (start, end), weight in zip(pairwise(edges), right_factors, strict=True):
        if start == end:
            continue
        if adds:
            result[start:end].addmm_(rows[start:end], weight)
        else:
            _multiply_into(result[start:end], rows[start:end], weight)


def _outer_product_in_turn(result: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
    for (start, end), part in zip(pairwise(group_edges(ends)), result, strict=True):
        # The sums are taken in the result's dtype, so that they cannot overflow fp16 on their way into fp32.
        _multiply_into(part, left[start:end].t().to(result.dtype), right[start:end].to(result.dtype))


def _multiply_into(result: Tensor, left: Tensor, right: Tensor) -> None:
    if result.is_cuda or result.dtype == torch.float32:
        torch.mm(left, right, out=result)
    else:  # fusion.cpu_matmul widens only the plain operator.
        result.copy_(left @ right)


def _product_on_gpu(*arguments: Any) -> None:
    from optforge.kernels.grouped_triton import launch_product

    launch_product(*arguments)


def _outer_product_on_gpu(*arguments: Any) -> None:
    from optforge.kernels.grouped_triton import launch_outer_product

    launch_outer_product(*arguments)


def _example_size(size: int) -> int:
    """Returns a small size for which Triton builds the same kernel as for `size`."""
    if size <= _LARGEST_TILE:
        return size
    is_aligned = size % _TRITON_ALIGNMENT == 0
    return _LARGEST_TILE + (_TRITON_ALIGNMENT if is_aligned else 1)


def _small_integers(dtype: torch.dtype, *shape: int) -> Tensor:
    """Every dtype holds these and their sums exactly, and TF32 too."""
    return torch.randint(-1, 2, shape).to(dtype)


def _product_example(dtype: torch.dtype, groups: int, inputs: int, outputs: int, transposed: bool, adds: bool) -> Any:
    """The number of groups is a constant of the kernel. Only the last few of them get a weight, as in a last chunk."""
    last_ends = _EXAMPLE_ENDS[-groups:]
    first_group = groups - len(last_ends)
    ends = torch.tensor((1,) * first_group + last_ends, dtype=torch.int32)
    shape = (inputs, outputs) if transposed else (outputs, inputs)
    result = _small_integers(dtype, last_ends[-1], outputs)
    rows = _small_integers(dtype, last_ends[-1], inputs)
    return result, rows, _small_integers(dtype, len(last_ends), *shape), ends, first_group, transposed, adds


def _outer_product_example(dtype: torch.dtype, result_dtype: torch.dtype, left_width: int, right_width: int) -> Any:
    result = _small_integers(result_dtype, len(_EXAMPLE_ENDS), left_width, right_width)
    left = _small_integers(dtype, _EXAMPLE_ENDS[-1], left_width)
    right = _small_integers(dtype, _EXAMPLE_ENDS[-1], right_width)
    return result, left, right, torch.tensor(_EXAMPLE_ENDS, dtype=torch.int32)


PRODUCT = FirstUseCheck("grouped_product", _product_on_gpu, _product_in_turn, _product_example)
OUTER_PRODUCT = FirstUseCheck(
    "grouped_outer_product", _outer_product_on_gpu, _outer_product_in_turn, _outer_product_example
)
