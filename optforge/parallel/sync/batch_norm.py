"""Gives BatchNorm the statistics of all ranks' samples, on any device, so that ranks train as one big batch does.

Each rank sums its values and their squares for each channel, in fp64, and one all-reduce adds up those sums. The
backward pass does the same with the two sums that its formula has. A layer's own `forward` still runs, and only its
call of `F.batch_norm` is replaced, so subclasses that add an activation work too.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from optforge.runtime.world import World
from optforge.techniques.patches import Forward, Patches, forward_of

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def batch_norms(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, _BATCH_NORMS)}


def uses_batch_statistics(norm: Any) -> bool:
    return norm.training or not norm.track_running_stats


def share_statistics(model: nn.Module, world: World, patches: Patches, has_data: Callable[[], bool | None]) -> None:
    """`has_data` is false on a rank that only keeps the others company, and None outside the run's micro-batches."""
    for norm in batch_norms(model).values():
        plain = forward_of(norm)
        if plain is nn.SyncBatchNorm.forward:  # its own exchange needs a GPU
            plain = nn.BatchNorm1d.forward
        patches.set_forward(norm, _forward_over_ranks(plain, world, has_data))


def _forward_over_ranks(plain: Forward, world: World, has_data: Callable[[], bool | None]) -> Forward:
    @torch.compiler.disable
    def over_ranks(norm: nn.Module, *args: Any, **kwargs: Any) -> Any:
        counts = has_data()
        if counts is None:
            return plain(norm, *args, **kwargs)
        with _OverRanks(world, counts):
            return plain(norm, *args, **kwargs)

    def forward(norm: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return (over_ranks if uses_batch_statistics(norm) else plain)(norm, *args, **kwargs)

    return forward


class _OverRanks(TorchFunctionMode):
    def __init__(self, world: World, counts: bool) -> None:
        super().__init__()
        self.world = world
        self.counts = counts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
        with torch.no_grad():
            mean, variance, count = _statistics(input, self.world, self.counts)
            if running_mean is not None and running_var is not None:
                # As torch's own kernel does, this leaves the buffers' versions alone.
                running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.data.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
        wide = torch.promote_types(input.dtype, torch.float32)
        inverse_deviation = (variance + eps).rsqrt().to(wide)
        return _Normalize.apply(input, weight, bias, mean.to(wide), inverse_deviation, count.to(wide), self)


def _statistics(input: Tensor, world: World, counts: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The mean and the variance of each channel, and the number of values in it, over all ranks."""
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    variance, mean = (each.double() for each in torch.var_mean(wide, _other_dimensions(input), correction=0))
    own_count = input.numel() // input.shape[1] if counts else 0
    sums = torch.stack([torch.ones_like(mean), mean, variance + mean.square()]) * own_count
    count, total, squares = world.sum(sums.nan_to_num())
    mean = total / count
    return mean, (squares / count - mean.square()).clamp(min=0), count


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        inverse_deviation: Tensor,
        count: Tensor,
        ranks: _OverRanks,
    ) -> Tensor:
        ctx.save_for_backward(input, weight, mean, inverse_deviation, count)
        ctx.ranks = ranks
        scale = inverse_deviation if weight is None else inverse_deviation * weight
        output = (input - _by_channel(mean, input)) * _by_channel(scale, input)
        return (output if bias is None else output.add_(_by_channel(bias, input))).to(input.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, inverse_deviation, count = ctx.saved_tensors
        normalized = (input - _by_channel(mean, input)) * _by_channel(inverse_deviation, input)
        bias_gradient = upstream.sum(_other_dimensions(input), dtype=mean.dtype)
        weight_gradient = (upstream * normalized).sum(_other_dimensions(input))

        # Every sample has moved the statistics, so each gets a part of all ranks' gradients.
        through_mean, through_variance = ctx.ranks.world.sum(torch.stack([bias_gradient, weight_gradient])) / count
        gradient = upstream - _by_channel(through_mean, input) - normalized * _by_channel(through_variance, input)
        scale = inverse_deviation if weight is None else inverse_deviation * weight
        gradient = gradient * _by_channel(scale * ctx.ranks.counts, input)
        _, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        of_affine = weight_gradient if needs_weight else None, bias_gradient if needs_bias else None
        return gradient.to(input.dtype), *of_affine, None, None, None, None


def _other_dimensions(input: Tensor) -> list[int]:
    return [0, *range(2, input.ndim)]


def _by_channel(values: Tensor, input: Tensor) -> Tensor:
    return values.view(-1, *[1] * (input.ndim - 2))
