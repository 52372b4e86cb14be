"""Finds the weights of a mixture's experts that tensor parallelism shards.

Each expert is an MLP, and is sharded as a dense one is: along its hidden features F. For E experts, a width H, and
LoRA adapters of rank r on T tensor ranks:

                          a rank holds      of its adapter, a rank holds
    gate and up           (E, 2F/T, H)      all of A (E*r, H), and the rows (2F/T, E*r) of B
    down                  (E, H, F/T)       the columns (E*r, F/T) of A, and all of B (H, E*r)

So a rank's adapter changes just the part of the weight that the rank holds. Some families store each expert's matrix
transposed, and some interleave the gate's features with the others, which then need no sharding part by part.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from optforge.errors import RecipeError
from optforge.techniques.experts.stacks import holds_experts
from optforge.techniques.huggingface import experts_down, experts_up, has_concatenated_gate, is_experts


class HiddenFeatures(NamedTuple):
    """Where one weight has the experts' hidden features."""

    weight: Tensor
    dim: int
    parts: int  # It is 2 if the gate's features come first along `dim` and the others follow, and otherwise 1.


def without_adapters(module: nn.Module) -> nn.Module:
    """Returns the module inside PEFT's wrappers. PEFT nests one wrapper for each weight that it adapts."""
    while hasattr(module, "base_layer"):
        module = module.get_submodule("base_layer")
    return module


def hidden_features(module: nn.Module, name: str) -> list[HiddenFeatures]:
    """Returns each weight that has the experts' hidden features, with those of their adapters.

    Args:
        module: The experts, or the outermost of PEFT's wrappers around them.
        name: The module's name, for the refusal.
    """
    experts = without_adapters(module)
    if not holds_experts(experts):
        raise RecipeError(f"tensor_plan: {name} is not the experts of a transformers model. Give it another style.")
    of_base = _in_base_weights(experts)

    of_adapters = []
    wrapper: Any = module
    while wrapper is not experts:
        for features in of_base:
            if features.weight is wrapper.get_param():
                of_adapters += _in_adapters(wrapper, features, getattr(experts, "is_transposed", False))
        wrapper = wrapper.base_layer
    return of_base + of_adapters


def _in_base_weights(experts: Any) -> list[HiddenFeatures]:
    if not is_experts(experts):
        return [HiddenFeatures(experts.gate_up_proj, 2, parts=2), HiddenFeatures(experts.down_proj, 1, parts=1)]
    up = experts_up(experts)
    down = experts_down(experts)
    parts = 2 if has_concatenated_gate(experts) else 1
    outputs_dim, inputs_dim = (2, 1) if up.is_transposed else (1, 2)
    found = [HiddenFeatures(up.weight, outputs_dim, parts), HiddenFeatures(down.weight, inputs_dim, 1)]
    if up.bias is not None:
        found.append(HiddenFeatures(up.bias, 1, parts))
    return found


def _in_adapters(wrapper: Any, base: HiddenFeatures, is_transposed: bool) -> list[HiddenFeatures]:
    """Returns the factor of each adapter that has the hidden features. PEFT reads the layout from `is_transposed`."""
    dim_of_rows_of_b = 2 if is_transposed else 1
    if base.dim == dim_of_rows_of_b:
        return [HiddenFeatures(layer.weight, 0, base.parts) for layer in wrapper.lora_B.values()]
    return [HiddenFeatures(layer.weight, 1, base.parts) for layer in wrapper.lora_A.values()]
