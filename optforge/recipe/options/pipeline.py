"""The pipeline group, and the arithmetic of its schedules."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

from optforge.recipe.options.option import Fact, Machine, Option, PlanScope
from optforge.recipe.schema import Count, Positive


@dataclass(frozen=True)
class Pipeline(Option):
    name: Literal["none", "gpipe", "1f1b", "interleaved", "zero_bubble"] = "none"
    stages: Count = 2
    chunks: Count | None = None  # unset is 2 for interleaved, and else 1
    split_points: tuple[str, ...] = ()
    memory_limit_mb: Positive | None = None
    max_in_flight: Count | None = None
    send_dtype: Literal["bf16"] | None = None

    is_traced = False
    in_waves = Fact("gpipe")  # all forward passes, and then all backward passes
    interleaves = Fact("interleaved")
    splits_backward = Fact("zero_bubble")  # into the inputs' gradients and, later, the weights'
    takes_chunks = Fact("interleaved", "zero_bubble")  # more than one on each rank

    def __post_init__(self) -> None:
        if self.chunks is None:
            object.__setattr__(self, "chunks", 2 if self.interleaves else 1)

    @property
    def depth(self) -> int:
        """The stages, or 1 with no pipeline."""
        return self.stages if self.is_on else 1

    @property
    def all_chunks(self) -> int:
        return self.stages * (self.chunks or 1)

    pieces = all_chunks  # its released name

    def padded_count(self, count: int) -> int:
        """The fewest micro-batches, `count` or more, that the schedule can run."""
        count = count if self.in_waves else max(count, self.stages)
        while self.takes_chunks and count % (count // self.stages):
            count += 1
        return count

    def in_flight(self, chunk: int, micro_batches: int) -> int:
        """The most micro-batches whose activations a chunk keeps at once."""
        limits = {"gpipe": self.max_in_flight or micro_batches, "1f1b": self.stages - chunk}
        return min(micro_batches, limits.get(self.name, 2 * self.stages - 1 if self.interleaves else self.stages))

    def ideal_bubble(self, micro_batches: int) -> float:
        """The idle share with equal stages, free sends, and a backward pass of twice the forward."""
        waves = -(-micro_batches // (self.max_in_flight or micro_batches))
        idle = waves * (self.stages - 1) / (3 if self.splits_backward else 1)
        return idle / (micro_batches * (self.chunks or 1) + idle)

    def refusals(self, recipe: Any) -> Iterator[str]:
        if not self.is_on:
            return
        own = f"pipeline={self.name}"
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
            yield f"{own} holds one chunk on each rank. Use pipeline=interleaved, or pipeline.chunks=1."
        if self.interleaves and self.chunks == 1:
            yield f"{own} with one chunk has nothing to interleave. Use pipeline.chunks=2, or pipeline=1f1b."
        if self.max_in_flight and not self.in_waves:
            yield f"pipeline.max_in_flight caps pipeline=gpipe; {own} has its own limit. Drop it."
        if self.split_points and len(self.split_points) != (count := self.all_chunks) - 1:
            yield f"pipeline.split_points has to cut the model into {count} pieces, so it names one module fewer."

    @classmethod
    def plan_options(cls, scope: PlanScope) -> list[Self]:
        """gpipe is never faster or smaller than 1f1b."""
        schedules = ["1f1b"] if scope.is_survey else ["1f1b", "interleaved", "zero_bubble"]
        names: Any = [] if scope.keeps_split else schedules
        return [cls(), *(cls(name, stages) for stages in range(2, 17) if scope.ranks % stages == 0 for name in names)]

    def unchecked(self, recipe: Any, machine: Machine, ranks: int) -> Iterator[str]:
        if machine.cuda and (self.in_waves or self.splits_backward):
            yield f"pipeline={self.name} on GPUs"
