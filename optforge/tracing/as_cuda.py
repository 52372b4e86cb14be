"""Makes torch choose the operators that it would on a GPU, for tensors on the CPU.

A trace runs on the CPU, where torch takes other paths that need other memory. Attention with dropout, for example,
stores a matrix of [batch, heads, length, length] there, while CUDA's flash kernel stores none. So inside `as_on`,
attention, dropout and softmax call CUDA's operators, and autocast follows CUDA's lists (see cuda_autocast.py). Those
operators have no CPU kernels, which does not matter, since the tracer skips them.

The replacements are registered under a dispatch key that nothing else uses. A thread has to switch that key on to meet
them, so a training in another thread of the process is not affected.
"""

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
from optforge.runtime.devices import standing_in_for_gpu, traced_capability
from optforge.tracing.cuda_autocast import HALF_DTYPES, Rule, autocast_rules, to_half

_ATTENTION = "scaled_dot_product_attention"
_aten = torch.ops.aten
_imitated: ContextVar[tuple[Machine, Attention]] = ContextVar("imitated")


@contextmanager
def as_on(machine: Machine, attention: Attention | None = None) -> Iterator[None]:
    """Makes this thread choose operators as `machine` would, with the attention kernel that `attention` allows."""
    _register_kernels()
    attention = attention or Attention()
    with ExitStack() as stack:
        imitated_token = _imitated.set((machine, attention))
        stack.callback(_imitated.reset, imitated_token)
        gpu_token = standing_in_for_gpu.set(machine.cuda)
        stack.callback(standing_in_for_gpu.reset, gpu_token)
        capability_token = traced_capability.set(machine.capability if machine.cuda else None)
        stack.callback(traced_capability.reset, capability_token)
        if machine.cuda or attention.is_forced:
            stack.enter_context(private.spare_dispatch_key(True))
        yield


def prefers_cudnn(capability: tuple[int, int]) -> bool:
    """Tells whether torch tries cuDNN's attention first, as it does on the data-centre Hopper and Blackwell GPUs."""
    return capability in ((9, 0), (10, 0)) and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1"


def oldest_alike(capability: tuple[int, int]) -> tuple[int, int]:
    """Returns the first generation of GPU that picks the same kernels, so that such GPUs can share a trace."""
    if prefers_cudnn(capability):
        return (9, 0)
    if capability >= (8, 0):
        return (8, 0)
    return min(capability, (7, 0))


def attention_kernels(
    capability: tuple[int, int], query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool
) -> list[str]:
    """Returns the kernels that CUDA has for this call of attention, in its order of preference."""
    head_size = query.shape[-1]
    is_fusable = query.ndim == 4 and query.stride(-1) == 1
    is_half_on_ampere = is_fusable and query.dtype in HALF_DTYPES and capability >= (8, 0)
    needs_mask = mask is not None or (causal and query.shape[-2] != key.shape[-2])
    has_dtype = query.dtype != torch.bfloat16 or capability >= (8, 0)
    # The memory-efficient kernel takes fewer key heads than query heads from torch 2.14 on.
    takes_heads = key.shape[1] == query.shape[1] or torch.__version__ >= "2.14"
    usable = {
        "flash": is_half_on_ampere and not needs_mask and head_size <= 256 and head_size == value.shape[-1],
        "efficient": is_fusable and has_dtype and takes_heads and head_size * query.dtype.itemsize % 16 == 0,
        "math": True,
        "cudnn": is_half_on_ampere and head_size % 8 == 0 and head_size <= 128 and key.shape[-2] > 1,
    }
    if prefers_cudnn(capability):
        order = ["cudnn", "flash", "efficient", "math"]
    else:
        order = ["flash", "efficient", "math", "cudnn"]
    return [name for name in order if usable[name]]


def with_repeated_heads(query: Tensor, *grouped: Tensor) -> list[Tensor]:
    """Repeats the heads of keys and values to as many as the query has, for the memory-efficient kernel."""
    return [part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in grouped]


@functools.cache
def _register_kernels() -> list[torch.library.Library]:
    """Registers the kernels once. The cache keeps the libraries alive, and with them their registrations."""
    rules = autocast_rules()
    rules[_ATTENTION] = to_half
    replacements: dict[str, Callable[..., Any]] = {
        _ATTENTION: _attention,
        "dropout": _dropout,
        "softmax.int": functools.partial(_softmax, _aten._softmax),
        "log_softmax.int": functools.partial(_softmax, _aten._log_softmax),
        # CUDA's autocast has no rule for this one, so its parts follow their own.
        "cross_entropy_loss": _aten.cross_entropy_loss.default.decompose,
    }
    all_others = torch.library.Library("_", "IMPL")
    all_others.fallback(torch.library.fallthrough_kernel, private.SPARE_KEY)
    replaced = torch.library.Library("aten", "IMPL")
    for name in {*rules, *replacements}:
        replaced.impl(name, _kernel(name, rules.get(name), replacements.get(name)), private.SPARE_KEY)
    return [all_others, replaced]


def _kernel(name: str, rule: Rule | None, replacement: Callable[..., Any] | None) -> Callable[..., Any]:
    """Returns a kernel that applies the autocast `rule`, and then runs `replacement` or else the operator itself."""
    base, _, overload = name.partition(".")
    operator = getattr(getattr(_aten, base), overload or "default")

    def original(*args: Any, **kwargs: Any) -> Any:
        with private.spare_dispatch_key(False):
            return operator(*args, **kwargs)

    on_gpu = replacement or original

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if not standing_in_for_gpu.get() and name != _ATTENTION:  # the key is on only to force an attention kernel
            return original(*args, **kwargs)
        if rule is None or not torch.is_autocast_enabled("cpu"):
            return on_gpu(*args, **kwargs)
        args, kwargs = rule(operator, args, kwargs)
        with private.without_cpu_autocast():
            return on_gpu(*args, **kwargs)

    return kernel


def _softmax(kernel: Callable[..., Tensor], inputs: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """CUDA's kernel reads fp16 and writes fp32 by itself. For any other pair of dtypes the input is cast first."""
    half_to_float = inputs.dtype == torch.float16 and dtype == torch.float32
    if not half_to_float:
        inputs = inputs.to(dtype or inputs.dtype)
    return kernel(inputs, dim, half_to_float)


def _dropout(inputs: Tensor, p: float, train: bool) -> Tensor:
    """CUDA's kernel saves a mask of booleans, where the CPU saves one of floats."""
    if not train or p <= 0:
        return inputs
    output, _ = _aten.native_dropout(inputs, p, train)
    return output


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
    """Takes the place of `scaled_dot_product_attention`, and calls the operator that the imitated machine would."""
    machine, wanted = _imitated.get()
    if wanted.takes_no_groups and enable_gqa:  # as that option does in a real run
        key, value = with_repeated_heads(query, key, value)
    if machine.cuda:
        usable = attention_kernels(machine.capability, query, key, value, mask, causal)
    elif dropout or query.ndim != 4:
        usable = ["math"]
    else:
        usable = ["flash", "math"]
    kernel = next(filter(wanted.allows, usable), None)
    if kernel is None:
        raise RecipeError(f"attention={wanted.name} has no kernel for this model's attention. Use attention=auto.")

    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(~mask, float("-inf"))
    if kernel == "math":
        operator = _aten._scaled_dot_product_attention_math
        output, *_ = operator(query, key, value, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)
    elif not machine.cuda:
        operator = _aten._scaled_dot_product_flash_attention_for_cpu
        output, *_ = operator(query, key, value, 0, causal, attn_mask=mask, scale=scale)
    elif kernel == "flash":
        output, *_ = _aten._scaled_dot_product_flash_attention(query, key, value, dropout, causal, scale=scale)
    else:
        operator = getattr(_aten, f"_scaled_dot_product_{kernel}_attention")
        bias = None if mask is None else mask.expand(*query.shape[:3], key.shape[2])
        saves_logsumexp = True
        output, *_ = operator(query, key, value, bias, saves_logsumexp, dropout, causal, scale=scale)
    return output
