"""The experts of a mixture under `quantization`. They hold most of its weights: 95% in Qwen3-30B-A3B.

A stack of (experts, rows, columns) is quantized as one matrix for each expert. Neither the model's own code nor PEFT's
can read that, so quantized experts always run as grouped matmuls, with their adapters, whatever `fusion` says.
"""

from types import MethodType
from typing import Any

from torch import Tensor, nn

from optforge.kernels.quantize import QuantizedLayout
from optforge.techniques.experts.adapters import adapter_wrappers, pass_adapters_down, passing_forward
from optforge.techniques.experts.grouped import group_experts, grouped_forward
from optforge.techniques.experts.stacks import LAYOUTS_ATTRIBUTE, holds_experts, stacks_of
from optforge.techniques.patches import Patches


def stacked_weights(model: nn.Module) -> dict[str, Tensor]:
    """Returns the two stacked weights of each layer's experts, by name. Their biases are not among them."""
    weights = {}
    for name, module in model.named_modules():
        if holds_experts(module):
            for stack in stacks_of(module):
                weights[f"{name}.{stack.name}".lstrip(".")] = stack.projection.weight
    return weights


def run_experts_quantized(model: nn.Module, layouts: dict[str, QuantizedLayout], patches: Patches) -> None:
    """Patches the experts that have a weight among `layouts`, and PEFT's wrappers around them."""
    layouts_by_module: dict[nn.Module, dict[str, QuantizedLayout]] = {}
    for name in stacked_weights(model):
        if name in layouts:
            module_name, _, weight_name = name.rpartition(".")
            layouts_by_module.setdefault(model.get_submodule(module_name), {})[weight_name] = layouts[name]

    all_wrappers = adapter_wrappers(model)
    for experts, own_layouts in layouts_by_module.items():
        wrappers = [wrapper for wrapper in all_wrappers if wrapper.get_base_layer() is experts]
        setattr(experts, LAYOUTS_ATTRIBUTE, getattr(experts, LAYOUTS_ATTRIBUTE, {}) | own_layouts)
        patches.callback(_stay_quantized, experts, wrappers)
        group_experts(experts, patches)
        for wrapper in wrappers:
            pass_adapters_down(wrapper, patches)


def _stay_quantized(experts: nn.Module, wrappers: list[Any]) -> None:
    """Keeps the experts working after the run has closed. They are not decoded then, since that may not fit."""
    if all(stack.projection.weight.is_floating_point() for stack in stacks_of(experts)):
        delattr(experts, LAYOUTS_ATTRIBUTE)
        return
    experts.forward = MethodType(grouped_forward, experts)
    for wrapper in wrappers:
        wrapper.forward = MethodType(passing_forward, wrapper)
