"""torch's private attention operators: the CPU's flash kernel, and CUDA's two for records of varying length."""

from typing import Any

import torch
from torch import Tensor

_CAUSAL = 1  # the memory-efficient kernel's number for that mask


def cpu_attention(*operands: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Causal. It also gives the log-sum-exp, which its backward pass takes."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*operands, 0.0, True, scale=scale)


def cpu_attention_backward(*operands: Tensor, scale: float) -> tuple[Tensor, ...]:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*operands, 0.0, True, scale=scale)


def varlen_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout: float, scale: float
) -> Tensor:
    """Causal attention within records, on (tokens, heads, size).

    torch's public varlen_attn calls the same operator. It has no dropout, and in torch 2.11 no grouped queries.
    """
    records = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return torch.ops.aten._flash_attention_forward(query, key, value, *records, dropout, True, False, scale=scale)[0]


def varlen_efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout: float, scale: float
) -> Tensor:
    """The same in fp32, and on GPUs before Ampere, for which torch has no public function."""
    operands = query[None], key[None], value[None], cu_seqlens, max_seqlen, dropout, scale
    mixed = _CompiledEfficient.apply(*operands) if torch.compiler.is_compiling() else _efficient_forward(*operands)[0]
    return mixed.squeeze(0)  # the backward pass of an index would fill and copy a tensor


def _efficient_forward(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout: float, scale: float
) -> Any:
    records = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    forward = torch.ops.aten._efficient_attention_forward
    return forward(query, key, value, None, *records, dropout, _CAUSAL, True, scale=scale)[:4]


class _CompiledEfficient(torch.autograd.Function):
    """Hides torch's backward operator from the compiler, since its meta function is wrong in two ways.

    It fails if it is given a scale. And it gives each gradient its input's strides, where the kernel's are contiguous.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cu_seqlens: Tensor,
        longest: int,
        dropout: float,
        scale: float,
    ) -> Tensor:
        results = _efficient_forward(query, key, value, cu_seqlens, longest, dropout, scale)
        ctx.save_for_backward(query, key, value, cu_seqlens, *results)
        ctx.numbers = longest, dropout, scale
        return results[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = _efficient_backward([upstream, *ctx.saved_tensors], *ctx.numbers)
        return *gradients, None, None, None, None


@torch.library.custom_op("optforge::efficient_attention_backward", mutates_args=())
def _efficient_backward(tensors: list[Tensor], longest: int, dropout: float, scale: float) -> list[Tensor]:
    upstream, query, key, value, cu_seqlens, mixed, log_sums, seed, offset = tensors
    inputs = upstream.contiguous(), query, key, value, None, mixed, cu_seqlens, cu_seqlens, longest, longest, log_sums
    backward = torch.ops.aten._efficient_attention_backward
    return list(backward(*inputs, dropout, seed, offset, _CAUSAL, False, scale=scale)[:3])


@_efficient_backward.register_fake
def _efficient_gradients_like(tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in tensors[1:4]]
