"""Makes a model's linear layers use the decoding kernel of kernels/cpu/ when they get a single row."""

import ctypes
from typing import cast

import torch
from torch import Tensor, nn

from optforge.kernels.cpu.decoding import decoding_kernels
from optforge.techniques.huggingface import is_transposed_linear
from optforge.techniques.patches import Patches, forward_of


def stream_weights(model: nn.Module, patches: Patches) -> bool:
    """Returns whether the model's linear layers now use the kernel when they get a single row."""
    if any(weight.dtype != torch.float32 for weight in model.parameters()) or not (kernels := decoding_kernels()):
        return False
    layers = [module for module in model.modules() if type(module) is nn.Linear or is_transposed_linear(module)]
    for layer in layers:
        _stream(layer, kernels, patches)
    return bool(layers)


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
