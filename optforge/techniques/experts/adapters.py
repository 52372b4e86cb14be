"""LoRA on experts, as PEFT's `target_parameters` adds it, without a full delta for each expert.

PEFT puts one wrapper around the experts' module for each weight that it adapts. On every call, a wrapper adds `B A` to
all the experts' weights, so autograd keeps a second copy of them and computes their full gradient. Here a wrapper
instead hands its two thin factors down to the experts, as the keyword `adapters`:

    wrapper of down_proj      adapters={"down_proj": ...}
    wrapper of gate_up_proj   adapters={"down_proj": ..., "gate_up_proj": ...}
    the experts               kernels/grouped_matmul.py multiplies by each pair of factors

The modules, their names and their weights stay PEFT's. For E experts and rank r, it stores A as (E * r, inputs) with
the expert first, and B as (outputs, r * E) with the expert last.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from optforge.kernels.grouped_matmul import GroupedAdapter
from optforge.techniques.experts.stacks import holds_experts, stacks_of
from optforge.techniques.huggingface import is_experts
from optforge.techniques.patches import Forward, Patches


def adapter_wrappers(model: nn.Module) -> list[Any]:
    """Returns PEFT's wrappers that adapt a stacked weight of experts. One on their biases is cheap as it is."""
    peft_layers = sys.modules.get("peft.tuners.lora.layer")
    if peft_layers is None:
        return []
    found = []
    for module in model.modules():
        if not isinstance(module, peft_layers.ParamWrapper):
            continue
        experts = module.get_base_layer()
        if holds_experts(experts) and any(stack.name == module.parameter_name for stack in stacks_of(experts)):
            found.append(module)
    return found


def pass_adapters_down(wrapper: Any, patches: Patches) -> None:
    """Makes a wrapper hand its factors to the experts, which have to be grouped."""

    def forward(module: Any, *args: Any, **kwargs: Any) -> Tensor:
        return passing_forward(module, *args, **kwargs)

    patches.set_forward(wrapper, forward)


def passing_forward(wrapper: Any, *args: Any, adapters: dict[str, Any] | None = None, **kwargs: Any) -> Tensor:
    """The forward method of a wrapper."""
    adapters = dict(adapters or {})
    active = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    if not active or wrapper.disable_adapters or wrapper.merged or kwargs.get("adapter_names"):
        # PEFT's own code adds nothing in these cases. It takes a merge back, or refuses the call.
        plain: Forward = type(wrapper).forward
        return plain(wrapper, *args, adapters=adapters, **kwargs)

    kwargs.pop("adapter_names", None)
    adapters[wrapper.parameter_name] = _joined([_factors_of(wrapper, name) for name in active])
    return wrapper.base_layer(*args, adapters=adapters, **kwargs)


def _factors_of(wrapper: Any, name: str) -> GroupedAdapter:
    """Returns views of one adapter's factors. Tensor parallelism may have sharded them, so sizes come from them."""
    weight_a = wrapper.lora_A[name].weight
    weight_b = wrapper.lora_B[name].weight
    factor_a = weight_a.unflatten(0, (wrapper.num_experts, -1))
    factor_b = weight_b.unflatten(1, (-1, wrapper.num_experts)).permute(2, 1, 0)
    scale = float(wrapper.scaling[name])
    # PEFT does not know that Llama 4's weights are transposed, so there its B meets the inputs.
    if not is_experts(wrapper.get_base_layer()):
        return GroupedAdapter(factor_b, factor_a, scale)
    return GroupedAdapter(factor_a, factor_b, scale)


def _joined(adapters: list[GroupedAdapter]) -> GroupedAdapter:
    """Several active adapters are one adapter whose rank is the sum of theirs."""
    if len(adapters) == 1:
        return adapters[0]
    down = torch.cat([adapter.down * adapter.scale for adapter in adapters], dim=1)
    up = torch.cat([adapter.up for adapter in adapters], dim=1)
    return GroupedAdapter(down, up, 1.0)
