"""Makes a model's linear layers use the decoding kernel of kernels/cpu/ when they get a single row."""

import ctypes
from typing import cast

import torch
from torch import Tensor, nn

from optforge.kernels.cpu.decoding import decoding_kernels
from optforge.techniques.huggingface import is_transposed_linear
from optforge.techniques.patches import Patches, forward_of


def stream_weights(model: nn.Module, patches: Patches) -> bool:
    """Patches the linear layers of an fp32 model, if the kernel can be built. Returns whether they use it."""
    if any(weight.dtype != torch.float32 for weight in model.parameters()):
        return False
    kernels = decoding_kernels()
    if kernels is None:
        return False
    layers = [module for module in model.modules() if type(module) is nn.Linear or is_transposed_linear(module)]
    for layer in layers:
        # A layer that is patched already, or whose weight is a special tensor, may compute anything.
        if "forward" not in vars(layer) and type(layer.weight) is nn.Parameter:
            _stream(layer, kernels, patches)
    return bool(layers)


def is_streamed(module: nn.Module) -> bool:
    """Whether `stream_weights` has patched this layer, which shows that it is a plain fp32 linear layer."""
    return getattr(forward_of(module), "streams_weight", False)


def _stream(layer: nn.Module, kernels: ctypes.CDLL, patches: Patches) -> None:
    plain = forward_of(layer)
    weight = cast(Tensor, layer.weight).detach()
    if is_transposed_linear(layer):
        weight = weight.t()
    weight = weight.contiguous()
    bias = None if layer.bias is None else cast(Tensor, layer.bias).contiguous()
    outputs, width = weight.shape

    def forward(self: nn.Module, inputs: Tensor) -> Tensor:
        is_one_row = inputs.numel() == width == inputs.shape[-1]
        if not is_one_row or inputs.dtype != torch.float32:
            return plain(self, inputs)
        row = inputs.contiguous()
        result = row.new_empty((*row.shape[:-1], outputs))
        bias_address = None if bias is None else bias.data_ptr()
        kernels.linear_of_row(
            weight.data_ptr(), bias_address, row.data_ptr(), result.data_ptr(), outputs, width, torch.get_num_threads()
        )
        return result

    vars(forward)["streams_weight"] = True
    patches.set_forward(layer, forward)
