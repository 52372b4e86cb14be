"""For sampling on a CPU in the middle of a training: each linear layer as one matmul on a prepacked copy.

A decoding step multiplies every weight by only a few rows. MKL then spends more time on rearranging the weight than on
the product, and a LoRA layer adds two more calls. So before each round of sampling, a layer's adapter is added into a
copy of its weight, in the layout that the matmul reads fastest:

    x W' + scale * (x A') B'   ->   x (W + scale * B A)'

The model's own weights stay as they are. Only fp32 is merged, since a half precision would round a small update away.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn

from optforge.kernels.private import has_hooks
from optforge.runtime import private
from optforge.techniques.fusions.layers.peft_layers import is_lora_linear, plain_adapter
from optforge.techniques.huggingface import is_transposed_linear
from optforge.techniques.patches import Patches

_MOST_WEIGHTS = 2**30  # The copies of a larger model would take more than 4 GiB.


def can_merge_weights(model: nn.Module, device: torch.device) -> bool:
    """Returns whether the model runs in fp32 on a CPU that has oneDNN, and is small enough to be copied."""
    if device.type != "cpu" or torch.is_autocast_enabled("cpu") or not torch.backends.mkldnn.is_available():
        return False
    weights = list(model.parameters())
    return all(weight.dtype == torch.float32 for weight in weights) and sum(map(torch.numel, weights)) <= _MOST_WEIGHTS


@contextmanager
def merged_weights(model: nn.Module, rows: int) -> Iterator[None]:
    """In this context the linear layers use copies of their present weights, laid out for `rows` sequences."""
    with Patches() as patches, torch.no_grad():
        _patch_layers_in(model, functools.partial(_use_copy, rows, patches))
        yield


def _patch_layers_in(module: nn.Module, use_copy: Callable[[nn.Module, Tensor, Tensor | None], None]) -> None:
    if is_lora_linear(module):
        adapter = plain_adapter(module)
        if adapter is not None and _is_linear(adapter.base) and not adapter.has_hooks and adapter.up.bias is None:
            weight = torch.addmm(_matrix_of(adapter.base), adapter.up.weight, adapter.down.weight, alpha=adapter.scale)
            use_copy(module, weight, adapter.base.bias)
    elif _is_linear(module) and not has_hooks(module):
        use_copy(module, _matrix_of(module), cast(Tensor | None, module.bias))
    else:
        for child in module.children():
            _patch_layers_in(child, use_copy)


def _is_linear(module: nn.Module) -> bool:
    """A subclass, such as a mixture's router, may compute anything."""
    return type(module) is nn.Linear or is_transposed_linear(module)


def _matrix_of(layer: nn.Module) -> Tensor:
    """Returns the weight as (outputs, inputs)."""
    weight = cast(Tensor, layer.weight).detach()
    return weight.t() if is_transposed_linear(layer) else weight


def _use_copy(rows: int, patches: Patches, layer: nn.Module, weight: Tensor, bias: Tensor | None) -> None:
    prepacked = private.onednn_prepack(weight.contiguous(), rows)

    def forward(_: nn.Module, inputs: Tensor) -> Tensor:
        return private.onednn_linear(inputs, prepacked, bias)

    patches.set_forward(layer, forward)
