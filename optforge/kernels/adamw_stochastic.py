"""One step of AdamW on bf16 weights and moments, computed in fp32 and rounded stochastically, as one kernel in place.

bf16 is the upper half of fp32. Adding 16 random bits to the lower half before it is cut off rounds a value up with the
odds that make it right on average.

The random bits are a hash of the element's number and a key. So the kernel needs no state, replicas that use the same
key stay equal, and the reference draws the same bits.
"""

from typing import Any

import torch
from torch import Tensor

from optforge.kernels.checked import Kernel, Variant
from optforge.kernels.flat import example_size
from optforge.kernels.formats import FIRST_MULTIPLIER, SECOND_MULTIPLIER

_AT_ONCE = {"cpu": 2**17, "cuda": 2**23}  # In elements. On a CPU, that many stay in the cache.


def round_stochastically(values: Tensor, noise: Tensor) -> Tensor:
    """Rounds fp32 `values` by the lower 16 bits of int32 `noise`. The result is fp32, and is exact in bf16."""
    bits = (noise & 0xFFFF).add_(values.view(torch.int32))
    rounded = bits.bitwise_and_(-(2**16)).view(torch.float32)  # This clears the lower 16 bits.
    return rounded.where(values.isfinite(), values)


def _hashed(numbers: Tensor) -> Tensor:
    """Mixes the bits of each int32. The mask undoes the sign that a shift of a negative number brings in."""
    for multiplier in (FIRST_MULTIPLIER, SECOND_MULTIPLIER):
        numbers = (numbers >> 16).bitwise_and_(0xFFFF).bitwise_xor_(numbers).mul_(multiplier)
    return (numbers >> 16).bitwise_and_(0xFFFF).bitwise_xor_(numbers)


def _reference(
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
    """Steps flat tensors in place. `step` counts this step too, and the weight is multiplied by `decay`."""
    first_correction = 1 - first_beta**step
    second_correction = 1 - second_beta**step
    at_once = _AT_ONCE[weight.device.type]
    for start in range(0, len(weight), at_once):
        part = slice(start, start + at_once)
        wide = gradient[part].float()
        first = first_moment[part].float().lerp_(wide, 1 - first_beta)
        second = second_moment[part].float().lerp_(wide.square(), 1 - second_beta)
        direction = (first / first_correction).div_((second / second_correction).sqrt_().add_(eps))
        updated = direction.mul_(-rate).add_(weight[part], alpha=decay)

        numbers = torch.arange(start, start + len(wide), device=weight.device).int()
        noise = _hashed(numbers.add_(key))
        more_noise = _hashed(noise)
        weight[part] = round_stochastically(updated, noise)
        first_moment[part] = round_stochastically(first, more_noise)
        second_moment[part] = round_stochastically(second, more_noise >> 16)


def _on_gpu(*arguments: Any) -> None:
    from optforge.kernels.adamw_triton import launch_stochastic

    launch_stochastic(*arguments)


def _variant(weight: Tensor, gradient: Tensor, *_: Any) -> Variant:
    return example_size(gradient), gradient.dtype


def _example(size: int, gradient_dtype: torch.dtype) -> Any:
    weight, gradient, first, second = (torch.randn(size).bfloat16() for _ in range(4))
    step = torch.tensor(3.0)
    settings = {"rate": 0.5, "decay": 0.75, "first_beta": 0.8, "second_beta": 0.9, "eps": 0.1, "key": 12345}
    return weight, gradient.to(gradient_dtype), first, second.abs(), step, *settings.values()


ADAMW_STOCHASTIC = Kernel(
    "adamw_stochastic",
    fast=_on_gpu,
    reference=_reference,
    variant=_variant,
    example=_example,
    writes=("weight", "first_moment", "second_moment"),
)
