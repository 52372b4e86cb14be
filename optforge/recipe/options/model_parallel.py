"""What tensor_parallel and context_parallel cannot be combined with, and which sizes a plan tries."""

from collections.abc import Iterator
from typing import Any

from optforge.recipe.options.option import PlanScope

_LONG, _SHORTEST_PART = 16_384, 2048  # tokens


def model_parallel_refusals(recipe: Any) -> Iterator[str]:
    if not recipe.is_model_parallel:
        return
    key = "tensor_parallel" if recipe.tensor_parallel > 1 else "context_parallel"
    own = f"{key}={getattr(recipe, key)}"
    if recipe.sharding.zero_stage:
        instead = "full" if recipe.sharding.gathers_weights else "grad_op"
        yield f"DeepSpeed takes every rank for a data rank, so it cannot run {own}. Use sharding={instead}."
    if recipe.cuda_graphs.is_on:
        yield f"cuda_graphs=step cannot capture the collectives of {own}. Use cuda_graphs=none."
    if recipe.compile_mode.is_on and not recipe.compile_mode.by_block:
        yield f"{own} cuts the sequence between the blocks, where nothing is compiled. Use compile_mode.scope=block."
    if recipe.tensor_parallel > 1 and recipe.quantization.is_on:
        yield f"{own} cannot cut packed weights. Use sharding=full or context_parallel with quantization."


def model_parallel_options(
    scope: PlanScope, ranks_per_node: int, batch_size: int, tokens: float
) -> dict[str, list[int]]:
    """Tensor ranks talk in every layer, so they stay within a machine."""
    sizes = [n for n in (1, 2, 4, 8, 16, 32, 64) if scope.ranks % n == 0] if scope.machine.cuda else []
    is_wanted = tokens >= _LONG or batch_size % scope.ranks
    return {
        "tensor_parallel": [
            n for n in sizes if ranks_per_node % n == 0 and (n == 1 or is_wanted or not scope.is_survey)
        ],
        "context_parallel": [n for n in sizes if n == 1 or (is_wanted and tokens >= n * _SHORTEST_PART)],
    }
