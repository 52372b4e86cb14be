"""The experts of a transformers model run as two grouped matmuls over tokens sorted by expert.

A loop over the experts has to find each one's tokens, which waits for the GPU and gives shapes that change at every
step. Here each token is copied once for each expert that it chose, and the copies are sorted by expert. With three
tokens that each choose two of three experts:

    choices             [[2, 0], [0, 1], [2, 1]]
    token of each row   [0, 1, 1, 2, 0, 2]
    expert_of_row       [0, 0, 1, 1, 2, 2]
    ends                [2, 4, 6]

No shape depends on the routing, so a block compiles as one graph. kernels/grouped_matmul.py has the matmuls.
"""

from typing import Any

import torch
from torch import Tensor, nn

from optforge.kernels.grouped_matmul import GroupedAdapter, ends_to_host, grouped_linear, reads_ends_on_device
from optforge.kernels.quantize import QuantizedLayout
from optforge.techniques import huggingface
from optforge.techniques.autocast import matmul_dtype
from optforge.techniques.experts.activation import hidden_features
from optforge.techniques.experts.stacks import LAYOUTS_ATTRIBUTE, Stack, stacks_of
from optforge.techniques.patches import Patches

_IS_GROUPED = "is_grouped"


def group_experts(module: nn.Module, patches: Patches) -> None:
    """Makes one module of experts run as grouped matmuls.

    A second call changes nothing. It would otherwise replace the patches that lie around the first one, such as the sum
    over tensor-parallel ranks.
    """
    if _IS_GROUPED in vars(module):
        return
    vars(module)[_IS_GROUPED] = True
    patches.callback(vars(module).pop, _IS_GROUPED, None)

    def forward(experts: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        return grouped_forward(experts, *args, **kwargs)

    patches.set_forward(module, forward)


def grouped_forward(
    experts: nn.Module, *args: Tensor, adapters: dict[str, GroupedAdapter] | None = None, **kwargs: Tensor
) -> Tensor:
    """The forward method of grouped experts. `adapters` come from adapters.py, by the name of the weight."""
    # Families give the arguments different names, so they are taken by their order.
    hidden, *routing = (*args, *kwargs.values())
    if routing:
        choices, router_weights = routing
    else:  # The rows are one batch for each expert, as in Llama 4.
        hidden = hidden.reshape(-1, hidden.shape[-1])
        count = len(stacks_of(experts)[0].projection.weight)
        choices = torch.arange(len(hidden), device=hidden.device)[:, None] // (len(hidden) // count)
        router_weights = hidden.new_ones(len(hidden), 1)
    return _weighted_sum_of_experts(experts, hidden, choices, router_weights, adapters or {})


def _weighted_sum_of_experts(
    experts: nn.Module, hidden: Tensor, choices: Tensor, router_weights: Tensor, adapters: dict[str, GroupedAdapter]
) -> Tensor:
    """Returns the weighted sum of each token's experts.

    Args:
        experts: The module that holds them.
        hidden: The tokens, as (tokens, width).
        choices: The experts that each token chose, as (tokens, experts per token).
        router_weights: The share of each of those in the sum, in the same shape.
        adapters: The LoRA adapters, by the name of the weight that each adapts.
    """
    device = hidden.device
    up, down = stacks_of(experts)
    stored = down.projection.weight
    dtype = matmul_dtype(device.type, stored.dtype if stored.is_floating_point() else hidden.dtype)
    experts_per_token = choices.shape[-1]

    # Sort the tokens' copies by expert.
    expert_of_row, order = choices.flatten().sort(stable=True)
    inverse_order = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=device))
    ends = torch.searchsorted(expert_of_row, torch.arange(len(stored), device=device), right=True, out_int32=True)
    if hidden.is_cuda and not reads_ends_on_device(device, dtype):
        ends = ends_to_host(ends)

    def project(rows: Tensor, stack: Stack, bias_share: float) -> Tensor:
        weight, bias, is_transposed = stack.projection
        layout = _layout_of(experts, stack)
        result = grouped_linear(rows.to(dtype), weight, ends, is_transposed, layout, adapters.get(stack.name))
        if bias is None:
            return result
        return result.add(_bias_of_each_row(bias, expert_of_row).to(dtype), alpha=bias_share)

    # Run each expert's MLP on its rows.
    inner = _Reorder.apply(hidden.to(dtype), order, inverse_order, experts_per_token)
    inner = project(inner, up, bias_share=1)
    inner = hidden_features(experts, inner)
    # Tensor-parallel ranks sum their results, so each adds only its share of the last bias.
    results = project(inner, down, bias_share=getattr(experts, "bias_share", 1))
    results = huggingface.experts_output_norm(experts, results, expert_of_row)

    # Put the rows back in the tokens' order, and sum each token's.
    by_token = _Reorder.apply(results, inverse_order, order, 1).unflatten(0, (-1, experts_per_token))
    return (by_token * router_weights[..., None]).sum(1).to(hidden.dtype)


def _layout_of(experts: nn.Module, stack: Stack) -> QuantizedLayout | None:
    if stack.projection.weight.is_floating_point():  # A weight is quantized only as it is placed.
        return None
    return getattr(experts, LAYOUTS_ATTRIBUTE)[stack.name]


def _bias_of_each_row(biases: Tensor, expert_of_row: Tensor) -> Tensor:
    # The backward pass of this gather adds up thousands of rows one by one in the gather's dtype, so that must be fp32.
    if biases.requires_grad and biases.dtype.itemsize < 4:
        biases = biases.float()
    return biases.index_select(0, expert_of_row)


class _Reorder(torch.autograd.Function):
    """Repeats each row `copies` times, and puts the result in `order`, of which `inverse` is the inverse permutation.

    Autograd would add the gradients of a row's copies by atomics, rounding to half precision after each. Here they are
    gathered back and summed, which rounds once and gives the same result every time.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        source_rows = order if copies == 1 else order // copies
        return rows.index_select(0, source_rows)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (inverse,) = ctx.saved_tensors
        gradient = upstream.index_select(0, inverse)
        if ctx.copies > 1:
            gradient = gradient.unflatten(0, (-1, ctx.copies)).sum(1, dtype=upstream.dtype)
        return gradient, None, None, None
