"""Linear layers for decoding one fp32 sequence on a CPU.

MKL and oneDNN read a weight as one stream, which leaves a third of a core's bandwidth unused. The kernel in
cpu_decoding.cpp reads eight at once, and needs no packed copy.
"""

import ctypes
import functools
from ctypes import c_float, c_int, c_long, c_void_p
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from optforge.runtime import cpp
from optforge.techniques.patches import Patches, forward_of


@functools.cache
def decoding_kernels() -> ctypes.CDLL | None:
    if library := cpp.build(Path(__file__).with_suffix(".cpp")):
        library.linear_of_row.argtypes = [*[c_void_p] * 4, c_long, c_long, c_int]
        library.gpt_blocks.argtypes = [*[c_void_p] * 2, *[c_long] * 5, c_float, c_int]
    return library


def stream_weights(model: nn.Module, patches: Patches) -> bool:
    """Returns whether the model's linear layers now use the kernel when they get a single row."""
    if any(weight.dtype != torch.float32 for weight in model.parameters()) or not (kernels := decoding_kernels()):
        return False
    layers = [module for module in model.modules() if type(module) is nn.Linear or is_transposed_linear(module)]
    for layer in layers:
        _stream(layer, kernels, patches)
    return bool(layers)


def is_transposed_linear(module: nn.Module) -> bool:
    """transformers' linear layer in GPT-2."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def is_streamed(module: nn.Module) -> bool:
    return getattr(forward_of(module), "streams_weight", False)


def _stream(layer: nn.Module, kernels: ctypes.CDLL, patches: Patches) -> None:
    if "forward" in vars(layer) or type(layer.weight) is not nn.Parameter:  # it may compute anything
        return
    plain, weight = forward_of(layer), cast(Tensor, layer.weight).detach()
    weight = (weight.t() if is_transposed_linear(layer) else weight).contiguous()
    bias = None if layer.bias is None else cast(Tensor, layer.bias).contiguous()
    outputs, width = weight.shape

    def forward(self: nn.Module, inputs: Tensor) -> Tensor:
        if not (inputs.numel() == width == inputs.shape[-1] and inputs.dtype == torch.float32):
            return plain(self, inputs)
        inputs, result = inputs.contiguous(), inputs.new_empty((*inputs.shape[:-1], outputs))
        addresses = weight.data_ptr(), None if bias is None else bias.data_ptr(), inputs.data_ptr(), result.data_ptr()
        kernels.linear_of_row(*addresses, outputs, width, torch.get_num_threads())
        return result

    vars(forward)["streams_weight"] = True
    patches.set_forward(layer, forward)
