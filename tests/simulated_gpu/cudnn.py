"""Stands in for the CUDA code of cuDNN's attention, since the stub has no cuDNN.

These only allocate results and log a launch; attention.py has the values. That is enough to see when torch would choose
cuDNN, but it says nothing of cuDNN's own limits or workspace. So the choice is off unless a program turns it on, as
`attention=cudnn` does, and a simulated H100 takes flash attention where a real one prefers cuDNN's.
"""

from typing import Any

import torch
from torch import Tensor

from tests.simulated_gpu import stub

aten = torch.ops.aten


def _forward(query: Tensor, key: Tensor, value: Tensor, bias: Any, *rest: Any, **_: Any) -> tuple:
    cum_seq_q, cum_seq_k, max_q, max_k, *_ = rest
    if cum_seq_q is not None:
        raise NotImplementedError("The simulated GPU has no cuDNN attention over records of different lengths.")
    batch, heads, length, _ = query.shape
    output = query.new_empty(batch, length, heads, value.shape[-1]).transpose(1, 2)
    lse = query.new_empty(batch, heads, length, 1, dtype=torch.float32)
    seed = query.new_empty((), dtype=torch.int64)
    offset = torch.empty_like(seed)
    stub.note_kernel("cudnn_attention_forward")
    return output, lse, cum_seq_q, cum_seq_k, max_q, max_k, seed, offset, None


def _backward(upstream: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple:
    stub.note_kernel("cudnn_attention_backward")
    return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)


STAND_INS = {aten._cudnn_attention_forward.default: _forward, aten._cudnn_attention_backward.default: _backward}
