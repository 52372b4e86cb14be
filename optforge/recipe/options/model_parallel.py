"""What tensor_parallel and context_parallel cannot be combined with, and which sizes a plan tries.

These two are plain numbers in a recipe and not groups, so they have functions where a group has methods.
"""

from collections.abc import Iterator

from optforge.recipe.options.option import ParentRecipe, PlanScope

_SIZES = (2, 4, 8, 16, 32, 64)
_LONG_SEQUENCE = 16_384  # From this many tokens on, a plan tries to shard a sample over several ranks.
_FEWEST_TOKENS_PER_RANK = 2048


def model_parallel_refusals(recipe: ParentRecipe) -> Iterator[str]:
    """Yields a message for each conflict of tensor or context parallelism with the rest of `recipe`."""
    if not recipe.is_model_parallel:
        return
    key = "tensor_parallel" if recipe.tensor_parallel > 1 else "context_parallel"
    setting = f"{key}={getattr(recipe, key)}"
    if recipe.sharding.zero_stage:
        instead = "full" if recipe.sharding.gathers_weights else "grad_op"
        yield f"DeepSpeed takes every rank for a data rank, so it cannot run {setting}. Use sharding={instead}."
    if recipe.cuda_graphs.is_on:
        yield f"cuda_graphs=step cannot capture the collectives of {setting}. Use cuda_graphs=none."
    if recipe.compile_mode.is_on and not recipe.compile_mode.by_block:
        yield (
            f"{setting} shards the sequence between blocks, where nothing is compiled. Use compile_mode.scope=block."
        )
    if recipe.tensor_parallel > 1 and recipe.quantization.is_on:
        yield f"{setting} cannot shard quantized weights. Use sharding=full or context_parallel with quantization."


def model_parallel_options(
    scope: PlanScope, ranks_per_node: int, batch_size: int, tokens: float
) -> dict[str, list[int]]:
    """Returns the sizes that a plan tries, under the keys "tensor_parallel" and "context_parallel".

    `tokens` is the length of one sample. On a CPU both lists are empty, and the plan leaves the two keys alone.
    """
    if not scope.machine.cuda:
        return {"tensor_parallel": [], "context_parallel": []}
    # Data parallelism alone does not do if a sample is too long for one rank, or the ranks do not divide the batch.
    is_needed = tokens >= _LONG_SEQUENCE or batch_size % scope.ranks != 0
    tensor_sizes = [1]
    context_sizes = [1]
    for size in _SIZES:
        if scope.ranks % size:
            continue
        # Tensor-parallel ranks communicate in every layer, so they stay within a node.
        if ranks_per_node % size == 0 and (is_needed or not scope.is_survey):
            tensor_sizes.append(size)
        if is_needed and tokens >= size * _FEWEST_TOKENS_PER_RANK:
            context_sizes.append(size)
    return {"tensor_parallel": tensor_sizes, "context_parallel": context_sizes}
