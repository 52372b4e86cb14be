"""Causal attention and the tanh GELU for fp32 on a CPU, from training.cpp.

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
_LANES = 16  # The GELU kernel takes only complete vectors of this many floats.
_HEAD_SIZES = (64, 128, 256)
_LENGTHS = range(192, 1025)  # Shorter sequences gain nothing, and longer ones outgrow the cache.


@functools.cache
def training_kernels() -> ctypes.CDLL | None:
    """Builds training.cpp. Returns None without a compiler, or on a CPU that it does not serve."""
    library = cpp.build(Path(__file__).with_suffix(".cpp"))
    if library is None:
        return None
    library.gelu.argtypes = [c_void_p, c_void_p, c_long, c_int]
    library.gelu_backward.argtypes = [c_void_p, c_void_p, c_void_p, c_long, c_int]
    library.attention.argtypes = [c_void_p, c_void_p, c_float, c_int]
    library.attention_backward.argtypes = [c_void_p, c_void_p, c_float, c_int]
    return library


def _gelu(*operands: Tensor, approximate: str = "none") -> Tensor | None:
    """Serves both `gelu(x)` and `gelu_backward(upstream, x)`."""
    x = operands[-1]
    are_plain = all(each.dtype == torch.float32 and each.shape == x.shape and each.is_contiguous() for each in operands)
    if approximate != "tanh" or not are_plain or x.numel() % _LANES:
        return None
    kernels = training_kernels()
    if kernels is None:
        return None
    result = torch.empty_like(x)
    kernel = kernels.gelu if len(operands) == 1 else kernels.gelu_backward
    addresses = [tensor.data_ptr() for tensor in (*operands, result)]
    kernel(*addresses, x.numel(), torch.get_num_threads())
    return result


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor] | None:
    if not _is_plain_causal(dropout_p, is_causal, attn_mask, scale) or not _suits(query, key, value):
        return None
    batch, heads, length, _ = query.shape
    # Both results have the strides that torch's own kernel gives them.
    output = torch.empty_like(query)
    log_sum_exp = query.new_empty(batch, length, heads).transpose(1, 2)
    _call("attention", query, key, (value, output, log_sum_exp), scale)
    return output, log_sum_exp


def _attention_backward(
    d_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sum_exp: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...] | None:
    if not _is_plain_causal(dropout_p, is_causal, attn_mask, scale) or not _suits(query, key, value):
        return None
    if not _are_alike(query, d_output, output):
        return None
    if log_sum_exp.shape != query.shape[:3] or log_sum_exp.dtype != torch.float32:
        return None
    # As in torch's own kernel, each gradient lies in memory as (batch, length, heads, size).
    d_query, d_key, d_value = (query.new_empty(query.transpose(1, 2).shape).transpose(1, 2) for _ in range(3))
    _call("attention_backward", query, key, (value, output, log_sum_exp, d_output, d_query, d_key, d_value), scale)
    if key.shape == query.shape:
        return d_query, d_key, d_value
    # The threads share out the query's heads, since a few key heads would leave some of them idle.
    by_group = (each.transpose(1, 2).unflatten(2, (key.shape[1], -1)) for each in (d_key, d_value))
    return d_query, *(each.sum(3).transpose(1, 2) for each in by_group)


def _is_plain_causal(dropout_p: float, is_causal: bool, mask: Tensor | None, scale: float | None) -> bool:
    return is_causal and dropout_p == 0 and mask is None and (scale is None or scale > 0)


def _suits(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Whether the kernel takes these tensors, and is faster on them than torch's."""
    if query.ndim != 4 or key.ndim != 4 or not key.numel():
        return False
    # An expanded query has a stride of 0, which leaves the layout of the output open.
    if not _are_alike(query) or 0 in query.stride() or not _are_alike(key, value):
        return False
    batch, heads, length, size = query.shape
    key_heads = key.shape[1]
    if key.shape != (batch, key_heads, length, size) or heads % key_heads:
        return False
    is_faster = size in _HEAD_SIZES and length in _LENGTHS
    return is_faster and training_kernels() is not None


def _are_alike(*tensors: Tensor) -> bool:
    """Whether all are fp32, have one shape, and are contiguous in their last dimension."""
    shape = tensors[0].shape
    return all(each.dtype == torch.float32 and each.shape == shape and each.stride(-1) == 1 for each in tensors)


def _call(name: str, query: Tensor, key: Tensor, others: tuple[Tensor, ...], scale: float | None) -> None:
    """Calls an attention kernel. It takes each tensor as four numbers: its address and its first three strides."""
    layouts = []
    for tensor in (query, key, *others):
        layouts += [tensor.data_ptr(), *tensor.stride()[:3]]
    batch, heads, length, size = query.shape
    sizes = [batch, heads, key.shape[1], length, size]
    kernel = getattr(training_kernels(), name)
    kernel(_as_c_array(layouts), _as_c_array(sizes), scale or size**-0.5, torch.get_num_threads())


def _as_c_array(values: list[int]) -> ctypes.Array[c_long]:
    return (c_long * len(values))(*values)


OPERATORS: dict[str, Callable[..., Any]] = {
    "gelu": _gelu,
    "gelu_backward": _gelu,
    ATTENTION: _attention,
    f"{ATTENTION}_backward": _attention_backward,
}
"""The function for each ATen operator, by that operator's name."""
