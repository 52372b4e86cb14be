"""torch's private attention operators: the CPU's flash kernel, and CUDA's two kernels for varlen attention.

In varlen attention the sequences of a batch lie end to end, and `cu_seqlens` has their offsets. Sequences of 3, 2 and 4
tokens give a query of shape (9, heads, head size), `cu_seqlens = [0, 3, 5, 9]` and `max_seqlen = 4`. Attention is
causal here, unless it is given a bias. kernels/varlen_attention.py chooses between these functions.

Each forward function also returns the log-sum-exp of the scores, and each backward function takes it. The public
functions hide it, and attention sinks and hand-written backward passes both need it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

# These are values of the memory-efficient kernel's `custom_mask_type`.
_NO_MASK = 0
_CAUSAL_MASK = 1
_BIAS_ALIGNMENT = 16  # That kernel needs each row of a bias to start at a multiple of this many elements.
_LOG_SUM_EXP_ALIGNMENT = 32  # It pads its log-sum-exp to a multiple of this many queries.


class VarlenCall(NamedTuple):
    """The settings of one call of a CUDA kernel."""

    max_seqlen: int
    window: int | None  # how many keys a query sees, with its own
    dropout: float
    scale: float


def cpu_attention(*operands: Tensor, scale: float, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns the output and the log-sum-exp for the query, the key and the value, each (1, heads, length, size)."""
    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return forward(*operands, dropout_p=0.0, is_causal=bias is None, attn_mask=bias, scale=scale)


def cpu_attention_backward(*operands: Tensor, scale: float, bias: Tensor | None = None) -> tuple[Tensor, ...]:
    """Returns the gradients of the query, the key and the value, from the operator that autograd would call.

    `operands` are the output's gradient, the query, the key, the value, and the two results of `cpu_attention`.
    """
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(*operands, dropout_p=0.0, is_causal=bias is None, attn_mask=bias, scale=scale)


def flash_forward(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, call: VarlenCall) -> list[Tensor]:
    """Runs varlen attention on tensors of (tokens, heads, head size), in half precision on Ampere or later.

    The public `varlen_attn` calls the same operator, but it has no dropout, and in torch 2.11 no grouped queries.

    Returns:
        The output, the log-sum-exp as (heads, tokens), and two tensors with the state of the dropout.
    """
    output, log_sum_exp, seed, offset, _ = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        cum_seq_q=cu_seqlens,
        cum_seq_k=cu_seqlens,
        max_q=call.max_seqlen,
        max_k=call.max_seqlen,
        dropout_p=call.dropout,
        is_causal=True,
        return_debug_mask=False,
        scale=call.scale,
        **_flash_window(call),
    )
    return [output, log_sum_exp, seed, offset]


def flash_backward(tensors: list[Tensor], call: VarlenCall) -> list[Tensor]:
    """Returns the gradients of the query, the key and the value.

    `tensors` are the output's gradient, the four tensors that the forward function took, and its four results.
    """
    grad_output, query, key, value, cu_seqlens, output, log_sum_exp, seed, offset = tensors
    gradients = torch.ops.aten._flash_attention_backward(
        grad_output,
        query,
        key,
        value,
        output,
        log_sum_exp,
        cum_seq_q=cu_seqlens,
        cum_seq_k=cu_seqlens,
        max_q=call.max_seqlen,
        max_k=call.max_seqlen,
        dropout_p=call.dropout,
        is_causal=True,
        rng_state=seed,
        unused=offset,
        scale=call.scale,
        **_flash_window(call),
    )
    return list(gradients)


def _flash_window(call: VarlenCall) -> dict[str, int]:
    return {} if call.window is None else {"window_size_left": call.window - 1, "window_size_right": 0}


def efficient_forward(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, call: VarlenCall) -> list[Tensor]:
    """Does what `flash_forward` does, in fp32 too and before Ampere. Its log-sum-exp is (records, heads, position).

    Never let autograd differentiate this. torch's formula forgets the window.
    """
    output, log_sum_exp, seed, offset, *_ = torch.ops.aten._efficient_attention_forward(
        query[None],
        key[None],
        value[None],
        bias=None,
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_k=cu_seqlens,
        max_seqlen_q=call.max_seqlen,
        max_seqlen_k=call.max_seqlen,
        dropout_p=call.dropout,
        custom_mask_type=_CAUSAL_MASK,
        compute_log_sumexp=True,
        scale=call.scale,
        window_size=call.window,
    )
    return [output[0], log_sum_exp, seed, offset]


def efficient_backward(tensors: list[Tensor], call: VarlenCall) -> list[Tensor]:
    """Does what `flash_backward` does, for `efficient_forward`."""
    lacks_values = torch.compiler.is_compiling() or tensors[0].is_cpu  # Only an estimate's trace comes here on a CPU.
    backward: Any = _opaque_efficient_backward if lacks_values else _efficient_backward
    return backward(*tensors, call.max_seqlen, call.window, call.dropout, call.scale)


def _efficient_backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    seed: Tensor,
    offset: Tensor,
    max_seqlen: int,
    window: int | None,
    dropout: float,
    scale: float,
) -> list[Tensor]:
    *gradients, _grad_bias = torch.ops.aten._efficient_attention_backward(
        grad_output.contiguous()[None],
        query[None],
        key[None],
        value[None],
        None,  # There is no bias.
        output[None],
        cu_seqlens_q=cu_seqlens,
        cu_seqlens_k=cu_seqlens,
        max_seqlen_q=max_seqlen,
        max_seqlen_k=max_seqlen,
        logsumexp=log_sum_exp,
        dropout_p=dropout,
        philox_seed=seed,
        philox_offset=offset,
        custom_mask_type=_CAUSAL_MASK,
        bias_requires_grad=False,
        scale=scale,
        window_size=window,
    )
    return [gradient[0] for gradient in gradients]


# This hides torch's backward operator from the compiler, since its meta function is wrong in two ways. It fails if it
# is given a scale. And it gives each gradient the strides of its input, where the kernel's gradients are contiguous.
_opaque_efficient_backward = torch.library.custom_op(
    "optforge::efficient_attention_backward", _efficient_backward, mutates_args=()
)


@_opaque_efficient_backward.register_fake
def _efficient_backward_shapes(grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in (query, key, value)]


def biased_attention(*operands: Tensor, scale: float, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Does on a GPU what `cpu_attention` does with a bias of (queries, keys). It takes no grouped queries."""
    query, key, value = (tensor.transpose(1, 2) for tensor in operands)
    output, log_sum_exp, *_ = torch.ops.aten._efficient_attention_forward(
        query, key, value, _aligned_bias(bias, query), None, None, None, None, 0.0, _NO_MASK, True, scale=scale
    )
    return output.transpose(1, 2), log_sum_exp[..., : query.shape[1]]


def biased_attention_backward(*operands: Tensor, scale: float, bias: Tensor) -> tuple[Tensor, ...]:
    """Does what `cpu_attention_backward` does, for `biased_attention`."""
    *by_head, log_sum_exp = operands
    grad_output, query, key, value, output = (tensor.transpose(1, 2) for tensor in by_head)
    no_seed = torch.empty((), dtype=torch.int64, device="cpu")
    *gradients, _grad_bias = torch.ops.aten._efficient_attention_backward(
        grad_output.contiguous(),
        query,
        key,
        value,
        _aligned_bias(bias, query),
        output,
        cu_seqlens_q=None,
        cu_seqlens_k=None,
        max_seqlen_q=query.shape[1],
        max_seqlen_k=key.shape[1],
        logsumexp=F.pad(log_sum_exp, (0, -query.shape[1] % _LOG_SUM_EXP_ALIGNMENT), value=torch.inf).contiguous(),
        dropout_p=0.0,
        philox_seed=no_seed,
        philox_offset=no_seed,
        custom_mask_type=_NO_MASK,
        bias_requires_grad=False,
        scale=scale,
    )
    return tuple(gradient.transpose(1, 2) for gradient in gradients)


def _aligned_bias(bias: Tensor, query: Tensor) -> Tensor:
    keys = bias.shape[1]
    aligned = F.pad(bias, (0, -keys % _BIAS_ALIGNMENT))[:, :keys]
    return aligned.expand(1, query.shape[2], -1, -1)
