"""The gated delta rule of kernels/delta_rule.py on a CPU, token by token, from delta_rule.cpp.

Chunks pay on a GPU, where matmuls are cheap. On a CPU the recurrence itself takes fewer operations, and a strip of the
state stays in the first-level cache. With `a` for the decay, which is 0 where a record begins:

    error = v - a * k @ S;   S = a * S + outer(k, beta * error);   output = q @ S

The backward pass stores no state. The gradient G of the state has a recurrence of its own, from the last token back,
and S is simply computed again:

    G = next a * (G - outer(next k, next d_v)) + outer(q, d_output);   d_v = beta * k @ G
    d_q = S @ d_output;   by_reading = -a * earlier S @ d_v;   by_writing = G @ (beta * error)
    d_k = by_reading + by_writing;   d_log_a = next d_log_a + q @ d_q + k @ (by_reading - by_writing)
"""

import ctypes
from pathlib import Path

import torch
from torch import Tensor

from optforge.runtime import cpp

_SOURCE = Path(__file__).with_suffix(".cpp")
_WIDEST_STRIP = 32


def suits(operands: list[Tensor]) -> bool:
    """Returns whether the kernel takes the five `operands` of `gated_delta_rule`. The first call builds it."""
    query, _key, value, *_ = operands
    has_whole_strips = query.shape[-1] % _WIDEST_STRIP == 0 and value.shape[-1] % _WIDEST_STRIP == 0
    return query.is_cpu and has_whole_strips and cpp.build(_SOURCE) is not None


def forward(operands: list[Tensor], seq_idx: Tensor) -> Tensor:
    """Returns the output."""
    query, _key, value, *_ = operands
    output = value.new_empty(value.shape, dtype=torch.float32)
    _call("delta_rule", operands, seq_idx, [output])
    return output.to(query.dtype)


def backward(upstream: Tensor, operands: list[Tensor], seq_idx: Tensor) -> list[Tensor]:
    """Returns the gradient of each of the `operands`."""
    gradients = [operand.new_empty(operand.shape, dtype=torch.float32) for operand in operands]
    _call("delta_rule_backward", operands, seq_idx, [upstream.float().contiguous(), *gradients])
    return [gradient.to(operand.dtype) for gradient, operand in zip(gradients, operands, strict=True)]


def _call(name: str, operands: list[Tensor], seq_idx: Tensor, further: list[Tensor]) -> None:
    query, key, value, log_decay, beta = (operand.float() for operand in operands)
    continues_record = seq_idx.diff(prepend=seq_idx[:, :1]) == 0
    decay = log_decay.exp() * continues_record[..., None]
    tensors = [tensor.contiguous() for tensor in (query, key, value, decay, beta)] + further

    batch, length, heads, value_size = value.shape
    key_heads, key_size = key.shape[2:]
    sizes = (ctypes.c_long * 6)(batch, length, key_heads, heads, key_size, value_size)
    addresses = (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))
    getattr(cpp.build(_SOURCE), name)(addresses, sizes, torch.get_num_threads())
