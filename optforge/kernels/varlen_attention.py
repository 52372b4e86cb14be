"""Variable-length (varlen) attention: causal attention that stays within each record, with no dense mask.

The rows of a batch are laid end to end. `cu_seqlens` holds the offset at which each record begins, and then the total:
records of 3, 2 and 4 tokens give [0, 3, 5, 9]. A GPU's kernel also needs `max_seqlen`, the length of the longest
record, as a number on the host. It sizes its grid and its workspace by the number of records times that length.

Both travel in the place of the attention mask, so they reach every block, also when it is recomputed or compiled. This
*varlen mask* is an int32 tensor of the shape (1 or 2, 1, max_seqlen, records + 1), which is (1, 1, 4, 4) above:

- `mask[0, 0, 0]` is `cu_seqlens`.
- `max_seqlen` is a size and not a value, so reading it never waits for the GPU, and to the compiler it is one more
  dynamic shape. That dimension has a stride of zero and takes no memory.
- `mask[1]` exists only for a batch that is padded on the left. It is filled with the offset of the first token that
  attends to nothing. From there on the output is zero.

A GPU runs FlashAttention, or the memory-efficient kernel in fp32 and before Ampere. A CPU loops over the records.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from optforge.runtime import private, private_attention

_HEAD_ALIGNMENT = 8  # CUDA's kernels need a head size that is a multiple of this.
_LARGEST_FLASH_HEAD = 256
# Context parallelism patches the function in torch.nn.functional, and its all-to-alls must not run a second time here.
_TORCH_ATTENTION = F.scaled_dot_product_attention


def varlen_mask(cu_seqlens: Tensor, max_seqlen: int, attending: Tensor | None = None) -> Tensor:
    """Returns the varlen mask. It has four dimensions, since transformers hands such a mask on unchanged.

    Args:
        cu_seqlens: The offset of each record, and then the number of all tokens. A record may be empty.
        max_seqlen: The length of the longest record, or an upper bound on it.
        attending: The number of tokens that attend, if those after them do not. A record has to begin there.
    """
    planes = cu_seqlens[None] if attending is None else torch.stack([cu_seqlens, attending.expand_as(cu_seqlens)])
    max_seqlen = max(2, max_seqlen)  # The compiler would make a graph of its own for a size of one.
    mask = planes.to(torch.int32)[:, None, None].expand(-1, 1, max_seqlen, -1)
    private.mark_dynamic(mask, 2)
    return mask


def is_varlen_mask(mask: Any) -> bool:
    """Returns whether an attention mask is a varlen mask. An ordinary 4D mask holds booleans or floats."""
    return isinstance(mask, Tensor) and mask.dtype == torch.int32 and mask.ndim == 4


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout: float = 0.0, scale: float | None = None
) -> Tensor:
    """Computes causal attention within each record, and returns (batch, length, heads, value size).

    Args:
        query: A tensor of (batch, heads, length, size).
        key: The same, with as many heads or, for grouped queries, with a divisor of that number.
        value: Like `key`. Its head size may differ.
        mask: The result of `varlen_mask`, whose offsets run through all rows of the batch.
        dropout: The probability with which an attention weight is dropped.
        scale: The factor on the attention scores. The default is 1 / sqrt(size).
    """
    batch, _, length, head_size = query.shape
    if scale is None:
        scale = head_size**-0.5

    # From here on, and in the functions below, all three are (tokens, heads, size).
    device_type = query.device.type
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else value.dtype
    query, key, value = (tensor.transpose(1, 2).flatten(0, 1).to(dtype) for tensor in (query, key, value))

    cu_seqlens = mask[0, 0, 0]
    if mask.shape[0] == 2:
        # Zero values give a zero output. Masking the output itself would take a second copy of a larger tensor.
        attends = torch.arange(value.shape[0], device=value.device) < mask[1, 0, 0, 0]
        value = value * attends[:, None, None]

    if device_type != "cpu":
        max_seqlen: Any = torch.sym_min(mask.shape[2], query.shape[0])  # The kernel refuses more than there are tokens.
        output = _attend_on_gpu(query, key, value, cu_seqlens, max_seqlen, dropout, scale)
    elif dropout or value.shape[-1] != head_size:  # The CPU's flash kernel takes neither.
        output = _attend_record_by_record(query, key, value, cu_seqlens, dropout, scale)
    else:
        output, _ = _cpu_forward(query, key, value, cu_seqlens, scale)
    return output.unflatten(0, (batch, length))


def _attend_on_gpu(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout: float, scale: float
) -> Tensor:
    value_size = value.shape[-1]
    query = _with_aligned_heads(query)
    key = _with_aligned_heads(key)
    value = _with_aligned_heads(value)

    is_half = query.dtype.itemsize == 2
    suits_flash = is_half and query.shape[-1] == value.shape[-1] <= _LARGEST_FLASH_HEAD
    if suits_flash and _has_flash(query.device):
        output = private_attention.varlen_flash_attention(query, key, value, cu_seqlens, max_seqlen, dropout, scale)
    else:
        queries_per_key = query.shape[1] // key.shape[1]
        if queries_per_key > 1:  # In torch 2.11 this kernel takes no grouped queries.
            key = key.repeat_interleave(queries_per_key, 1)
            value = value.repeat_interleave(queries_per_key, 1)
        output = private_attention.varlen_efficient_attention(query, key, value, cu_seqlens, max_seqlen, dropout, scale)
    return output if output.shape[-1] == value_size else output[..., :value_size]


def _with_aligned_heads(tensor: Tensor) -> Tensor:
    """Pads each head with zeros, which change no attention score."""
    missing = -tensor.shape[-1] % _HEAD_ALIGNMENT
    return F.pad(tensor, (0, missing)) if missing else tensor


@torch.compiler.assume_constant_result
def _has_flash(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


@torch.compiler.disable
def _attend_record_by_record(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, dropout: float, scale: float
) -> Tensor:
    """The plain reference: one call of `scaled_dot_product_attention` for each record."""
    lengths = [record.stop - record.start for record in _record_slices(cu_seqlens)]
    queries, keys, values = (tensor.transpose(0, 1)[None].split(lengths, 2) for tensor in (query, key, value))
    outputs = []
    for operands in zip(queries, keys, values, strict=True):
        output = _TORCH_ATTENTION(*operands, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=True)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _record_slices(cu_seqlens: Tensor) -> list[slice]:
    """Returns the tokens of each record that is not empty."""
    offsets = np.from_dlpack(cu_seqlens).tolist()
    return [slice(start, end) for start, end in pairwise(offsets) if end > start]


def _record_view(tensor: Tensor, record: slice) -> Tensor:
    """Returns a view of one record as (1, heads, length, ...), which is how the CPU's kernel takes it."""
    return tensor[record].transpose(0, 1)[None]


@torch.library.custom_op("optforge::record_attention", mutates_args=())
def _cpu_forward(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log-sum-exp that the backward pass needs.

    The loop is inside one custom operator, so that the lengths of the records are no part of a compiled graph.
    """
    output, log_sum_exp = _empty_results(query)
    for record in _record_slices(cu_seqlens):
        operands = [_record_view(tensor, record) for tensor in (query, key, value)]
        record_output, record_log_sum_exp = private_attention.cpu_attention(*operands, scale=scale)
        _record_view(output, record).copy_(record_output)
        _record_view(log_sum_exp, record).copy_(record_log_sum_exp)
    return output, log_sum_exp


@torch.library.custom_op("optforge::record_attention_backward", mutates_args=())
def _cpu_backward(operands: list[Tensor], cu_seqlens: Tensor, scale: float) -> list[Tensor]:
    """Returns the gradients of the query, the key and the value.

    `operands` holds the output's gradient, the query, the key, the value, the output and the log-sum-exp.
    """
    gradients = _empty_gradients(operands)
    for record in _record_slices(cu_seqlens):
        record_operands = [_record_view(tensor, record) for tensor in operands]
        record_gradients = private_attention.cpu_attention_backward(*record_operands, scale=scale)
        for gradient, record_gradient in zip(gradients, record_gradients, strict=True):
            _record_view(gradient, record).copy_(record_gradient)
    return gradients


def _empty_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    output = query.new_empty(query.shape)
    log_sum_exp = query.new_empty(query.shape[:2], dtype=torch.promote_types(query.dtype, torch.float32))
    return output, log_sum_exp


def _empty_gradients(operands: list[Tensor], *_: Any) -> list[Tensor]:
    _grad_output, query, key, value, *_results = operands
    return [tensor.new_empty(tensor.shape) for tensor in (query, key, value)]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, cu_seqlens, scale = inputs
    ctx.scale = scale
    ctx.save_for_backward(query, key, value, *output, cu_seqlens)


def _backward(ctx: Any, grad_output: Tensor, grad_log_sum_exp: Tensor) -> tuple[Tensor | None, ...]:
    *operands, cu_seqlens = ctx.saved_tensors
    grad_query, grad_key, grad_value = _cpu_backward([grad_output, *operands], cu_seqlens, ctx.scale)
    return grad_query, grad_key, grad_value, None, None


_cpu_forward.register_fake(_empty_results)
_cpu_backward.register_fake(_empty_gradients)
_cpu_forward.register_autograd(_backward, setup_context=_save_for_backward)
