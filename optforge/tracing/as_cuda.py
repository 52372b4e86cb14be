"""Makes the choices that CUDA would, for tensors on the CPU: autocast's lists, and a few operators' kernels."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from optforge.errors import RecipeError
from optforge.recipe.options.attention import Attention
from optforge.recipe.options.option import Machine
from optforge.runtime import private
from optforge.runtime.devices import standing_in_for_gpu
from optforge.runtime.trees import map_tensors

# Where CUDA's autocast differs from the CPU's. A test holds these to torch's own lists.
_CELLS = ("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell")
TO_HALF = ("addmv", "addr", "einsum", "mv", "linalg_multi_dot", *_CELLS)
TO_FP32 = (
    *("acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log2", "log1p", "reciprocal", "rsqrt", "sinh"),
    *("tan", "pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", "softplus", "layer_norm", "native_layer_norm"),
    *("rms_norm", "group_norm", "cosine_similarity", "renorm", "logsumexp", "upsample_nearest1d", "upsample_nearest2d"),
    *("upsample_nearest3d", "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("dist", "pdist"),
)
SUMMED_IN_FP32 = ("softmax.int", "log_softmax.int", "cumprod", "cumsum", "linalg_vector_norm", "sum", "sum.dim_IntList")
TO_WIDEST = ("addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "index_put", "tensordot", "scatter_add")
_HALVES = (torch.float16, torch.bfloat16)
_ATTENTION = "scaled_dot_product_attention"
_aten = torch.ops.aten
_imitated: ContextVar[tuple[Machine, Attention]] = ContextVar("imitated")


@contextmanager
def as_on(machine: Machine, attention: Attention | None = None) -> Iterator[None]:
    """For this thread alone: the kernels are on a dispatch key that no other has switched on."""
    _libraries()
    with ExitStack() as stack:
        stack.callback(_imitated.reset, _imitated.set((machine, attention or Attention())))
        stack.callback(standing_in_for_gpu.reset, standing_in_for_gpu.set(machine.cuda))
        if machine.cuda or (attention and attention.is_forced):
            stack.enter_context(private.spare_dispatch_key(True))
        yield


@functools.cache
def _libraries() -> list[torch.library.Library]:
    rules = {TO_HALF: _to_half, TO_FP32: _to_fp32, SUMMED_IN_FP32: _summed_in_fp32, TO_WIDEST: _to_widest}
    autocasts = {name: rule for names, rule in rules.items() for name in names} | {_ATTENTION: _to_half}
    kernels: dict[str, Callable[..., Any]] = {_ATTENTION: _attention, "dropout": _dropout}
    kernels["softmax.int"] = functools.partial(_softmax, _aten._softmax)
    kernels["log_softmax.int"] = functools.partial(_softmax, _aten._log_softmax)
    others, own = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, private.SPARE_KEY)
    for name in {*autocasts, *kernels}:
        own.impl(name, _kernel(name, autocasts.get(name), kernels.get(name)), private.SPARE_KEY)
    # CUDA's autocast has no rule for this one, so its parts follow their own.
    parts = _aten.cross_entropy_loss.default.decompose
    own.impl("cross_entropy_loss", _kernel("cross_entropy_loss", None, parts), private.SPARE_KEY)
    return [others, own]


def _kernel(name: str, rule: Callable[..., Any] | None, replacement: Callable[..., Any] | None) -> Callable[..., Any]:
    base, _, overload = name.partition(".")
    operator = getattr(getattr(_aten, base), overload or "default")

    def original(*args: Any, **kwargs: Any) -> Any:
        with private.spare_dispatch_key(False):
            return operator(*args, **kwargs)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if not standing_in_for_gpu.get() and name != _ATTENTION:
            return original(*args, **kwargs)
        if rule is None or not torch.is_autocast_enabled("cpu"):
            return (replacement or original)(*args, **kwargs)
        args, kwargs = rule(operator, args, kwargs)
        with private.without_cpu_autocast():
            return (replacement or original)(*args, **kwargs)

    return kernel


def _cast(args: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda t: t.to(dtype) if t.dtype in (*_HALVES, torch.float32) else t, args)


def _to_half(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return _cast(args, torch.get_autocast_dtype("cpu")), kwargs


def _to_fp32(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return _cast(args, torch.float32), kwargs


def _to_widest(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    has_fp32 = any(isinstance(arg, Tensor) and arg.dtype == torch.float32 for arg in args)
    return (_to_fp32 if has_fp32 else _to_half)(operator, args, kwargs)


def _summed_in_fp32(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if args[0].dtype in _HALVES and private.named_arguments(operator, args, kwargs).get("dtype") is None:
        kwargs = {**kwargs, "dtype": torch.float32}
    return args, kwargs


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
    return (9, 0) if prefers_cudnn(capability) else (8, 0) if capability >= (8, 0) else min(capability, (7, 0))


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
    machine, wanted = _imitated.get()
    if wanted.takes_no_groups and enable_gqa:  # as that option does in a real run
        key, value = with_repeated_heads(query, key, value)
    on_cpu = ["math"] if dropout or query.ndim != 4 else ["flash", "math"]
    usable = attention_kernels(machine.capability, query, key, value, mask, causal) if machine.cuda else on_cpu
    kernel = next(filter(wanted.allows, usable), None)
    if kernel is None:
        raise RecipeError(f"attention={wanted.name} has no kernel for this model's attention. Use attention=auto.")
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, float("-inf"))
    if kernel == "math":
        math = _aten._scaled_dot_product_attention_math
        return math(query, key, value, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)[0]
    if not machine.cuda:
        flash = _aten._scaled_dot_product_flash_attention_for_cpu
        return flash(query, key, value, 0, causal, attn_mask=mask, scale=scale)[0]
    if kernel == "flash":
        return _aten._scaled_dot_product_flash_attention(query, key, value, dropout, causal, scale=scale)[0]
    bias = None if mask is None else mask.expand(*query.shape[:3], key.shape[2])
    fused = getattr(_aten, f"_scaled_dot_product_{kernel}_attention")
    return fused(query, key, value, bias, True, dropout, causal, scale=scale)[0]
