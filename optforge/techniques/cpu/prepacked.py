"""For decoding on a CPU: keeps a copy of each linear weight in the layout that oneDNN reads fastest.

A decoding step reads every weight once for a few rows, so reading bounds its speed. oneDNN calls such a copy
*prepacked*. The model keeps its own weights too, so this doubles the memory of its linear layers.
"""

from collections.abc import Hashable
from typing import cast

import torch
from torch import Tensor, nn

from optforge.runtime import private
from optforge.techniques.cpu import onednn
from optforge.techniques.cpu.heap import use_huge_pages
from optforge.techniques.cpu.matmul import operand_key, use_prepacked_weights
from optforge.techniques.huggingface import is_transposed_linear
from optforge.techniques.patches import Patches, forward_of


def prepack_weights(model: nn.Module, rows: int, patches: Patches) -> bool:
    """Prepacks the model's linear weights for `rows` sequences at a time. Returns whether it has prepacked any."""
    if not torch.backends.mkldnn.is_available():
        return False
    if onednn.has_avx512():
        rows = max(rows, 2)  # There the layout for two rows is the faster one even for one row.

    prepacked: dict[Hashable, Tensor] = {}
    for module in model.modules():
        is_transposed = is_transposed_linear(module)
        if not is_transposed and not isinstance(module, nn.Linear):
            continue
        weight = cast(Tensor, module.weight).detach()
        if is_transposed:
            weight = weight.t()
        is_native = weight.dtype == torch.float32 or private.cpu_has_native(weight.dtype)
        values = weight if is_native else weight.float()
        copy = private.onednn_prepack(values.contiguous(), rows)
        use_huge_pages(*private.onednn_extent(copy))
        prepacked[operand_key(weight.t())] = copy  # A matmul gets the weight as (inputs, outputs).
        # A subclass may compute anything, so it finds the copy only by way of its matmul.
        if is_native and (is_transposed or type(module) is nn.Linear):
            _call_onednn_directly(module, copy, patches)
    use_prepacked_weights(prepacked, patches)
    return bool(prepacked)


def _call_onednn_directly(module: nn.Module, prepacked: Tensor, patches: Patches) -> None:
    """Skips the way through `addmm`. The weights flush the CPU's caches, so even that little Python counts."""
    plain = forward_of(module)
    bias = cast(Tensor | None, module.bias)
    dtype = prepacked.dtype

    def forward(self: nn.Module, inputs: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or inputs.dtype != dtype:
            return plain(self, inputs)
        return private.onednn_linear(inputs, prepacked, bias)

    patches.set_forward(module, forward)
