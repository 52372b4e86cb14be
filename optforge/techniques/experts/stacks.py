"""The two forms in which transformers stacks the experts of a layer, seen as one.

Most families' experts are called with the tokens and their routing, and describe themselves by attributes that
techniques/huggingface.py reads. Llama 4's have no such attributes. They are called with one batch of rows for each
expert, and multiply them by `torch.bmm`.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from optforge.techniques import huggingface
from optforge.techniques.huggingface import ExpertsProjection, is_experts

LAYOUTS_ATTRIBUTE = "quantized_layouts"
"""The attribute in which a module of experts has the layout of each of its quantized weights, by the weight's name."""


class Stack(NamedTuple):
    """One linear map of all the experts, with the name that its weight has in their module."""

    name: str
    projection: ExpertsProjection


def holds_experts(module: nn.Module) -> bool:
    """Returns whether the module has the stacked weights of a layer's experts, in either form."""
    return (is_experts(module) or takes_rows_by_expert(module)) and not is_quantized_elsewhere(module)


def is_quantized_elsewhere(experts: Any) -> bool:
    """Whether another library has quantized these experts. Only their own code knows their format and their scales."""
    return experts.down_proj.dtype.itemsize == 1 and "down_proj" not in getattr(experts, LAYOUTS_ATTRIBUTE, {})


def takes_rows_by_expert(module: nn.Module) -> bool:
    """Recognises gated experts of Llama 4's form. It holds also once their last dimension is quantized."""
    weights = dict(module.named_parameters(recurse=False))
    if hasattr(module, "is_transposed") or weights.keys() != {"gate_up_proj", "down_proj"}:
        return False
    up = weights["gate_up_proj"]
    down = weights["down_proj"]
    if up.ndim != 3 or down.ndim != 3 or not hasattr(module, "act_fn"):
        return False
    takes_no_routing = type(module).forward.__code__.co_argcount == 2
    return takes_no_routing and (not down.is_floating_point() or up.shape[1:] == (down.shape[2], 2 * down.shape[1]))


def stacks_of(experts: Any) -> tuple[Stack, Stack]:
    """Returns the map to the hidden features, and the map back to the model's width."""
    up_name = "gate_up_proj" if hasattr(experts, "gate_up_proj") else "up_proj"
    if is_experts(experts):
        return Stack(up_name, huggingface.experts_up(experts)), Stack("down_proj", huggingface.experts_down(experts))
    up = ExpertsProjection(experts.gate_up_proj, None, is_transposed=True)
    down = ExpertsProjection(experts.down_proj, None, is_transposed=True)
    return Stack(up_name, up), Stack("down_proj", down)


def activate(experts: Any, projected: Tensor) -> Tensor:
    """Returns the hidden features, from the output of the first map, by the family's own code."""
    if is_experts(experts):
        return huggingface.experts_activation(experts, projected)
    gate, up = projected.chunk(2, dim=-1)
    return experts.act_fn(gate) * up
