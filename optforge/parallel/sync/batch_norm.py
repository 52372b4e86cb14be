"""Gives BatchNorm the statistics of all ranks' samples, on any device, so that ranks train as one big batch does.

Each rank sums its values and their squares for each channel, in fp64, and one all-reduce adds up those sums. The
backward pass does the same with the two sums that its formula has. A layer's own `forward` still runs, and only its
call of `F.batch_norm` is replaced, so subclasses that add an activation work too.

For one channel with the values (1, 3) on rank 0 and (8) on rank 1, the ranks add (2, 4, 10) and (1, 8, 64). Both then
have a count of 3, a mean of 4 and a variance of 74 / 3 - 16.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from optforge.runtime.world import World
from optforge.techniques.patches import Forward, Patches, forward_of

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


def batch_norms(model: nn.Module) -> dict[str, BatchNorm]:
    """Returns the model's BatchNorm layers, by name."""
    return {name: module for name, module in model.named_modules() if isinstance(module, BatchNorm)}


def uses_batch_statistics(norm: nn.Module) -> bool:
    """Whether the BatchNorm layer now normalizes by the batch's own statistics, and not by its running ones."""
    return norm.training or not norm.track_running_stats


def share_statistics(model: nn.Module, world: World, patches: Patches, has_data: Callable[[], bool | None]) -> None:
    """Makes each BatchNorm layer of the model use the statistics of all ranks in `world`.

    Args:
        model: The model, which is changed in place.
        world: The data-parallel ranks.
        patches: Takes the change back when it is closed.
        has_data: Returns whether this rank's current micro-batch is real and not padding. It returns None outside the
            run's micro-batches, where the other ranks may not be calling the layer.
    """
    for norm in batch_norms(model).values():
        plain = forward_of(norm)
        if plain is nn.SyncBatchNorm.forward:  # Its own exchange needs a GPU.
            plain = nn.BatchNorm1d.forward
        patches.set_forward(norm, _forward_over_ranks(plain, world, has_data))


def _forward_over_ranks(plain: Forward, world: World, has_data: Callable[[], bool | None]) -> Forward:
    @torch.compiler.disable
    def over_ranks(norm: nn.Module, *args: Any, **kwargs: Any) -> Any:
        has_samples = has_data()
        if has_samples is None:
            return plain(norm, *args, **kwargs)
        with _BatchNormOverRanks(world, has_samples):
            return plain(norm, *args, **kwargs)

    def forward(norm: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if uses_batch_statistics(norm):
            return over_ranks(norm, *args, **kwargs)
        return plain(norm, *args, **kwargs)  # This path stays open to torch.compile.

    return forward


class _Statistics(NamedTuple):
    """The statistics of each channel over all ranks, in fp64. The variance is the biased one."""

    mean: Tensor
    variance: Tensor
    values_counted: Tensor


class _BatchNormOverRanks(TorchFunctionMode):
    """Replaces `F.batch_norm` while it is active. A rank with no samples takes part in the sums, and adds nothing."""

    def __init__(self, world: World, has_samples: bool) -> None:
        super().__init__()
        self.world = world
        self.has_samples = has_samples

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.batch_norm:
            func = self._batch_norm
        return func(*args, **(kwargs or {}))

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
            mean, variance, count = self._statistics(input)
            if running_mean is not None and running_var is not None:
                unbiased_variance = variance * count / (count - 1)
                # As torch's own kernel does, this leaves the buffers' versions alone.
                running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.data.lerp_(unbiased_variance.to(running_var.dtype), momentum)
        wide = torch.promote_types(input.dtype, torch.float32)
        inverse_deviation = (variance + eps).rsqrt().to(wide)
        return _Normalize.apply(input, weight, bias, mean.to(wide), inverse_deviation, count.to(wide), self)

    def _statistics(self, input: Tensor) -> _Statistics:
        wide = input.to(torch.promote_types(input.dtype, torch.float32))
        own_variance, own_mean = torch.var_mean(wide, _other_dimensions(input), correction=0)
        own_mean = own_mean.double()
        own_mean_square = own_variance.double() + own_mean.square()
        own_count = input.numel() // input.shape[1] if self.has_samples else 0

        own_sums = torch.stack([torch.ones_like(own_mean), own_mean, own_mean_square]) * own_count
        count, total, total_of_squares = self.world.sum(own_sums.nan_to_num())  # The mean of no values is NaN.
        mean = total / count
        variance = (total_of_squares / count - mean.square()).clamp(min=0)
        return _Statistics(mean, variance, count)


class _Normalize(torch.autograd.Function):
    """Normalizes by given statistics. Its backward pass includes the input's effect on those, over all ranks."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        inverse_deviation: Tensor,
        count: Tensor,
        ranks: _BatchNormOverRanks,
    ) -> Tensor:
        ctx.save_for_backward(input, weight, mean, inverse_deviation, count)
        ctx.ranks = ranks
        scale = inverse_deviation if weight is None else inverse_deviation * weight
        output = (input - _by_channel(mean, input)) * _by_channel(scale, input)
        if bias is not None:
            output.add_(_by_channel(bias, input))
        return output.to(input.dtype)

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
        if not ctx.ranks.has_samples:  # Padding has not moved them.
            scale = scale * 0
        input_gradient = (gradient * _by_channel(scale, input)).to(input.dtype)

        _, needs_weight_gradient, needs_bias_gradient, *_ = ctx.needs_input_grad
        return (
            input_gradient,
            weight_gradient if needs_weight_gradient else None,
            bias_gradient if needs_bias_gradient else None,
            *(None, None, None, None),
        )


def _other_dimensions(input: Tensor) -> list[int]:
    """Returns all dimensions but that of the channels."""
    return [0, *range(2, input.ndim)]


def _by_channel(values: Tensor, input: Tensor) -> Tensor:
    """Reshapes one value for each channel so that it broadcasts over `input`."""
    trailing_ones = (1,) * (input.ndim - 2)
    return values.view(-1, *trailing_ones)
