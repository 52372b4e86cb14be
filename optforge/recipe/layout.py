"""How a job's ranks are arranged. The runtime, the estimator and the planner all read it."""

import math
from typing import NamedTuple

from optforge.errors import RecipeError
from optforge.recipe.recipe import Recipe


class Layout(NamedTuple):
    """The sizes of the mesh's dimensions, outermost first: neighbouring ranks differ in the last."""

    pipeline: int = 1
    replicate: int = 1
    shard: int = 1
    context: int = 1
    tensor: int = 1

    @classmethod
    def least(cls, recipe: Recipe) -> "Layout":
        """The ranks that share each sample. `sharding` acts on copies of them."""
        return cls(pipeline=recipe.pipeline.depth, context=recipe.context_parallel, tensor=recipe.tensor_parallel)

    @classmethod
    def of(cls, recipe: Recipe, ranks: int, ranks_per_node: int | None = None) -> "Layout":
        """Refuses a number of ranks that the recipe cannot use."""
        least, sharding = cls.least(recipe), recipe.sharding
        each, (data_ranks, left_over) = least.ranks, divmod(ranks, least.ranks)
        if left_over:
            raise RecipeError(f"{least._keys()} does not divide {ranks} rank(s). Use {each} ranks, or a multiple.")
        if not sharding.is_on and ranks > each > 1:
            raise RecipeError(f"{least._keys()} uses {each} of {ranks} ranks. Add sharding=ddp, or use {each}.")
        if not sharding.is_on and ranks > each:
            raise RecipeError(f"sharding=none runs on one rank, not {ranks}. Use sharding=ddp, or one rank.")
        shard = 1 if sharding.keeps_full_weights else data_ranks
        if sharding.is_hybrid:  # over a node's ranks, or over half of them if there is one node
            on_one_node = data_ranks // 2 if ranks >= 4 and data_ranks % 2 == 0 else data_ranks
            on_several = ranks_per_node if ranks_per_node and ranks_per_node < ranks else None
            shard = sharding.shard_size or (math.gcd(-(-on_several // each), data_ranks) if on_several else on_one_node)
        if data_ranks % shard:
            valid = ", ".join(str(n) for n in range(1, data_ranks + 1) if data_ranks % n == 0)
            raise RecipeError(f"sharding.shard_size={shard} does not divide {data_ranks} ranks. Use one of: {valid}.")
        return least._replace(replicate=data_ranks // shard, shard=shard)

    @property
    def ranks(self) -> int:
        return math.prod(self)

    @property
    def data_ranks(self) -> int:
        """Those that share out a batch."""
        return self.replicate * self.shard

    @property
    def weight_ranks(self) -> int:
        """Those that average a weight's gradient."""
        return self.data_ranks * self.context

    @property
    def sample_ranks(self) -> int:
        """Those of one stage that compute each sample together."""
        return self.context * self.tensor

    def _keys(self) -> str:
        sizes = {"pipeline.stages": self.pipeline, "context_parallel": self.context, "tensor_parallel": self.tensor}
        return " x ".join(f"{key}={size}" for key, size in sizes.items() if size > 1)

    def check_batch(self, batch_size: int, key: str = "batch_size") -> None:
        ranks = self.data_ranks
        if batch_size % ranks:
            below = batch_size // ranks * ranks
            sizes = " or ".join(f"{key}={n}" for n in (below, below + ranks) if n)
            fewer = max(n for n in range(1, ranks) if batch_size % n == 0) * self.ranks // ranks
            raise RecipeError(
                f"{key}={batch_size} cannot be split evenly over {ranks} ranks. Use {sizes}, or ranks={fewer}."
            )
