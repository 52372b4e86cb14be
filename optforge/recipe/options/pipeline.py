"""The pipeline group, and the arithmetic of its schedules.

A pipeline splits a model's layers into chunks, and gives each stage (a rank) one or more of them. With `stages=2` and
`chunks=2` the model is split into four, and each of the two ranks holds two chunks.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

from optforge.recipe.options.option import Fact, Machine, Option, ParentRecipe, PlanScope
from optforge.recipe.schema import Count, Positive

_MOST_STAGES_PLANNED = 16


@dataclass(frozen=True)
class Pipeline(Option):
    """Pipeline parallelism.

    Attributes:
        name: The schedule, or `none`.
        stages: The number of ranks along the pipeline.
        chunks: The number of chunks of the model on each rank. None becomes 2 for `interleaved`, and 1 for the others.
        split_points: The module that begins each chunk but the first. If it is empty, the chunks are balanced.
        memory_limit_mb: The memory that the balancing keeps each stage under.
        max_in_flight: For `gpipe`, the most micro-batches whose activations are kept at once.
        send_dtype: `bf16` halves the bytes that are sent between stages.
    """

    name: Literal["none", "gpipe", "1f1b", "interleaved", "zero_bubble"] = "none"
    stages: Count = 2
    chunks: Count | None = None
    split_points: tuple[str, ...] = ()
    memory_limit_mb: Positive | None = None
    max_in_flight: Count | None = None
    send_dtype: Literal["bf16"] | None = None

    is_traced = False

    # The schedule runs all forward passes of a wave of micro-batches, and then all backward passes.
    in_waves = Fact("gpipe")
    interleaves = Fact("interleaved")
    # The backward pass computes the inputs' gradients first, and the weights' gradients later.
    splits_backward = Fact("zero_bubble")
    # A rank may hold more than one chunk.
    takes_chunks = Fact("interleaved", "zero_bubble")

    def __post_init__(self) -> None:
        if self.chunks is None:
            object.__setattr__(self, "chunks", 2 if self.interleaves else 1)

    @property
    def depth(self) -> int:
        """The number of stages, or 1 with no pipeline."""
        return self.stages if self.is_on else 1

    @property
    def all_chunks(self) -> int:
        """The number of chunks on all stages together."""
        return self.stages * (self.chunks or 1)

    def padded_count(self, count: int) -> int:
        """Returns the fewest micro-batches, `count` or more, that the schedule can run."""
        if not self.in_waves:
            count = max(count, self.stages)
        if self.takes_chunks:
            # torch runs these schedules in `count // stages` rounds, which have to be of equal size.
            while count % (count // self.stages):
                count += 1
        return count

    def in_flight(self, chunk: int, micro_batches: int) -> int:
        """Returns the most micro-batches whose activations the chunk with this index keeps at once."""
        if self.name == "gpipe":
            limit = self.max_in_flight or micro_batches
        elif self.name == "1f1b":
            limit = self.stages - chunk
        elif self.name == "interleaved":
            limit = 2 * self.stages - 1
        else:
            limit = self.stages
        return min(micro_batches, limit)

    def ideal_bubble(self, micro_batches: int) -> float:
        """Returns the share of a step in which a stage is idle, in the ideal case.

        That case has equal stages, sends that cost nothing, and a backward pass that takes twice as long as the
        forward. Four stages and 12 micro-batches under 1f1b give 3 / (12 + 3).
        """
        waves = math.ceil(micro_batches / (self.max_in_flight or micro_batches))
        # Both times are in units of one chunk's forward and backward pass of one micro-batch.
        busy = micro_batches * (self.chunks or 1)
        idle: float = waves * (self.stages - 1)
        if self.splits_backward:
            idle /= 3
        return idle / (busy + idle)

    def refusals(self, recipe: ParentRecipe) -> Iterator[str]:
        if not self.is_on:
            return
        setting = f"pipeline={self.name}"
        if self.stages < 2:
            yield "A pipeline has two or more stages. Use pipeline.stages=2 or pipeline=none."
        if recipe.sharding.name not in ("none", "ddp", "grad_op", "full"):
            yield (
                "A pipeline's stages can be replicated or sharded over the remaining ranks, but not with "
                f"sharding={recipe.sharding.name}. Use sharding=ddp, grad_op or full."
            )
        if recipe.sharding.sent_share < 1:
            yield "A pipeline reduces its gradients without torch's hooks. Use sharding.compression=none."
        if recipe.cuda_graphs.is_on:
            yield "cuda_graphs=step cannot capture the sends between a pipeline's stages. Use cuda_graphs=none."
        if recipe.compile_mode.is_on and not recipe.compile_mode.by_block:
            yield "No rank of a pipeline runs the whole model. Use compile_mode.scope=block."
        if not self.takes_chunks and self.chunks != 1:
            yield f"{setting} holds one chunk on each rank. Use pipeline=interleaved, or pipeline.chunks=1."
        if self.interleaves and self.chunks == 1:
            yield f"{setting} with one chunk has nothing to interleave. Use pipeline.chunks=2, or pipeline=1f1b."
        if self.max_in_flight and not self.in_waves:
            yield f"pipeline.max_in_flight caps pipeline=gpipe; {setting} has its own limit. Drop it."
        if self.split_points and len(self.split_points) != self.all_chunks - 1:
            yield (
                f"pipeline.split_points has to cut the model into {self.all_chunks} pieces, "
                "so it names one module fewer."
            )

    @classmethod
    def plan_options(cls, scope: PlanScope) -> list[Self]:
        """Leaves out gpipe, which is never faster or smaller than 1f1b."""
        options = [cls()]
        if scope.keeps_split:
            return options  # A pipeline splits the batch into micro-batches.
        for stages in range(2, _MOST_STAGES_PLANNED + 1):
            if scope.ranks % stages:
                continue
            options.append(cls("1f1b", stages))
            if not scope.is_survey:
                options += [cls("interleaved", stages), cls("zero_bubble", stages)]
        return options

    def unchecked(self, recipe: ParentRecipe, machine: Machine, ranks: int) -> Iterator[str]:
        if machine.cuda and (self.in_waves or self.splits_backward):
            yield f"pipeline={self.name} on GPUs"
