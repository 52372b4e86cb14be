"""fusion.experts: the experts of a transformers model as two grouped matmuls over the tokens, sorted by expert.

Each token is copied once for each expert that it chose, and the copies are sorted by expert. `ends` holds the row at
which each expert's group ends. No shape depends on the routing, so a block compiles as one graph.

torch has a grouped kernel, which reads `ends` on the device, only for bf16 on Hopper and B200. Anywhere else the groups
are multiplied in turn, for which the host has to know `ends`. It reads them once a layer, and that copy serves both
matmuls and their backward passes. torch's own fallback would wait for the GPU in each of the six.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optforge.errors import RecipeError
from optforge.runtime.devices import device_name, machine_of
from optforge.techniques.patches import Patches
from optforge.techniques.technique import Technique, Transformed

_TRAITS = ("has_bias", "is_transposed", "down_proj", "_apply_gate")  # that transformers gives every such module
_ALIGNMENT = 8  # of the rows, for CUDA's kernel
_READS_ON_HOST = (torch.Tag.cudagraph_unsafe,)  # so that Inductor leaves such an operator out of its CUDA graphs


def is_experts(module: nn.Module) -> bool:
    return all(hasattr(module, trait) for trait in _TRAITS) and not getattr(module, "_is_expert_parallel", False)


def group_experts(module: nn.Module, patches: Patches) -> None:
    patches.set_forward(module, lambda own, *args, **kwargs: _forward(own, *args, *kwargs.values()))


def _apply(target: Transformed) -> None:
    if not target.recipe.fusion.experts:
        return
    # Tensor parallelism has grouped its experts already. A second time would undo its sum over the ranks.
    cut_weights = {target.model.get_parameter(name) for name in target.cuts}
    for module in filter(is_experts, target.model.modules()):
        if target.recipe.cuda_graphs.is_on and target.device.type == "cuda":
            _check_capturable(module, target)
        if cut_weights.isdisjoint(module.parameters()):
            group_experts(module, target.patches)
        target.note_fusion("experts")


def _check_capturable(experts: nn.Module, target: Transformed) -> None:
    precision = target.recipe.precision
    fix = "Use cuda_graphs=none"
    if not _has_grouped_kernel(target.device):
        cause = f"torch has a grouped matmul only for Hopper and B200 GPUs, and this is a {device_name(target.device)}"
    elif not _is_aligned(experts):
        cause = f"torch's grouped matmul needs sizes that {_ALIGNMENT} divides"
    elif not precision.in_bf16:
        cause = f"torch's grouped matmul takes only bf16, and not precision={precision.name}"
        fix = "Use precision=bf16 or cuda_graphs=none"
    else:
        return
    raise RecipeError(
        f"cuda_graphs=step cannot capture the experts: {cause}. Without it, each layer waits for the GPU to read how "
        f"many tokens each expert has. {fix}."
    )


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


def _is_aligned(experts: Any) -> bool:
    sizes = (*getattr(experts, _first_name(experts)).shape[1:], *experts.down_proj.shape[1:])
    return all(size % _ALIGNMENT == 0 for size in sizes)


@torch.compiler.assume_constant_result
def _has_grouped_kernel(device: torch.device) -> bool:
    """Whether torch multiplies groups in bf16 there without reading their sizes on the host."""
    is_nvidia = torch.version.hip is None  # AMD's GPUs have capabilities with the same numbers
    return is_nvidia and machine_of(device).capability[0] in (9, 10)


def _forward(experts: Any, hidden: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
    """From (tokens, width), and each token's experts and their shares."""
    device = hidden.device
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else experts.down_proj.dtype
    experts_per_token = choices.shape[-1]

    chosen, order = choices.flatten().sort(stable=True)
    sorted_places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=device))
    ends = torch.searchsorted(chosen, torch.arange(len(experts.down_proj), device=device), right=True, out_int32=True)
    uses_kernel = dtype == torch.bfloat16 and _is_aligned(experts) and _has_grouped_kernel(device)
    if hidden.is_cuda and not uses_kernel:
        ends = _to_host(ends)

    def project(rows: Tensor, name: str, bias_share: float) -> Tensor:
        weights = getattr(experts, name).to(dtype)
        if uses_kernel:
            result = F.grouped_mm(rows.to(dtype), weights if experts.is_transposed else weights.mT, offs=ends)
        else:
            result = _in_turn(rows.to(dtype), weights, ends, experts.is_transposed)
        if not experts.has_bias:
            return result
        return result.add(_bias_of_each_row(getattr(experts, f"{name}_bias"), chosen).to(dtype), alpha=bias_share)

    first = _first_name(experts)
    inner = project(_Reorder.apply(hidden.to(dtype), order, sorted_places, experts_per_token), first, 1)
    inner = experts._apply_gate(inner) if first == "gate_up_proj" else experts.act_fn(inner)
    results = project(inner, "down_proj", getattr(experts, "bias_share", 1))
    if getattr(experts, "has_post_expert_norm", False):
        results = experts._apply_post_expert_norm(results, chosen)
    by_token = _Reorder.apply(results, sorted_places, order, 1).unflatten(0, (-1, experts_per_token))
    return (by_token * shares[..., None]).sum(1).to(hidden.dtype)


def _bias_of_each_row(biases: Tensor, chosen: Tensor) -> Tensor:
    """The backward pass adds up thousands of rows one by one, in the dtype of the gather. That has to be fp32."""
    if biases.requires_grad and biases.dtype.itemsize < 4:
        biases = biases.float()
    return biases.index_select(0, chosen)


class _Reorder(torch.autograd.Function):
    """Repeats each row `copies` times, and puts the result in `order`, of which `inverse` is the inverse permutation.

    Autograd would add the gradients of a row's copies by atomics, rounding to half precision after each. Here they are
    gathered back and summed, which rounds once and gives the same result every time.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return rows.index_select(0, order if copies == 1 else order // copies)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (inverse,) = ctx.saved_tensors
        gradient = upstream.index_select(0, inverse)
        if ctx.copies > 1:
            gradient = gradient.unflatten(0, (-1, ctx.copies)).sum(1, dtype=upstream.dtype)
        return gradient, None, None, None


@torch.library.custom_op("optforge::group_ends_to_host", mutates_args=(), tags=_READS_ON_HOST)
def _to_host(ends: Tensor) -> Tensor:
    """The one wait. As an operator of optforge's, its result is kept by selective checkpointing."""
    return ends.cpu()


def _groups(ends: Tensor) -> list[slice]:
    return [slice(start, end) for start, end in pairwise([0, *np.from_dlpack(ends).tolist()])]


def _multiply_into(result: Tensor, left: Tensor, right: Tensor) -> None:
    if result.is_cuda or result.dtype == torch.float32:
        torch.mm(left, right, out=result)
    else:  # fusion.cpu_matmul widens only the plain operator
        result.copy_(left @ right)


@torch.library.custom_op("optforge::grouped_product", mutates_args=(), tags=_READS_ON_HOST)
def _in_turn(rows: Tensor, weights: Tensor, ends: Tensor, is_transposed: bool) -> Tensor:
    """Multiplies each group of rows by its expert's weight. `ends` is on the host."""
    result = _product_like(rows, weights, ends, is_transposed)
    for group, weight in zip(_groups(ends), weights if is_transposed else weights.transpose(1, 2), strict=True):
        _multiply_into(result[group], rows[group], weight)
    return result


@torch.library.custom_op("optforge::grouped_outer_product", mutates_args=(), tags=_READS_ON_HOST)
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


_to_host.register_fake(lambda ends: torch.empty_like(ends, device="cpu"))
_in_turn.register_fake(_product_like)
_weight_gradients.register_fake(_gradients_like)
_in_turn.register_autograd(_gradients, setup_context=_keep)
