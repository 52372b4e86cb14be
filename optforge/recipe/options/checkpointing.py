"""The checkpointing group."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from optforge.recipe.options.option import Fact, Machine, Option, PlanScope
from optforge.recipe.schema import Count


@dataclass(frozen=True)
class Checkpointing(Option):
    name: Literal["none", "full", "half", "selective", "offload"] = "none"
    modules: tuple[str, ...] = ()
    blocks: Count | None = None

    keeps_matmuls = Fact("selective")
    offloads = Fact("offload")
    skips_every_other = Fact("half")

    def refusals(self, recipe: Any) -> Iterator[str]:
        if self.blocks and self.name in ("none", "half"):
            yield (
                f"checkpointing={self.name} sets the number of blocks itself. "
                "Use checkpointing=full or selective with checkpointing.blocks."
            )
        if self.modules and not self.is_on:
            yield "checkpointing.modules has no effect with checkpointing=none. Add checkpointing=full."
        compiling = recipe.compile_mode
        if self.offloads and (recipe.cuda_graphs.is_on or compiling.makes_graphs):
            yield (
                "checkpointing=offload allocates host memory in each step, which a CUDA graph cannot. "
                "Use checkpointing=full, or cuda_graphs=none with compile_mode=default."
            )
        if self.offloads and compiling.is_on and not compiling.by_block:
            yield "checkpointing=offload acts between the blocks. Use compile_mode.scope=block or checkpointing=full."

    def as_traced(self, recipe: Any, machine: Machine) -> Self:
        return replace(self, name="full") if self.offloads else self

    def unchecked(self, recipe: Any, machine: Machine, ranks: int) -> Iterator[str]:
        if self.offloads:
            yield "the memory that checkpointing=offload saves"

    @classmethod
    def plan_options(cls, scope: PlanScope) -> list[Self]:
        """From the fastest to the smallest."""
        return [cls("none"), cls("selective"), cls("full")]
