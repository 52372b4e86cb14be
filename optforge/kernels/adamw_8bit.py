"""One step of AdamW with both moments of an element in 16 bits, as one kernel that works in place.

Nine bits hold the logarithm of the second moment's root, and seven hold the first moment over that root:

    code  = 128 * root_code + ratio_code + 64
    root  = 2 ** (root_code / 12 - 9)                        for a root_code from -256 to 255
    first = root * 4 * ratio_code * |ratio_code| / 63 ** 2   for a ratio_code from -63 to 63

The moments are kept with their bias corrected. The point at which a code rounds up moves from step to step, so that a
moment which changes by less than one code still follows.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optforge.kernels.checked import Kernel, Variant
from optforge.kernels.flat import example_size
from optforge.kernels.formats import LARGEST_RATIO, MIDDLE_OCTAVE, RATIO_LEVELS, ROOTS_AN_OCTAVE

# The multiples of these two spread evenly over 0 to 1.
_GOLDEN = (math.sqrt(5) - 1) / 2
_SILVER = math.sqrt(2) - 1
_AT_ONCE = 2**23  # The reference widens this many elements to fp32 at a time.


class StepNumbers(NamedTuple):
    """The numbers that change from step to step."""

    first_share: float  # The share of the new gradient in the first moment, with the bias correction.
    second_share: float
    eps: float
    root_offset: float  # It lies between 0 and 1, and is added to a root's code before that is rounded down.
    ratio_offset: float

    @classmethod
    def at(cls, step: int, betas: Sequence[float], eps: float) -> "StepNumbers":
        """Returns the numbers of a step, counted from 1."""
        first_share, second_share = ((1 - float(beta)) / (1 - float(beta) ** step) for beta in betas)
        return cls(first_share, second_share, eps, step * _GOLDEN % 1, step * _SILVER % 1)


def advance_moments(gradient: Tensor, codes: Tensor, numbers: Sequence[Any] | Tensor) -> tuple[Tensor, Tensor]:
    """Returns Adam's direction, from the moments before they are rounded, and their new codes.

    `numbers` are the `StepNumbers`, or a tensor of them.
    """
    first_share, second_share, eps, root_offset, ratio_offset = (numbers[index] for index in range(5))
    first, root = decode_moments(codes)
    first.lerp_(gradient, first_share)
    root.square_().lerp_(gradient.square(), second_share).sqrt_()

    # Each code is the inverse of its formula in the header, rounded. The ratio is taken to the rounded root.
    root_code = root.log2().sub_(MIDDLE_OCTAVE).mul_(ROOTS_AN_OCTAVE)
    root_code.add_(root_offset).floor_().clamp_(-256, 255)
    ratio_code = first.abs().div_(_root_of(root_code)).sqrt_().mul_(RATIO_LEVELS / LARGEST_RATIO**0.5)
    ratio_code.add_(ratio_offset).floor_().clamp_(max=RATIO_LEVELS).copysign_(first)

    direction = first.div_(root.add_(eps))
    new_codes = root_code.mul_(128).add_(ratio_code).add_(64).to(torch.int16)
    return direction, new_codes


def decode_moments(codes: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the first moment and the root of the second, in fp32."""
    root = _root_of((codes >> 7).float())
    ratio_code = (codes & 127).float().sub_(64)
    first = ratio_code.abs().mul_(ratio_code).mul_(root).mul_(LARGEST_RATIO / RATIO_LEVELS**2)
    return first, root


def _root_of(code: Tensor) -> Tensor:
    return (code / ROOTS_AN_OCTAVE).add_(MIDDLE_OCTAVE).exp2_()


def _reference(
    weight: Tensor,
    gradient: Tensor,
    codes: Tensor,
    gradient_scale: Tensor | None,
    numbers: list[float],
    rate: float,
    decay: float,
) -> None:
    """Steps flat tensors in place. The gradient is divided by its scale, and the weight multiplied by `decay`."""
    for start in range(0, len(weight), _AT_ONCE):
        part = slice(start, start + _AT_ONCE)
        wide = gradient[part].float()
        if gradient_scale is not None:
            wide = wide / gradient_scale
        direction, codes[part] = advance_moments(wide, codes[part], numbers)
        weight[part] = direction.mul_(-rate).add_(weight[part], alpha=decay)


def _on_gpu(*arguments: Any) -> None:
    from optforge.kernels.adamw_triton import launch_8bit

    launch_8bit(*arguments)


def _variant(weight: Tensor, gradient: Tensor, codes: Tensor, gradient_scale: Tensor | None, *_: Any) -> Variant:
    return example_size(weight), weight.dtype, gradient.dtype, gradient_scale is not None


def _example(size: int, dtype: torch.dtype, gradient_dtype: torch.dtype, has_scale: bool) -> Any:
    betas = 0.8, 0.9
    _, codes = advance_moments(torch.randn(size), torch.zeros(size, dtype=torch.int16), StepNumbers.at(1, betas, 0.1))
    scale = torch.tensor(2.0) if has_scale else None
    numbers = list(StepNumbers.at(2, betas, 0.1))
    weight = torch.randn(size).to(dtype)
    gradient = torch.randn(size).to(gradient_dtype)
    rate = 0.5
    decay = 0.75
    return weight, gradient, codes, scale, numbers, rate, decay


ADAMW_8BIT = Kernel(
    "adamw_8bit", fast=_on_gpu, reference=_reference, variant=_variant, example=_example, writes=("weight", "codes")
)
