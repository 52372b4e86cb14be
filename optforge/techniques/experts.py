"""fusion.experts: the experts of a transformers model run as two grouped matmuls over tokens sorted by expert.

A loop over the experts has to find each one's tokens, which waits for the GPU and gives shapes that change at every
step. Here each token is copied once for each expert that it chose, and the copies are sorted by expert. With three
tokens that each choose two of three experts:

    choices             [[2, 0], [0, 1], [2, 1]]
    token of each row   [0, 1, 1, 2, 0, 2]
    expert_of_row       [0, 0, 1, 1, 2, 2]
    ends                [2, 4, 6]

No shape depends on the routing, so a block compiles as one graph. kernels/grouped_matmul.py has the matmuls.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optforge.errors import RecipeError
from optforge.kernels.grouped_matmul import ALIGNMENT, ends_to_host, grouped_product, has_grouped_kernel
from optforge.runtime.devices import device_name
from optforge.techniques import huggingface
from optforge.techniques.autocast import matmul_dtype
from optforge.techniques.huggingface import ExpertsProjection, experts_down, experts_up, is_experts
from optforge.techniques.patches import Patches
from optforge.techniques.technique import Technique, Transformed


def _apply(target: Transformed) -> None:
    if not target.recipe.fusion.experts:
        return
    sharded_weights = {target.model.get_parameter(name) for name in target.shard_specs}
    for module in target.model.modules():
        if not is_experts(module):
            continue
        if target.recipe.cuda_graphs.is_on and target.device.type == "cuda":
            _check_capturable(module, target)
        # Tensor parallelism has grouped the experts that it shards. A second time would undo its sum over the ranks.
        if sharded_weights.isdisjoint(module.parameters()):
            group_experts(module, target.patches)
        target.note_fusion("experts")


EXPERTS = Technique("fusion", _apply)


def group_experts(module: nn.Module, patches: Patches) -> None:
    """Makes one module of experts run as grouped matmuls."""

    def forward(experts: nn.Module, *args: Tensor, **kwargs: Tensor) -> Tensor:
        # Families give the three arguments different names, so they are taken by their order.
        return _grouped_forward(experts, *args, *kwargs.values())

    patches.set_forward(module, forward)


def _check_capturable(experts: nn.Module, target: Transformed) -> None:
    """Refuses experts that cannot use torch's grouped kernel, since any other way waits for the GPU."""
    precision = target.recipe.precision
    fix = "Use cuda_graphs=none"
    if not has_grouped_kernel(target.device):
        cause = f"torch has a grouped matmul only for Hopper and B200 GPUs, and this is a {device_name(target.device)}"
    elif not _is_aligned(experts_up(experts), experts_down(experts)):
        cause = f"torch's grouped matmul needs sizes that {ALIGNMENT} divides"
    elif not precision.in_bf16:
        cause = f"torch's grouped matmul takes only bf16, and not precision={precision.name}"
        fix = "Use precision=bf16 or cuda_graphs=none"
    else:
        return
    raise RecipeError(
        f"cuda_graphs=step cannot capture the experts: {cause}. Without it, each layer waits for the GPU to read how "
        f"many tokens each expert has. {fix}."
    )


def _is_aligned(up: ExpertsProjection, down: ExpertsProjection) -> bool:
    sizes = (*up.weight.shape[1:], *down.weight.shape[1:])
    return all(size % ALIGNMENT == 0 for size in sizes)


class HiddenFeatures(NamedTuple):
    """Where one weight of the experts has their hidden features, which tensor parallelism shards."""

    weight: Tensor
    dim: int
    parts: int  # It is 2 if the gate's features come first along `dim` and the others follow, and otherwise 1.


def hidden_features(module: nn.Module, name: str) -> list[HiddenFeatures]:
    """Returns each weight of the experts that has their hidden features. `name` is the module's, for the refusal."""
    if not is_experts(module):
        raise RecipeError(f"tensor_plan: {name} is not the experts of a transformers model. Give it another style.")
    up = experts_up(module)
    down = experts_down(module)
    parts = 2 if huggingface.has_concatenated_gate(module) else 1
    outputs_dim, inputs_dim = (2, 1) if up.is_transposed else (1, 2)
    found = [HiddenFeatures(up.weight, outputs_dim, parts), HiddenFeatures(down.weight, inputs_dim, 1)]
    if up.bias is not None:
        found.append(HiddenFeatures(up.bias, 1, parts))
    return found


def _grouped_forward(experts: nn.Module, hidden: Tensor, choices: Tensor, router_weights: Tensor) -> Tensor:
    """Returns the weighted sum of each token's experts.

    Args:
        experts: The module that holds them.
        hidden: The tokens, as (tokens, width).
        choices: The experts that each token chose, as (tokens, experts per token).
        router_weights: The share of each of those in the sum, in the same shape.
    """
    device = hidden.device
    up = experts_up(experts)
    down = experts_down(experts)
    dtype = matmul_dtype(device.type, down.weight.dtype)
    experts_per_token = choices.shape[-1]

    # Sort the tokens' copies by expert.
    expert_of_row, order = choices.flatten().sort(stable=True)
    inverse_order = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=device))
    ends = torch.searchsorted(expert_of_row, torch.arange(len(down.weight), device=device), right=True, out_int32=True)
    uses_kernel = dtype == torch.bfloat16 and _is_aligned(up, down) and has_grouped_kernel(device)
    if hidden.is_cuda and not uses_kernel:
        ends = ends_to_host(ends)

    def project(rows: Tensor, projection: ExpertsProjection, bias_share: float) -> Tensor:
        weights = projection.weight.to(dtype)
        if uses_kernel:
            result = F.grouped_mm(rows.to(dtype), weights if projection.is_transposed else weights.mT, offs=ends)
        else:
            result = grouped_product(rows.to(dtype), weights, ends, projection.is_transposed)
        if projection.bias is None:
            return result
        return result.add(_bias_of_each_row(projection.bias, expert_of_row).to(dtype), alpha=bias_share)

    # Run each expert's MLP on its rows.
    inner = _Reorder.apply(hidden.to(dtype), order, inverse_order, experts_per_token)
    inner = project(inner, up, bias_share=1)
    inner = huggingface.experts_activation(experts, inner)
    # Tensor-parallel ranks sum their results, so each adds only its share of the last bias.
    results = project(inner, down, bias_share=getattr(experts, "bias_share", 1))
    results = huggingface.experts_output_norm(experts, results, expert_of_row)

    # Put the rows back in the tokens' order, and sum each token's.
    by_token = _Reorder.apply(results, inverse_order, order, 1).unflatten(0, (-1, experts_per_token))
    return (by_token * router_weights[..., None]).sum(1).to(hidden.dtype)


def _bias_of_each_row(biases: Tensor, expert_of_row: Tensor) -> Tensor:
    # The backward pass of this gather adds up thousands of rows one by one in the gather's dtype, so that must be fp32.
    if biases.requires_grad and biases.dtype.itemsize < 4:
        biases = biases.float()
    return biases.index_select(0, expert_of_row)


class _Reorder(torch.autograd.Function):
    """Repeats each row `copies` times, and puts the result in `order`, of which `inverse` is the inverse permutation.

    Autograd would add the gradients of a row's copies by atomics, rounding to half precision after each. Here they are
    gathered back and summed, which rounds once and gives the same result every time.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        source_rows = order if copies == 1 else order // copies
        return rows.index_select(0, source_rows)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (inverse,) = ctx.saved_tensors
        gradient = upstream.index_select(0, inverse)
        if ctx.copies > 1:
            gradient = gradient.unflatten(0, (-1, ctx.copies)).sum(1, dtype=upstream.dtype)
        return gradient, None, None, None
