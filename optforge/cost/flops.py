"""Counts the arithmetic that a model needs, whatever a recipe adds to it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from optforge.runtime import private
from optforge.runtime.trees import as_arguments, map_tensors


def training_flops(model: nn.Module, inputs: Any, target: Any, loss_of: Callable[[Any, Any], Tensor]) -> int:
    """Matmul and convolution FLOPs of one forward and backward pass. Causal attention counts in full, as is usual."""
    counter = FlopCounterMode(display=False)
    # The counter has no formulas for the CPU's fused attention and LSTM kernels, so steer around them.
    mkldnn, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False  # type: ignore[assignment]
    try:
        with private.fake_tensor_mode(), sdpa_kernel(SDPBackend.MATH), counter:
            state = map_tensors(_fake, _tensors_by_slot(model))
            inputs, target = map_tensors(_fake, (inputs, target))
            output = torch.func.functional_call(model, state, *as_arguments(inputs), tie_weights=False)
            loss_of(output, target).backward()
    finally:
        torch.backends.mkldnn.enabled = mkldnn
    return counter.get_total_flops()


def _tensors_by_slot(model: nn.Module) -> dict[str, Tensor]:
    """One name for each: functional_call would swap a module with two names twice, and leave it with the fakes."""
    return {
        name: tensor
        for prefix, module in model.named_modules()
        for named in (module.named_parameters, module.named_buffers)
        for name, tensor in named(prefix, recurse=False, remove_duplicate=False)
    }


def _fake(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return torch.empty(tensor.shape, dtype=dtype, device="cpu", requires_grad=tensor.requires_grad)
