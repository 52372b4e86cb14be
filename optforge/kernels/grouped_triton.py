# mypy: ignore-errors
"""The GPU kernels of grouped_kernels.py. They read where each group ends on the GPU, so the host never waits.

The host has to choose the grid without knowing the groups' sizes. A tile of rows never spans two groups, so there are
at most `rows / TILE_ROWS + groups` tiles. That many programs start, each works out from `ends` which tile is its own,
and those that are left over return at once. With tiles of 4 rows:

    ends       [5, 5, 8]
    tiles      group 0 has two, group 1 none, and group 2 one
    programs   0 takes rows 0 to 3, 1 takes row 4, 2 takes rows 5 to 7, and 3 and 4 return

The tiles are fixed. Tuning them at run time would wait for the GPU, and these fit the shared memory of every GPU from
the A100 on.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_SMALLEST_TILE = 16  # `tl.dot` takes nothing smaller, so an adapter's rank is padded to this.
_STAGES = 3


class _Tiles(NamedTuple):
    """The largest tile of a result, and how many terms of its sums are added at a time."""

    height: int
    width: int
    depth: int


_HALF_TILES = _Tiles(128, 128, 64)
_FP32_TILES = _Tiles(64, 64, 16)


def launch_product(
    result: Tensor, rows: Tensor, weights: Tensor, ends: Tensor, first_group: int, is_transposed: bool, adds: bool
) -> None:
    """Runs `grouped_kernels.multiply_groups`. All tensors have to be contiguous."""
    inputs = rows.shape[1]
    outputs = result.shape[1]
    largest = _largest_tiles(rows.dtype)
    widest = largest.width // 2 if adds else largest.width  # Adding holds the old tile in registers too.
    tiles = _Tiles(largest.height, _tile_for(outputs, widest), _tile_for(inputs, largest.depth))
    grid = (triton.cdiv(outputs, tiles.width), len(rows) // tiles.height + len(weights))
    _product_kernel[grid](
        result,
        rows,
        weights,
        ends,
        first_group,
        len(weights),
        inputs,
        outputs,
        IS_TRANSPOSED=is_transposed,
        ADDS=adds,
        PRECISION=_input_precision(),
        MOST_GROUPS=triton.next_power_of_2(len(ends)),
        HEIGHT=tiles.height,
        WIDTH=tiles.width,
        DEPTH=tiles.depth,
        num_warps=8,
        num_stages=_STAGES,
    )


def launch_outer_product(result: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
    """Runs `grouped_kernels.sum_outer_products`. All tensors have to be contiguous."""
    groups, left_width, right_width = result.shape
    largest = _largest_tiles(left.dtype)
    tiles = _Tiles(_tile_for(left_width, largest.height), _tile_for(right_width, largest.width), largest.depth)
    grid = (triton.cdiv(right_width, tiles.width), triton.cdiv(left_width, tiles.height), groups)
    _outer_product_kernel[grid](
        result,
        left,
        right,
        ends,
        left_width,
        right_width,
        PRECISION=_input_precision(),
        HEIGHT=tiles.height,
        WIDTH=tiles.width,
        DEPTH=tiles.depth,
        num_warps=8,
        num_stages=_STAGES,
    )


def _largest_tiles(dtype: torch.dtype) -> _Tiles:
    return _FP32_TILES if dtype == torch.float32 else _HALF_TILES


def _tile_for(size: int, largest: int) -> int:
    return min(largest, max(_SMALLEST_TILE, triton.next_power_of_2(size)))


def _input_precision() -> str:
    """Triton would round fp32 operands to TF32 unasked. This follows torch's switch."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


@triton.jit(do_not_specialize=["first_group", "groups"])
def _product_kernel(
    result,
    rows,
    weights,
    ends,
    first_group,
    groups,
    inputs,
    outputs,
    IS_TRANSPOSED: tl.constexpr,
    ADDS: tl.constexpr,
    PRECISION: tl.constexpr,
    MOST_GROUPS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
):
    # Find the group that this program's tile of rows belongs to.
    tile = tl.program_id(1)
    numbers = tl.arange(0, MOST_GROUPS)
    is_group = numbers < groups
    group_ends = tl.load(ends + first_group + numbers, is_group, 0)
    group_starts = tl.load(ends + first_group + numbers - 1, is_group & (first_group + numbers > 0), 0)
    tile_counts = (group_ends - group_starts + HEIGHT - 1) // HEIGHT
    is_earlier = tl.cumsum(tile_counts, 0) <= tile
    group = tl.sum(is_earlier.to(tl.int32), 0)
    if group >= groups:
        return
    tile_in_group = tile - tl.sum(tl.where(is_earlier, tile_counts, 0), 0)
    first_row = tl.sum(tl.where(numbers == group, group_starts, 0), 0) + tile_in_group * HEIGHT
    rows_left = tl.load(ends + first_group + group) - first_row

    # Only the offset of the tile itself can outgrow 32 bits.
    rows += first_row.to(tl.int64) * inputs
    result += first_row.to(tl.int64) * outputs
    weights += group.to(tl.int64) * inputs * outputs
    row = tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]

    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for first_term in range(0, inputs, DEPTH):
        term = first_term + tl.arange(0, DEPTH)
        left = tl.load(rows + row * inputs + term[None, :], (row < rows_left) & (term[None, :] < inputs), 0)
        places = term[:, None] * outputs + column if IS_TRANSPOSED else column * inputs + term[:, None]
        right = tl.load(weights + places, (term[:, None] < inputs) & (column < outputs), 0)
        total = tl.dot(left, right, total, input_precision=PRECISION)

    is_inside = (row < rows_left) & (column < outputs)
    if ADDS:
        total += tl.load(result + row * outputs + column, is_inside, 0).to(tl.float32)
    tl.store(result + row * outputs + column, total.to(result.dtype.element_ty), is_inside)


@triton.jit
def _outer_product_kernel(
    result,
    left,
    right,
    ends,
    left_width,
    right_width,
    PRECISION: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Each program sums one tile over all the rows of one group, so no atomics are needed and every run agrees."""
    group = tl.program_id(2)
    start = tl.load(ends + group - 1, group > 0, 0)
    count = tl.load(ends + group) - start
    left += start.to(tl.int64) * left_width
    right += start.to(tl.int64) * right_width
    left_column = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    right_column = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    row = tl.arange(0, DEPTH)

    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for rows_done in range(0, count, DEPTH):
        is_row = row < count - rows_done
        lefts = tl.load(left + row[None, :] * left_width + left_column, is_row[None, :] & (left_column < left_width), 0)
        rights = tl.load(
            right + row[:, None] * right_width + right_column, is_row[:, None] & (right_column < right_width), 0
        )
        total = tl.dot(lefts, rights, total, input_precision=PRECISION)
        left += DEPTH * left_width
        right += DEPTH * right_width

    result += group.to(tl.int64) * left_width * right_width
    is_inside = (left_column < left_width) & (right_column < right_width)
    tl.store(result + left_column * right_width + right_column, total.to(result.dtype.element_ty), is_inside)
