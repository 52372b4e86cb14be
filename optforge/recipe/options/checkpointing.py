"""The checkpointing group, which recomputes activations in the backward pass to save memory."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

from optforge.recipe.options.option import Fact, Machine, Option, ParentRecipe, PlanScope
from optforge.recipe.schema import Count


@dataclass(frozen=True)
class Checkpointing(Option):
    """Activation checkpointing.

    Attributes:
        name: `full` recomputes every block, and `half` every other one. `selective` recomputes all but the results of
            matmuls, convolutions and attention. `offload` is `full` with each block's input kept in pinned host memory.
        modules: The names of classes to checkpoint in place of the model's blocks.
        blocks: How many blocks to checkpoint, from the first. None is all of them.
    """

    name: Literal["none", "full", "half", "selective", "offload"] = "none"
    modules: tuple[str, ...] = ()
    blocks: Count | None = None

    keeps_matmuls = Fact("selective")
    offloads = Fact("offload")
    skips_every_other = Fact("half")

    def refusals(self, recipe: ParentRecipe) -> Iterator[str]:
        if self.blocks and self.name in ("none", "half"):
            yield (
                f"checkpointing={self.name} sets the number of blocks itself. "
                "Use checkpointing=full or selective with checkpointing.blocks."
            )
        if self.modules and not self.is_on:
            yield "checkpointing.modules has no effect with checkpointing=none. Add checkpointing=full."
        compile_mode = recipe.compile_mode
        if self.offloads and (recipe.cuda_graphs.is_on or compile_mode.makes_graphs):
            yield (
                "checkpointing=offload allocates host memory in each step, which a CUDA graph cannot. "
                "Use checkpointing=full, or cuda_graphs=none with compile_mode=default."
            )
        if self.offloads and compile_mode.is_on and not compile_mode.by_block:
            yield "checkpointing=offload acts between the blocks. Use compile_mode.scope=block or checkpointing=full."

    def as_traced(self, recipe: ParentRecipe, machine: Machine) -> Self:
        return replace(self, name="full") if self.offloads else self

    def unchecked(self, recipe: ParentRecipe, machine: Machine, ranks: int) -> Iterator[str]:
        if self.offloads:
            yield "the memory that checkpointing=offload saves"

    @classmethod
    def plan_options(cls, scope: PlanScope) -> list[Self]:
        """Returns the options from the fastest to the one that needs the least memory."""
        return [cls("none"), cls("selective"), cls("full")]
