"""fusion.experts: the experts of a transformers model as two grouped matmuls over the tokens, sorted by expert.

No shape depends on the routing, so nothing waits for it and a block compiles as one graph.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optforge.errors import RecipeError
from optforge.techniques.patches import Patches
from optforge.techniques.technique import Technique, Transformed

_TRAITS = ("has_bias", "is_transposed", "down_proj", "_apply_gate")  # that transformers gives every such module
_ALIGNMENT = 8  # of the rows, for CUDA's kernel


def is_experts(module: nn.Module) -> bool:
    return all(hasattr(module, trait) for trait in _TRAITS) and not getattr(module, "_is_expert_parallel", False)


def group_experts(module: nn.Module, patches: Patches) -> None:
    patches.set_forward(module, lambda own, *args, **kwargs: _forward(own, *args, *kwargs.values()))


def _apply(target: Transformed) -> None:
    for module in filter(is_experts, target.model.modules()) if target.recipe.fusion.experts else ():
        group_experts(module, target.patches)
        target.note_fusion("experts")


EXPERTS = Technique("fusion", _apply)


def hidden_features(module: Any, name: str) -> list[tuple[Tensor, int, int]]:
    """Each weight that has the experts' hidden features, their dimension, and how often it has them in a row."""
    if not is_experts(module):
        raise RecipeError(f"tensor_plan: {name} is not the experts of a transformers model. Give it another style.")
    first, gated = _first_name(module), getattr(module, "has_gate", True)
    parts = 2 if gated and getattr(module, "is_concatenated", not module.is_transposed) else 1
    found = [(getattr(module, first), 1 + module.is_transposed, parts), (module.down_proj, 2 - module.is_transposed, 1)]
    return found + ([(getattr(module, f"{first}_bias"), 1, parts)] if module.has_bias else [])


def _first_name(experts: Any) -> str:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj"


def _forward(experts: Any, hidden: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
    """From (tokens, width), and each token's experts and their shares."""
    kind, first, each = hidden.device.type, _first_name(experts), choices.shape[-1]
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else experts.down_proj.dtype
    chosen, order = choices.flatten().sort(stable=True)
    numbers = torch.arange(len(experts.down_proj), device=hidden.device)
    ends = torch.searchsorted(chosen, numbers, right=True, out_int32=True)

    def project(rows: Tensor, name: str, bias_share: float) -> Tensor:
        result = _product(rows.to(dtype), getattr(experts, name).to(dtype), ends, experts.is_transposed)
        if not experts.has_bias:
            return result
        return result.add(getattr(experts, f"{name}_bias").index_select(0, chosen).to(dtype), alpha=bias_share)

    inner = project(hidden.to(dtype).index_select(0, order // each), first, 1)
    inner = experts._apply_gate(inner) if first == "gate_up_proj" else experts.act_fn(inner)
    results = project(inner, "down_proj", getattr(experts, "bias_share", 1))
    if getattr(experts, "has_post_expert_norm", False):
        results = experts._apply_post_expert_norm(results, chosen)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return (results.index_select(0, places).unflatten(0, (-1, each)) * shares[..., None]).sum(1).to(hidden.dtype)


def _product(rows: Tensor, weights: Tensor, ends: Tensor, is_transposed: bool) -> Tensor:
    is_aligned = not (weights.shape[1] % _ALIGNMENT or weights.shape[2] % _ALIGNMENT)
    if rows.is_cuda and rows.dtype == torch.bfloat16 and is_aligned:
        return F.grouped_mm(rows, weights if is_transposed else weights.transpose(1, 2), offs=ends)
    return _in_turn(rows, weights, ends, is_transposed)


def _groups(ends: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in pairwise([0, *np.from_dlpack(ends.cpu()).tolist()])]


def _multiply_into(result: Tensor, left: Tensor, right: Tensor) -> None:
    if result.dtype == torch.float32:
        torch.mm(left, right, out=result)
    else:  # fusion.cpu_matmul widens only the plain operator
        result.copy_(left @ right)


@torch.library.custom_op("optforge::grouped_product", mutates_args=())
def _in_turn(rows: Tensor, weights: Tensor, ends: Tensor, is_transposed: bool) -> Tensor:
    """torch's operator compiles only in bf16, and takes only aligned sizes."""
    result = _product_like(rows, weights, ends, is_transposed)
    for group, weight in zip(_groups(ends), weights if is_transposed else weights.transpose(1, 2), strict=True):
        _multiply_into(result[group], rows[group], weight)
    return result


@torch.library.custom_op("optforge::grouped_outer_product", mutates_args=())
def _weight_gradients(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    result = _gradients_like(left, right, ends)
    for group, part in zip(_groups(ends), result, strict=True):
        _multiply_into(part, left[group].t(), right[group])
    return result


def _product_like(rows: Tensor, weights: Tensor, ends: Tensor, is_transposed: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], weights.shape[2 if is_transposed else 1])


def _gradients_like(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weights, ends, ctx.is_transposed = inputs
    ctx.save_for_backward(rows if weights.requires_grad else None, weights, ends)


def _gradients(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    rows, weights, ends = ctx.saved_tensors
    d_rows = _in_turn(upstream, weights, ends, not ctx.is_transposed) if ctx.needs_input_grad[0] else None
    operands = (rows, upstream) if ctx.is_transposed else (upstream, rows)
    return d_rows, None if rows is None else _weight_gradients(*operands, ends), None, None


_in_turn.register_fake(_product_like)
_weight_gradients.register_fake(_gradients_like)
_in_turn.register_autograd(_gradients, setup_context=_keep)
