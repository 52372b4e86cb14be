"""Causal attention that stays within each record, with no mask.

The records' *bounds* travel in the place of the attention mask, so they reach every block, also when it is recomputed
or compiled. They are the offsets at which the records begin, in the rows laid end to end, and then the total. The last
record holds what attends to nothing, and its output is zero.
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

from optforge.runtime import private

_ALIGNMENT = 8  # of the head size, for CUDA's kernels
_LARGEST_FLASH_HEAD = 256
_TORCH_ATTENTION = F.scaled_dot_product_attention  # which context_parallel replaces


def as_mask(bounds: Tensor) -> Tensor:
    """transformers hands on a mask of four dimensions as it is."""
    return bounds.to(torch.int32).view(1, 1, 1, -1)


def is_bounds(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.dtype == torch.int32 and mask.ndim == 4


def attend_by_record(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, dropout: float = 0.0, scale: float | None = None
) -> Tensor:
    """From (batch, heads, length, size) to (batch, length, heads, size)."""
    batch, _, length, size = query.shape
    kind, bounds, scale = query.device.type, mask.flatten(), size**-0.5 if scale is None else scale
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else value.dtype
    query, key, value = (each.transpose(1, 2).flatten(0, 1).to(dtype) for each in (query, key, value))
    if kind != "cpu":
        mixed = attend_on_gpu(query, key, value, bounds, length, dropout, scale)
    elif dropout or value.shape[-1] != size:  # the CPU's flash kernel takes neither
        mixed = _attend_in_turn(query, key, value, bounds, dropout, scale)
    else:
        mixed = _cpu_forward(query, key, value, bounds, scale)[0]
    return mixed.unflatten(0, (batch, length))


def attend_on_gpu(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, dropout: float, scale: float
) -> Tensor:
    """On (tokens, heads, size), as the other kernels here."""
    size = value.shape[-1]
    query, key, value = (
        F.pad(each, (0, -each.shape[-1] % _ALIGNMENT)) if each.shape[-1] % _ALIGNMENT else each
        for each in (query, key, value)
    )
    suits_flash = query.dtype.itemsize == 2 and query.shape[-1] == value.shape[-1] <= _LARGEST_FLASH_HEAD
    if suits_flash and _has_flash(query.device):
        mixed = private.varlen_flash_attention(query, key, value, bounds, longest, dropout, scale)
    else:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
        mixed = private.varlen_efficient_attention(query, key, value, bounds, longest, dropout, scale)
    attends = torch.arange(len(query), device=query.device) < bounds[-2]
    return mixed[..., :size] * attends[:, None, None]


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
    if is_bounds(attention_mask):
        dropout, scale = kwargs.get("dropout", 0.0), kwargs.get("scaling")
        return attend_by_record(query, key, value, attention_mask, dropout, scale), None
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    return sdpa_attention_forward(module, query, key, value, attention_mask, *args, **kwargs)


def _records(bounds: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in pairwise(np.from_dlpack(bounds)[:-1].tolist()) if end > start]


def _heads_first(tensor: Tensor, record: slice) -> Tensor:
    return tensor[record].transpose(0, 1)[None]


@torch.compiler.disable
def _attend_in_turn(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, dropout: float, scale: float) -> Tensor:
    lengths = np.diff(np.from_dlpack(bounds)).tolist()
    records = list(zip(*(each.transpose(0, 1)[None].split(lengths, 2) for each in (query, key, value)), strict=True))
    options: dict[str, Any] = {"dropout_p": dropout, "is_causal": True, "scale": scale, "enable_gqa": True}
    mixed = [_TORCH_ATTENTION(*each, **options)[0] for each in records[:-1] if each[0].numel()]
    return F.pad(torch.cat([each.transpose(0, 1) for each in mixed]), (0, 0, 0, 0, 0, lengths[-1]))


@torch.library.custom_op("optforge::record_attention", mutates_args=())
def _cpu_forward(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """One operator, so that the lengths of the records are no part of a compiled graph."""
    mixed, log_sums = (each.zero_() for each in _results_like(query))
    for record in _records(bounds):
        results = private.cpu_attention(*(_heads_first(each, record) for each in (query, key, value)), scale=scale)
        for whole, part in zip((mixed, log_sums), results, strict=True):
            _heads_first(whole, record).copy_(part)
    return mixed, log_sums


@torch.library.custom_op("optforge::record_attention_backward", mutates_args=())
def _cpu_backward(operands: list[Tensor], bounds: Tensor, scale: float) -> list[Tensor]:
    """From the output's gradient, the query, key and value, and the two results."""
    gradients = [each.zero_() for each in _gradients_like(operands)]
    for record in _records(bounds):
        parts = private.cpu_attention_backward(*(_heads_first(each, record) for each in operands), scale=scale)
        for whole, part in zip(gradients, parts, strict=True):
            _heads_first(whole, record).copy_(part)
    return gradients


def _results_like(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=wide)


def _gradients_like(operands: list[Tensor], *_: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in operands[1:4]]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *operands, bounds, ctx.scale = inputs
    ctx.save_for_backward(*operands, *output, bounds)


def _gradients(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *operands, bounds = ctx.saved_tensors
    return *_cpu_backward([upstream, *operands], bounds, ctx.scale), None, None


_cpu_forward.register_fake(_results_like)
_cpu_backward.register_fake(_gradients_like)
_cpu_forward.register_autograd(_gradients, setup_context=_keep)
