"""The gated delta rule, which is the linear attention of Qwen3.5 and Qwen3-Next, on rows that may hold several records.

Each head has a state S of (key size, value size). Each token decays it, corrects what it holds for the token's key, and
reads it with the token's query ("Gated Delta Networks", Yang et al., 2024):

    S = exp(log_decay) * S                  # and S = 0 where a record begins
    S = S + beta * outer(key, value - key @ S)
    output = query @ S

Queries and keys are first scaled to length 1, and queries then by 1 / sqrt(key size).

Without the flash-linear-attention package, `transformers` leaves this to autograd, which keeps some fifteen fp32
tensors of the values' size, and it cannot keep records apart. Here the backward pass is written out, and only the
inputs are kept. delta_rule_chunks.py has the arithmetic.
"""

from typing import Any

import torch
from torch import Tensor

from optforge.kernels import delta_rule_chunks
from optforge.kernels.delta_rule_chunks import NORM_EPS
from optforge.kernels.higher_order import differentiable_gradients


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, seq_idx: Tensor | None = None
) -> Tensor:
    """Returns the outputs, in the shape of `value` and the dtype of `query`.

    Args:
        query: A tensor of (batch, length, key heads, key size).
        key: The same.
        value: A tensor of (batch, length, heads, value size). A key head serves one or more neighbouring heads.
        log_decay: A tensor of (batch, length, heads), with no value above zero.
        beta: A tensor of (batch, length, heads).
        seq_idx: The number of each token's record, as (batch, length). It never falls along a row. Without it, each
            row is one record.
    """
    has_one_length = query.shape[:2] == value.shape[:2] and log_decay.shape == beta.shape == value.shape[:3]
    if not has_one_length or query.shape != key.shape or value.shape[2] % key.shape[2]:
        shapes = [tuple(tensor.shape) for tensor in (query, key, value, log_decay, beta)]
        raise ValueError(f"The gated delta rule got tensors whose shapes do not fit each other: {shapes}.")
    if seq_idx is None:
        seq_idx = torch.zeros(query.shape[:2], dtype=torch.int32, device=query.device)
    return _DeltaRule.apply(query, key, value, log_decay, beta, seq_idx)


def plain_gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, seq_idx: Tensor | None = None
) -> Tensor:
    """Computes the same as `gated_delta_rule`, token by token, with torch's operators and their autograd."""
    dtype = query.dtype
    batch, length, heads, value_size = value.shape
    key_heads, key_size = key.shape[2:]

    def unit_length(vectors: Tensor) -> Tensor:
        vectors = vectors.float().repeat_interleave(heads // key_heads, 2)
        return vectors * torch.rsqrt(vectors.square().sum(-1, keepdim=True) + NORM_EPS)

    query = unit_length(query) * key_size**-0.5
    key = unit_length(key)
    decay = log_decay.float().exp()
    if seq_idx is not None:
        continues_record = seq_idx.diff(prepend=seq_idx[:, :1]) == 0
        decay = decay * continues_record[..., None]

    state = key.new_zeros(batch, heads, key_size, value_size)
    outputs = []
    for token in range(length):
        state = state * decay[:, token, :, None, None]
        held = (key[:, token, :, :, None] * state).sum(-2)
        correction = beta[:, token, :, None] * (value[:, token] - held)
        state = state + key[:, token, :, :, None] * correction[:, :, None]
        outputs.append((query[:, token, :, :, None] * state).sum(-2))
    return torch.stack(outputs, 1).to(dtype)


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, seq_idx: Tensor
    ) -> Tensor:
        operands = [query, key, value, log_decay, beta]
        ctx.save_for_backward(*operands, seq_idx)
        forward = _forward_operator if _runs_as_operator() else delta_rule_chunks.forward
        return forward(operands, seq_idx)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *operands, seq_idx = ctx.saved_tensors
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():

            def plain(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
                return plain_gated_delta_rule(query, key, value, log_decay, beta, seq_idx)

            return *differentiable_gradients(plain, operands, upstream), None
        backward = _backward_operator if _runs_as_operator() else delta_rule_chunks.backward
        return *backward(upstream, operands, seq_idx), None


def _runs_as_operator() -> bool:
    """The compiler would unroll the loop over the chunks anew for each length, so it gets one opaque operator.

    Otherwise the single operators stay visible, so that an estimate sees their time and their memory.
    """
    return torch.compiler.is_compiling()


def _empty_output(operands: list[Tensor], seq_idx: Tensor) -> Tensor:
    query, _key, value, *_ = operands
    return query.new_empty(value.shape)


def _empty_gradients(upstream: Tensor, operands: list[Tensor], seq_idx: Tensor) -> list[Tensor]:
    return [operand.new_empty(operand.shape) for operand in operands]


_forward_operator = torch.library.custom_op("optforge::delta_rule", delta_rule_chunks.forward, mutates_args=())
_backward_operator = torch.library.custom_op(
    "optforge::delta_rule_backward", delta_rule_chunks.backward, mutates_args=()
)
_forward_operator.register_fake(_empty_output)
_backward_operator.register_fake(_empty_gradients)
