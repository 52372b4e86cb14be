"""Makes the choices that CUDA would, for tensors on the CPU: autocast's lists, and a few operators' kernels."""

import functools
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from optforge.errors import RecipeError
from optforge.runtime import private
from optforge.runtime.devices import standing_in_for_gpu
from optforge.runtime.trees import map_tensors

# Where CUDA's autocast differs from the CPU's. A test holds these to torch's own lists.
TO_HALF = ("addmv", "addr", "einsum", "mv")
TO_FP32 = (
    *("acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log2", "log1p", "reciprocal", "rsqrt", "sinh"),
    *("tan", "pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", "softplus", "layer_norm", "native_layer_norm"),
    *("rms_norm", "group_norm", "cosine_similarity", "renorm", "logsumexp", "upsample_nearest1d", "upsample_nearest2d"),
    *("upsample_nearest3d", "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
)
SUMMED_IN_FP32 = ("softmax.int", "log_softmax.int", "cumprod", "cumsum", "linalg_vector_norm", "sum", "sum.dim_IntList")
TO_WIDEST = ("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "index_put", "tensordot", "scatter_add")
_HALVES = (torch.float16, torch.bfloat16)
_aten = torch.ops.aten


@contextmanager
def as_cuda(capability: tuple[int, int], attention: str) -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    rules = {TO_HALF: _to_half, TO_FP32: _to_fp32, SUMMED_IN_FP32: _summed_in_fp32, TO_WIDEST: _to_widest}
    kernels: dict[str, Callable[..., Any]] = {
        "scaled_dot_product_attention": functools.partial(_attention, capability, attention),
        "dropout": _dropout,
        "softmax.int": functools.partial(_softmax, _aten._softmax),
        "log_softmax.int": functools.partial(_softmax, _aten._log_softmax),
    }
    with warnings.catch_warnings(action="ignore"):  # that kernels are being overridden
        for names, rule in rules.items():
            for name in names:
                library.impl(name, _autocast_kernel(name, rule), "AutocastCPU")
        # CUDA has no rule for this one, so its parts follow their own.
        library.impl("cross_entropy_loss", _aten.cross_entropy_loss.default.decompose, "AutocastCPU")
        for name, kernel in kernels.items():
            library.impl(name, kernel, "AutogradCPU")
    token = standing_in_for_gpu.set(True)
    try:
        yield
    finally:
        standing_in_for_gpu.reset(token)
        private.unregister(library)


def _autocast_kernel(name: str, rule: Callable[..., Any]) -> Callable[..., Any]:
    base, _, overload = name.partition(".")
    operator = getattr(getattr(_aten, base), overload or "default")

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with private.without_cpu_autocast():
            return rule(operator, args, kwargs)

    return kernel


def _cast(args: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda t: t.to(dtype) if t.dtype in (*_HALVES, torch.float32) else t, args)


def _to_half(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return operator(*_cast(args, torch.get_autocast_dtype("cpu")), **kwargs)


def _to_fp32(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return operator(*_cast(args, torch.float32), **kwargs)


def _to_widest(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    has_fp32 = any(isinstance(arg, Tensor) and arg.dtype == torch.float32 for arg in args)
    return (_to_fp32 if has_fp32 else _to_half)(operator, args, kwargs)


def _summed_in_fp32(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if args[0].dtype in _HALVES and private.named_arguments(operator, args, kwargs).get("dtype") is None:
        kwargs = {**kwargs, "dtype": torch.float32}
    return operator(*args, **kwargs)


def _softmax(kernel: Any, inputs: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    widens_itself = inputs.dtype == torch.float16 and dtype == torch.float32
    return kernel(inputs if widens_itself else inputs.to(dtype or inputs.dtype), dim, widens_itself)


def _dropout(inputs: Tensor, p: float, train: bool) -> Tensor:
    return _aten.native_dropout(inputs, p, train)[0] if train and p > 0 else inputs


def prefers_cudnn(capability: tuple[int, int]) -> bool:
    """Whether torch tries cuDNN's attention first, as it does on the data-centre Hopper and Blackwell GPUs."""
    return capability in ((9, 0), (10, 0)) and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1"


def oldest_alike(capability: tuple[int, int]) -> tuple[int, int]:
    """The first generation that picks the same kernels, so that GPUs can share a trace."""
    return (9, 0) if prefers_cudnn(capability) else min(capability, (8, 0))


def attention_kernels(
    capability: tuple[int, int], query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool
) -> list[str]:
    """The kernels that CUDA has for this call, in its order of preference."""
    head, fusable = query.shape[-1], query.ndim == 4 and query.stride(-1) == 1
    modern_half = fusable and query.dtype in _HALVES and capability >= (8, 0)
    maskless = mask is None and not (causal and query.shape[-2] != key.shape[-2])
    usable = {
        "flash": modern_half and maskless and head <= 256 and head == value.shape[-1],
        "efficient": fusable and head * query.dtype.itemsize % 16 == 0 and key.shape[1] == query.shape[1],
        "math": True,
        "cudnn": modern_half and head % 8 == 0 and head <= 128 and key.shape[-2] > 1,
    }
    order = ["cudnn", "flash", "efficient", "math"] if prefers_cudnn(capability) else list(usable)
    return [name for name in order if usable[name]]


def with_repeated_heads(query: Tensor, *grouped: Tensor) -> list[Tensor]:
    """The memory-efficient kernel needs as many heads of keys and values as of queries."""
    return [part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in grouped]


def _attention(
    capability: tuple[int, int],
    wanted: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if wanted == "efficient" and enable_gqa:  # as that option does in a real run
        key, value = with_repeated_heads(query, key, value)
    fitting = attention_kernels(capability, query, key, value, mask, causal)
    kernel = next((name for name in fitting if wanted in ("auto", name)), None)
    if kernel is None:
        raise RecipeError(f"attention={wanted} has no kernel for this model's attention. Use attention=auto.")
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, float("-inf"))
    if kernel == "math":
        math = _aten._scaled_dot_product_attention_math
        return math(query, key, value, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)[0]
    if kernel == "flash":
        return _aten._scaled_dot_product_flash_attention(query, key, value, dropout, causal, scale=scale)[0]
    bias = None if mask is None else mask.expand(*query.shape[:3], key.shape[2])
    fused = getattr(_aten, f"_scaled_dot_product_{kernel}_attention")
    return fused(query, key, value, bias, True, dropout, causal, scale=scale)[0]
