"""How a job's ranks are arranged in a mesh. The runtime, the estimator and the planner all read it.

The recipe fixes the pipeline, context and tensor dimensions. The ranks that remain are data-parallel, and `sharding`
divides them into replicas and shards. For example, 16 ranks with `tensor_parallel=2 sharding=hybrid
sharding.shard_size=4` give `Layout(pipeline=1, replicate=2, shard=4, context=1, tensor=2)`.
"""

import math
from typing import NamedTuple

from optforge.errors import RecipeError
from optforge.recipe.recipe import Recipe


class Layout(NamedTuple):
    """The sizes of the mesh's dimensions, outermost first, so that neighbouring ranks differ in `tensor`."""

    pipeline: int = 1
    replicate: int = 1
    shard: int = 1
    context: int = 1
    tensor: int = 1

    @classmethod
    def least(cls, recipe: Recipe) -> "Layout":
        """Returns the smallest layout that can run the recipe, which has one data-parallel rank."""
        return cls(pipeline=recipe.pipeline.depth, context=recipe.context_parallel, tensor=recipe.tensor_parallel)

    @classmethod
    def of(cls, recipe: Recipe, ranks: int, ranks_per_node: int | None = None) -> "Layout":
        """Returns the recipe's layout on `ranks` ranks, or refuses a number that the recipe cannot use.

        `ranks_per_node` matters only to `sharding=hybrid`. None means that all ranks are on one node.
        """
        least = cls.least(recipe)
        sharding = recipe.sharding
        data_ranks, left_over = divmod(ranks, least.ranks)
        if left_over:
            raise RecipeError(
                f"{least._as_overrides()} does not divide {ranks} rank(s). Use {least.ranks} ranks, or a multiple."
            )
        if data_ranks > 1 and not sharding.is_on:
            if least.ranks == 1:
                raise RecipeError(f"sharding=none runs on one rank, not {ranks}. Use sharding=ddp, or one rank.")
            raise RecipeError(
                f"{least._as_overrides()} uses {least.ranks} of {ranks} ranks. Add sharding=ddp, or use {least.ranks}."
            )

        if sharding.is_hybrid:
            shard = sharding.shard_size or _default_hybrid_shard_size(ranks, data_ranks, ranks_per_node)
        elif sharding.keeps_full_weights:
            shard = 1
        else:
            shard = data_ranks
        if data_ranks % shard:
            valid = ", ".join(str(size) for size in range(1, data_ranks + 1) if data_ranks % size == 0)
            raise RecipeError(f"sharding.shard_size={shard} does not divide {data_ranks} ranks. Use one of: {valid}.")
        return least._replace(replicate=data_ranks // shard, shard=shard)

    @property
    def ranks(self) -> int:
        """The world size."""
        return math.prod(self)

    @property
    def data_ranks(self) -> int:
        """The number of data-parallel ranks, each of which gets its own part of a batch."""
        return self.replicate * self.shard

    @property
    def weight_ranks(self) -> int:
        """The number of ranks that reduce a weight's gradient: the data-parallel and context-parallel ones."""
        return self.data_ranks * self.context

    @property
    def sample_ranks(self) -> int:
        """The number of model-parallel ranks, which compute each sample together within one pipeline stage."""
        return self.context * self.tensor

    def check_batch(self, batch_size: int, key: str = "batch_size") -> None:
        """Refuses a batch that the data-parallel ranks cannot split evenly. `key` is its setting, for the message."""
        data_ranks = self.data_ranks
        if batch_size % data_ranks == 0:
            return
        next_smaller = batch_size // data_ranks * data_ranks
        sizes = " or ".join(f"{key}={size}" for size in (next_smaller, next_smaller + data_ranks) if size)
        fewer_data_ranks = max(count for count in range(1, data_ranks) if batch_size % count == 0)
        fewer_ranks = fewer_data_ranks * self.ranks // data_ranks
        raise RecipeError(
            f"{key}={batch_size} cannot be split evenly over {data_ranks} ranks. Use {sizes}, or ranks={fewer_ranks}."
        )

    def _as_overrides(self) -> str:
        """Returns the dimensions that the recipe fixes, as in "pipeline.stages=2 x tensor_parallel=4"."""
        sizes = {"pipeline.stages": self.pipeline, "context_parallel": self.context, "tensor_parallel": self.tensor}
        return " x ".join(f"{key}={size}" for key, size in sizes.items() if size > 1)


def _default_hybrid_shard_size(ranks: int, data_ranks: int, ranks_per_node: int | None) -> int:
    """Shards within a node. On a single node it makes two replicas, if there are enough ranks for that."""
    if ranks_per_node and ranks_per_node < ranks:
        ranks_per_model = ranks // data_ranks
        data_ranks_per_node = math.ceil(ranks_per_node / ranks_per_model)
        return math.gcd(data_ranks_per_node, data_ranks)
    if ranks >= 4 and data_ranks % 2 == 0:
        return data_ranks // 2
    return data_ranks
