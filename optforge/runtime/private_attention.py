"""torch's private attention operators: the CPU's flash kernel, and CUDA's two kernels for varlen attention.

In varlen attention the sequences of a batch lie end to end, and `cu_seqlens` has their offsets. Sequences of 3, 2 and 4
tokens give a query of shape (9, heads, head size), `cu_seqlens = [0, 3, 5, 9]` and `max_seqlen = 4`. All attention here
is causal. kernels/varlen_attention.py chooses between these functions.
"""

from typing import Any

import torch
from torch import Tensor

_CAUSAL_MASK = 1  # This is the memory-efficient kernel's `custom_mask_type` for a causal mask.


def cpu_attention(*operands: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp for `operands`, which are the query, the key and the value.

    It wraps `aten._scaled_dot_product_flash_attention_for_cpu`. The public `scaled_dot_product_attention` does not
    return the log-sum-exp, which a hand-written backward pass needs.
    """
    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return forward(*operands, dropout_p=0.0, is_causal=True, scale=scale)


def cpu_attention_backward(*operands: Tensor, scale: float) -> tuple[Tensor, ...]:
    """Returns the gradients of the query, the key and the value, from the operator that autograd would call.

    `operands` are the output's gradient, the query, the key, the value, and the two results of `cpu_attention`.
    """
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(*operands, dropout_p=0.0, is_causal=True, scale=scale)


def varlen_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout: float, scale: float
) -> Tensor:
    """Runs varlen attention on tensors of (tokens, heads, head size), in half precision on Ampere or later.

    It wraps `aten._flash_attention_forward`. The public `varlen_attn` calls the same operator, but it has no dropout,
    and in torch 2.11 no grouped queries.
    """
    output, *_ = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        cum_seq_q=cu_seqlens,
        cum_seq_k=cu_seqlens,
        max_q=max_seqlen,
        max_k=max_seqlen,
        dropout_p=dropout,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
    )
    return output


def varlen_efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout: float, scale: float
) -> Tensor:
    """Does what `varlen_flash_attention` does, in fp32 too and on GPUs before Ampere.

    It wraps `aten._efficient_attention_forward`, whose varlen form has no public function.
    """
    # The kernel wants a batch dimension of size 1.
    operands = (query[None], key[None], value[None], cu_seqlens, max_seqlen, dropout, scale)
    if torch.compiler.is_compiling():
        output = _CompiledEfficientAttention.apply(*operands)
    else:
        output, *_ = _efficient_forward(*operands)
    return output.squeeze(0)  # The backward pass of `output[0]` would fill and copy a tensor.


def _efficient_forward(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout: float, scale: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the output, the log-sum-exp, and the seed and the offset of the dropout's random numbers."""
    output, logsumexp, seed, offset, *_ = torch.ops.aten._efficient_attention_forward(
        query,
        key,
        value,
        bias=None,
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_k=cu_seqlens,
        max_seqlen_q=max_seqlen,
        max_seqlen_k=max_seqlen,
        dropout_p=dropout,
        custom_mask_type=_CAUSAL_MASK,
        compute_log_sumexp=True,
        scale=scale,
    )
    return output, logsumexp, seed, offset


class _CompiledEfficientAttention(torch.autograd.Function):
    """Hides torch's backward operator from the compiler, inside a custom operator.

    The meta function of torch's operator is wrong in two ways. It fails if it is given a scale. And it gives each
    gradient the strides of its input, where the kernel's gradients are contiguous.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cu_seqlens: Tensor,
        max_seqlen: int,
        dropout: float,
        scale: float,
    ) -> Tensor:
        output, logsumexp, seed, offset = _efficient_forward(query, key, value, cu_seqlens, max_seqlen, dropout, scale)
        ctx.save_for_backward(query, key, value, cu_seqlens, output, logsumexp, seed, offset)
        ctx.max_seqlen = max_seqlen
        ctx.dropout = dropout
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        tensors = [grad_output, *ctx.saved_tensors]
        grad_query, grad_key, grad_value = _efficient_backward(tensors, ctx.max_seqlen, ctx.dropout, ctx.scale)
        return grad_query, grad_key, grad_value, None, None, None, None


@torch.library.custom_op("optforge::efficient_attention_backward", mutates_args=())
def _efficient_backward(tensors: list[Tensor], max_seqlen: int, dropout: float, scale: float) -> list[Tensor]:
    grad_output, query, key, value, cu_seqlens, output, logsumexp, seed, offset = tensors
    grad_query, grad_key, grad_value, _grad_bias = torch.ops.aten._efficient_attention_backward(
        grad_output.contiguous(),
        query,
        key,
        value,
        None,  # There is no bias.
        output,
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_k=cu_seqlens,
        max_seqlen_q=max_seqlen,
        max_seqlen_k=max_seqlen,
        logsumexp=logsumexp,
        dropout_p=dropout,
        philox_seed=seed,
        philox_offset=offset,
        custom_mask_type=_CAUSAL_MASK,
        bias_requires_grad=False,
        scale=scale,
    )
    return [grad_query, grad_key, grad_value]


@_efficient_backward.register_fake
def _efficient_backward_shapes(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    _grad_output, query, key, value, *_saved = tensors
    return [tensor.new_empty(tensor.shape) for tensor in (query, key, value)]
