"""Variable-length (varlen) attention: causal attention that stays within each record, with no mask.

The rows of a batch are laid end to end. `cu_seqlens` holds the offset at which each record begins, and then the total.
A GPU's kernel also needs `max_seqlen`, the length of the longest record, as a number on the host: it sizes its grid and
its workspace by the number of records times that length.

Both travel in the place of the attention mask, so they reach every block, also when it is recomputed or compiled. This
stand-in for the mask, the *bounds*, is an int32 tensor of the shape (1 or 2, 1, max_seqlen, records + 1):

- `bounds[0, 0, 0]` is `cu_seqlens`.
- `max_seqlen` is a size and not a value, so reading it never waits for the GPU, and to the compiler it is one more
  dynamic shape. That dimension has a stride of zero and takes no memory.
- `bounds[1]` exists only for a batch that is padded on the left. It is filled with the offset of the first token that
  attends to nothing. From there on the output is zero.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from optforge.runtime import private, private_attention

_ALIGNMENT = 8  # of the head size, for CUDA's kernels
_LARGEST_FLASH_HEAD = 256
_TORCH_ATTENTION = F.scaled_dot_product_attention  # which context_parallel replaces


def as_mask(cu_seqlens: Tensor, max_seqlen: int, attending: Tensor | None = None) -> Tensor:
    """Makes the bounds. They have four dimensions, since transformers hands on such a mask as it is.

    `attending` is the number of tokens that attend, if those after them do not. A record has to begin there.
    """
    planes = cu_seqlens[None] if attending is None else torch.stack([cu_seqlens, attending.expand_as(cu_seqlens)])
    # The compiler would make a graph of its own for a size of one.
    bounds = planes.to(torch.int32)[:, None, None].expand(-1, 1, max(2, max_seqlen), -1)
    private.mark_dynamic(bounds, 2)
    return bounds


def is_cu_seqlens(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.dtype == torch.int32 and mask.ndim == 4


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout: float = 0.0, scale: float | None = None
) -> Tensor:
    """From (batch, heads, length, size) to (batch, length, heads, size)."""
    batch, _, length, size = query.shape
    kind = query.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype
    query, key, value = (each.transpose(1, 2).flatten(0, 1).to(dtype) for each in (query, key, value))
    if scale is None:
        scale = size**-0.5

    cu_seqlens = mask[0, 0, 0]
    if mask.shape[0] == 2:
        # Zero values give a zero output. They have fewer heads than the output, which then needs no second copy.
        attends = torch.arange(value.shape[0], device=value.device) < mask[1, 0, 0, 0]
        value = value * attends[:, None, None]

    if kind != "cpu":
        max_seqlen: Any = torch.sym_min(mask.shape[2], query.shape[0])  # the kernel refuses more than there are tokens
        mixed = _attend_on_gpu(query, key, value, cu_seqlens, max_seqlen, dropout, scale)
    elif dropout or value.shape[-1] != size:  # the CPU's flash kernel takes neither
        mixed = _attend_in_turn(query, key, value, cu_seqlens, dropout, scale)
    else:
        mixed = _cpu_forward(query, key, value, cu_seqlens, scale)[0]
    return mixed.unflatten(0, (batch, length))


def _attend_on_gpu(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout: float, scale: float
) -> Tensor:
    """On (tokens, heads, size), as the other kernels here."""
    size = value.shape[-1]
    query, key, value = _aligned(query), _aligned(key), _aligned(value)
    suits_flash = query.dtype.itemsize == 2 and query.shape[-1] == value.shape[-1] <= _LARGEST_FLASH_HEAD
    if suits_flash and _has_flash(query.device):
        mixed = private_attention.varlen_flash_attention(query, key, value, cu_seqlens, max_seqlen, dropout, scale)
    else:
        queries_per_key = query.shape[1] // key.shape[1]
        if queries_per_key > 1:  # in torch 2.11 this kernel takes no grouped queries
            key = key.repeat_interleave(queries_per_key, 1)
            value = value.repeat_interleave(queries_per_key, 1)
        mixed = private_attention.varlen_efficient_attention(query, key, value, cu_seqlens, max_seqlen, dropout, scale)
    return mixed if mixed.shape[-1] == size else mixed[..., :size]


def _aligned(heads: Tensor) -> Tensor:
    missing = -heads.shape[-1] % _ALIGNMENT
    return F.pad(heads, (0, missing)) if missing else heads


@torch.compiler.assume_constant_result
def _has_flash(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


@contextmanager
def in_transformers() -> Iterator[None]:
    """Its sdpa attention takes bounds for a mask."""
    functions = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    if functions["sdpa"] is not _usual_attention():  # an outer scope has done it, or the user has another
        yield
        return
    functions["sdpa"] = _transformers_attention
    try:
        yield
    finally:
        del functions["sdpa"]


def _usual_attention() -> Any:
    return sys.modules["transformers.integrations.sdpa_attention"].sdpa_attention_forward


def _transformers_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
) -> tuple[Tensor, Any]:
    if is_cu_seqlens(attention_mask):
        dropout, scale = kwargs.get("dropout", 0.0), kwargs.get("scaling")
        return varlen_attention(query, key, value, attention_mask, dropout, scale), None
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    return sdpa_attention_forward(module, query, key, value, attention_mask, *args, **kwargs)


def _records(cu_seqlens: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in pairwise(np.from_dlpack(cu_seqlens).tolist()) if end > start]


def _heads_first(tensor: Tensor, record: slice) -> Tensor:
    return tensor[record].transpose(0, 1)[None]


@torch.compiler.disable
def _attend_in_turn(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, dropout: float, scale: float
) -> Tensor:
    lengths = [record.stop - record.start for record in _records(cu_seqlens)]
    queries, keys, values = (each.transpose(0, 1)[None].split(lengths, 2) for each in (query, key, value))
    outputs = []
    for record in zip(queries, keys, values, strict=True):
        output = _TORCH_ATTENTION(*record, dropout_p=dropout, is_causal=True, scale=scale, enable_gqa=True)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


@torch.library.custom_op("optforge::record_attention", mutates_args=())
def _cpu_forward(query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """One operator, so that the lengths of the records are no part of a compiled graph."""
    mixed, log_sums = _results_like(query)
    for record in _records(cu_seqlens):
        results = private_attention.cpu_attention(
            *(_heads_first(each, record) for each in (query, key, value)), scale=scale
        )
        for whole, part in zip((mixed, log_sums), results, strict=True):
            _heads_first(whole, record).copy_(part)
    return mixed, log_sums


@torch.library.custom_op("optforge::record_attention_backward", mutates_args=())
def _cpu_backward(operands: list[Tensor], cu_seqlens: Tensor, scale: float) -> list[Tensor]:
    """From the output's gradient, the query, key and value, and the two results."""
    gradients = _gradients_like(operands)
    for record in _records(cu_seqlens):
        parts = private_attention.cpu_attention_backward(
            *(_heads_first(each, record) for each in operands), scale=scale
        )
        for whole, part in zip(gradients, parts, strict=True):
            _heads_first(whole, record).copy_(part)
    return gradients


def _results_like(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=wide)


def _gradients_like(operands: list[Tensor], *_: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in operands[1:4]]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *operands, cu_seqlens, ctx.scale = inputs
    ctx.save_for_backward(*operands, *output, cu_seqlens)


def _gradients(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *operands, cu_seqlens = ctx.saved_tensors
    return *_cpu_backward([upstream, *operands], cu_seqlens, ctx.scale), None, None


_cpu_forward.register_fake(_results_like)
_cpu_backward.register_fake(_gradients_like)
_cpu_forward.register_autograd(_gradients, setup_context=_keep)
