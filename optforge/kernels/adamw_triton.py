# mypy: ignore-errors
"""The GPU kernels of adamw_8bit.py and adamw_stochastic.py. Each follows its reference line by line."""

import math

import triton
import triton.language as tl
from torch import Tensor

from optforge.kernels import formats

_ELEMENTS_A_PROGRAM = 2048
_WARPS = 8
_ROOTS_AN_OCTAVE = tl.constexpr(formats.ROOTS_AN_OCTAVE)
_MIDDLE_OCTAVE = tl.constexpr(formats.MIDDLE_OCTAVE)
_RATIO_LEVELS = tl.constexpr(formats.RATIO_LEVELS)
_RATIO_OF_SQUARED_CODE = tl.constexpr(formats.LARGEST_RATIO / formats.RATIO_LEVELS**2)
_CODE_OF_ROOTED_RATIO = tl.constexpr(formats.RATIO_LEVELS / formats.LARGEST_RATIO**0.5)
_FIRST_MULTIPLIER = tl.constexpr(formats.FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(formats.SECOND_MULTIPLIER)


def launch_8bit(
    weight: Tensor,
    gradient: Tensor,
    codes: Tensor,
    gradient_scale: Tensor | None,
    numbers: list[float],
    rate: float,
    decay: float,
) -> None:
    """Takes one step in place. The arguments are those of the reference in adamw_8bit.py."""
    _adamw_8bit_kernel[(triton.cdiv(len(weight), _ELEMENTS_A_PROGRAM),)](
        weight,
        gradient,
        codes,
        gradient_scale,
        *numbers,
        rate,
        decay,
        len(weight),
        ELEMENTS=_ELEMENTS_A_PROGRAM,
        num_warps=_WARPS,
    )


@triton.jit
def _adamw_8bit_kernel(
    weights, gradients, moments, gradient_scale, first_share, second_share, eps, root_offset, ratio_offset,
    rate, decay, size, ELEMENTS: tl.constexpr,
):  # fmt: skip
    place = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    inside = place < size
    gradient = tl.load(gradients + place, inside, 0).to(tl.float32)
    if gradient_scale is not None:
        gradient = gradient / tl.load(gradient_scale)

    codes = tl.load(moments + place, inside, 0).to(tl.int32)
    root = _root_of((codes >> 7).to(tl.float32))
    ratio_code = ((codes & 127) - 64).to(tl.float32)
    first = tl.abs(ratio_code) * ratio_code * root * _RATIO_OF_SQUARED_CODE

    first = _lerp(first, gradient, first_share)
    root = tl.sqrt(_lerp(root * root, gradient * gradient, second_share))
    weight = tl.load(weights + place, inside, 0).to(tl.float32)
    weight = weight * decay - rate * first / (root + eps)
    tl.store(weights + place, weight.to(weights.dtype.element_ty), inside)

    root_code = tl.floor((tl.log2(root) - _MIDDLE_OCTAVE) * _ROOTS_AN_OCTAVE + root_offset)
    root_code = tl.minimum(tl.maximum(root_code, -256.0), 255.0)
    ratio_code = tl.floor(tl.sqrt(tl.abs(first) / _root_of(root_code)) * _CODE_OF_ROOTED_RATIO + ratio_offset)
    ratio_code = tl.minimum(ratio_code, 1.0 * _RATIO_LEVELS)
    ratio_code = tl.where(first < 0, -ratio_code, ratio_code)
    tl.store(moments + place, (root_code * 128 + ratio_code + 64).to(tl.int16), inside)


@triton.jit
def _root_of(code):
    return tl.exp2(code / _ROOTS_AN_OCTAVE + _MIDDLE_OCTAVE)


@triton.jit
def _lerp(start, end, share):
    """Gives exactly `end` at a share of 1, however much larger `start` is. The first step has that share."""
    return start * (1 - share) + end * share


def launch_stochastic(
    weight: Tensor,
    gradient: Tensor,
    first_moment: Tensor,
    second_moment: Tensor,
    step: Tensor,
    rate: float,
    decay: float,
    first_beta: float,
    second_beta: float,
    eps: float,
    key: int,
) -> None:
    """Takes one step in place. The arguments are those of the reference in adamw_stochastic.py."""
    # fp32 would round a beta of 0.999 by 1e-5 of its distance from 1, so the host works out what needs that distance.
    logarithms = [math.log2(beta) if beta else -math.inf for beta in (first_beta, second_beta)]
    _adamw_stochastic_kernel[(triton.cdiv(len(weight), _ELEMENTS_A_PROGRAM),)](
        weight,
        gradient,
        first_moment,
        second_moment,
        step,
        rate,
        decay,
        1 - first_beta,
        1 - second_beta,
        *logarithms,
        eps,
        key,
        len(weight),
        ELEMENTS=_ELEMENTS_A_PROGRAM,
        num_warps=_WARPS,
    )


@triton.jit(do_not_specialize=["key"])
def _adamw_stochastic_kernel(
    weights, gradients, first_moments, second_moments, steps, rate, decay, first_share, second_share,
    first_log_beta, second_log_beta, eps, key, size, ELEMENTS: tl.constexpr,
):  # fmt: skip
    place = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    inside = place < size
    step = tl.load(steps)
    first_correction = 1 - tl.exp2(step * first_log_beta)
    second_correction = 1 - tl.exp2(step * second_log_beta)

    gradient = tl.load(gradients + place, inside, 0).to(tl.float32)
    first = _lerp(tl.load(first_moments + place, inside, 0).to(tl.float32), gradient, first_share)
    second = _lerp(tl.load(second_moments + place, inside, 0).to(tl.float32), gradient * gradient, second_share)
    direction = first / first_correction / (tl.sqrt(second / second_correction) + eps)
    weight = tl.load(weights + place, inside, 0).to(tl.float32) * decay - rate * direction

    noise = _hashed(place.to(tl.int32) + key)
    more_noise = _hashed(noise)
    tl.store(weights + place, _rounded(weight, noise), inside)
    tl.store(first_moments + place, _rounded(first, more_noise), inside)
    tl.store(second_moments + place, _rounded(second, more_noise >> 16), inside)


@triton.jit
def _hashed(numbers):
    numbers = (((numbers >> 16) & 0xFFFF) ^ numbers) * _FIRST_MULTIPLIER
    numbers = (((numbers >> 16) & 0xFFFF) ^ numbers) * _SECOND_MULTIPLIER
    return ((numbers >> 16) & 0xFFFF) ^ numbers


@triton.jit
def _rounded(values, noise):
    bits = (values.to(tl.int32, bitcast=True) + (noise & 0xFFFF)) & -65536
    is_finite = tl.abs(values) < float("inf")
    return tl.where(is_finite, bits.to(tl.float32, bitcast=True), values).to(tl.bfloat16)
