"""Gives a quantized Llama 4 the layout of an unquantized one.

Quantizers know only linear layers, so they store each of its experts as three of those. transformers has no conversion
for that. It builds other modules for such files, which an export without quantization could not be loaded into.

    quantized     experts.0.gate_proj.weight, experts.0.up_proj.weight, ...   each (inner, width)
    unquantized   experts.gate_up_proj                                        (experts, width, 2 * inner)
"""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from optforge.errors import RecipeError
from optforge.parallel.stored_weights import Stored

_LAYERS_OF_STACK = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def with_stacked_experts(tensors: Mapping[str, Stored], expert_count: int) -> dict[str, Stored]:
    """Returns the tensors of the files, with two stacks in place of the linear layers of each block's experts."""
    stacked = dict(tensors)
    marker = ".0.down_proj.weight"
    modules = [key.removesuffix(marker) for key in tensors if key.endswith(f".experts{marker}")]
    for module in modules:
        for stack, layers in _LAYERS_OF_STACK.items():
            experts = []
            for expert in range(expert_count):
                experts.append([_take(stacked, f"{module}.{expert}.{layer}.weight") for layer in layers])
            first = experts[0][0]
            outputs, inputs = first.shape
            shape = (expert_count, inputs, len(layers) * outputs)
            stacked[f"{module}.{stack}"] = Stored(shape, first.dtype, functools.partial(_read_stack, experts, shape))
    return stacked


def _take(tensors: dict[str, Stored], key: str) -> Stored:
    if key not in tensors or tensors[key].is_quantized:
        raise RecipeError(f"The files lack {key}, or its scales. Download the model again.")
    return tensors.pop(key)


def _read_stack(experts: list[list[Stored]], shape: tuple[int, int, int]) -> Tensor:
    stack = torch.empty(shape, dtype=experts[0][0].dtype)
    for expert, layers in enumerate(experts):
        stack[expert] = torch.cat([layer.read() for layer in layers]).T
    return stack
