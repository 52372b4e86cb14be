"""Holds attention on a CPU to the rules of CUDA's kernels."""

import contextlib
import warnings
from unittest import mock

import torch
from torch.backends import cuda

from optforge.recipe.options.attention import Attention
from optforge.runtime import private
from optforge.tracing.as_cuda import attention_kernels

_ENABLED = {
    "flash": cuda.flash_sdp_enabled,
    "efficient": cuda.mem_efficient_sdp_enabled,
    "cudnn": cuda.cudnn_sdp_enabled,
    "math": cuda.math_sdp_enabled,
}


@contextlib.contextmanager
def cuda_attention_rules(capability=(9, 0)):
    """Gives a list of the kernel that CUDA would pick at each call. With none, the call raises as it does there."""
    picked = []

    def attention(query, key, value, mask=None, dropout=0.0, causal=False, **options):
        usable = [name for name in attention_kernels(capability, query, key, value, mask, causal) if _ENABLED[name]()]
        if not usable:
            raise RuntimeError("No available kernel. Aborting execution.")
        picked.append(usable[0])
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, float("-inf"))
        with torch.autocast("cpu", enabled=False):
            return torch.ops.aten._scaled_dot_product_attention_math(
                query, key, value, mask, dropout, causal, **options
            )[0]

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is being overridden
        for key in ("AutogradCPU", "CPU"):  # inference mode skips the first
            library.impl("scaled_dot_product_attention", attention, key)
    try:
        with mock.patch.object(Attention, "refusals_on", lambda *_: ()):
            yield picked
    finally:
        private.unregister(library)
