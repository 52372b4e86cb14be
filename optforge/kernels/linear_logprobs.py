"""Each label's log-probability under a linear layer's output, a chunk of rows at a time.

It is linear_cross_entropy.py with one result for each row. The loss that is built on those results may weight each row
differently, as DPO does, and the forward pass cannot know how. So there are two cases:

- If the head is frozen, as under LoRA, only the hidden states need a gradient. A row's gradient is then one vector
  times that row's weight. The forward pass computes the vectors, and nothing is computed twice.
- If the head trains, its gradient sums over the rows. The backward pass then computes each chunk's logits again.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from optforge.kernels.linear_cross_entropy import Gradients, LossOptions, Wanted, rows_of_context_rank, score_rows


def chunked_logprobs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, options: LossOptions
) -> Tensor:
    """Returns `-F.cross_entropy(F.linear(hidden, weight, bias).float(), labels, reduction="none")`.

    The arguments are those of `chunked_cross_entropy`. Every model-parallel rank gets the result of every row.
    """
    shards = options.shards
    own_labels = labels
    if shards is not None:
        hidden, own_labels = rows_of_context_rank(hidden, labels, shards, options.ignore_index)
    with torch.autocast(hidden.device.type, enabled=False):
        logprobs = _ChunkedLogprobs.apply(hidden, weight, bias, own_labels, options, torch.is_grad_enabled())
    if shards is None:
        return logprobs
    return shards.context.all_gather(logprobs, 0)[: len(labels)]


class _ChunkedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        options: LossOptions,
        grad_enabled: bool,
    ) -> Tensor:
        wanted = Wanted(*(grad_enabled and needed for needed in ctx.needs_input_grad[:3]))
        trains_head = wanted.weight or wanted.bias
        wanted_now = Wanted(hidden=wanted.hidden and not trains_head, weight=False, bias=False)
        losses, gradients = score_rows(hidden, weight, bias, labels, options, wanted_now)

        ctx.options = options
        ctx.wanted = wanted
        if trains_head:
            ctx.save_for_backward(hidden, weight, bias, labels)
        elif gradients.hidden is not None:
            ctx.save_for_backward(gradients.hidden.to(options.dtype))  # The matmul gave it in this dtype.
        return -losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        options: LossOptions = ctx.options
        wanted: Wanted = ctx.wanted
        factors = -upstream
        if options.shards is not None:
            # Every tensor rank holds these same results. Summing their equal gradients needs no collective.
            factors = factors * options.shards.tensor.size

        if wanted.weight or wanted.bias:
            hidden, weight, bias, labels = ctx.saved_tensors
            with torch.autocast(hidden.device.type, enabled=False):
                _, gradients = score_rows(hidden, weight, bias, labels, options, wanted, factors)
        else:
            (row_gradients,) = ctx.saved_tensors
            gradients = Gradients(row_gradients * factors[:, None], None, None)
        return *gradients, None, None, None
