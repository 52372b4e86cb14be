"""Causal attention and the tanh GELU for fp32 on a CPU, from training_kernels.cpp.

torch's attention scores 512 keys at a time, so up to that length it computes the masked half too. Its GELU takes a tanh
where one exponential does. Each function here has the arguments of its ATen operator, and returns None for a call that
it leaves to torch.
"""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_float, c_int, c_long, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optforge.runtime import cpp

ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_LANES = 16
_HEAD_SIZES = (64, 128)
_LENGTHS = range(192, 1025)  # shorter ones gain nothing, and longer ones outgrow the cache
_BLOCK = 64  # the kernel pads a length to a multiple of this


@functools.cache
def training_kernels() -> Any:
    if library := cpp.build(Path(__file__).with_suffix(".cpp")):
        library.gelu.argtypes = [c_void_p, c_void_p, c_long, c_int]
        library.gelu_backward.argtypes = [c_void_p, c_void_p, c_void_p, c_long, c_int]
        library.attention.argtypes = library.attention_backward.argtypes = [c_void_p, c_void_p, c_float, c_int]
    return library


def _gelu(*operands: Tensor, approximate: str = "none") -> Tensor | None:
    """Forward from the input, or backward from the output's gradient and the input."""
    x = operands[-1]
    plain = all(t.dtype == torch.float32 and t.shape == x.shape and t.is_contiguous() for t in operands)
    if approximate != "tanh" or not plain or x.numel() % _LANES or not (kernels := training_kernels()):
        return None
    result = torch.empty_like(x)
    kernel = kernels.gelu if len(operands) == 1 else kernels.gelu_backward
    kernel(*(tensor.data_ptr() for tensor in (*operands, result)), x.numel(), torch.get_num_threads())
    return result


def _attention(
    query: Tensor, key: Tensor, value: Tensor, *settings: Any, attn_mask: Any = None, scale: float | None = None
) -> tuple[Tensor, Tensor] | None:
    if not _suits(query, key, value, settings, attn_mask, scale):
        return None
    batch, heads, length, _ = query.shape
    results = torch.empty_like(query), query.new_empty(batch, length, heads).transpose(1, 2)
    _call(training_kernels().attention, (query, key, value, *results), scale)
    return results


def _attention_backward(*args: Any, attn_mask: Any = None, scale: float | None = None) -> tuple[Tensor, ...] | None:
    d_out, query, key, value, out, log_sum, *settings = args
    if not _suits(query, key, value, tuple(settings), attn_mask, scale) or not _like(query, d_out, out):
        return None
    if log_sum.shape != query.shape[:3] or log_sum.dtype != torch.float32:
        return None
    results = tuple(t.new_empty(t.transpose(1, 2).shape).transpose(1, 2) for t in (query, key, value))
    _call(training_kernels().attention_backward, (query, key, value, out, log_sum, d_out, *results), scale)
    return results


def _suits(query: Tensor, key: Tensor, value: Tensor, settings: tuple[Any, ...], mask: Any, scale: Any) -> bool:
    """`settings` are the dropout and whether the attention is causal."""
    if settings != (0.0, True) or mask is not None or query.ndim != 4 or key.ndim != 4 or not key.numel():
        return False
    batch, heads, length, size = query.shape
    return (
        _like(query)
        and 0 not in query.stride()  # which leaves the layout of the output open
        and _like(key, value)
        and key.shape == (batch, key.shape[1], length, size)
        and heads % key.shape[1] == 0
        and size in _HEAD_SIZES
        and length in _LENGTHS
        and -length % _BLOCK <= length // 8
        and (scale is None or scale > 0)
        and training_kernels() is not None
    )


def _like(*tensors: Tensor) -> bool:
    return all(t.dtype == torch.float32 and t.shape == tensors[0].shape and t.stride(-1) == 1 for t in tensors)


def _call(kernel: Any, tensors: tuple[Tensor, ...], scale: float | None) -> None:
    def longs(*values: int) -> ctypes.Array[c_long]:
        return (c_long * len(values))(*values)

    batch, heads, length, size = tensors[0].shape
    places = longs(*(number for tensor in tensors for number in (tensor.data_ptr(), *tensor.stride()[:3])))
    kernel(places, longs(batch, heads, tensors[1].shape[1], length, size), scale or size**-0.5, torch.get_num_threads())


OPERATORS: dict[str, Callable[..., Any]] = {"gelu": _gelu, "gelu_backward": _gelu}
OPERATORS |= {ATTENTION: _attention, f"{ATTENTION}_backward": _attention_backward}
