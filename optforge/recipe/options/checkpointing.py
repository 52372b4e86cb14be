"""The checkpointing group."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

from optforge.recipe.options.option import Fact, Option, PlanScope
from optforge.recipe.schema import Count


@dataclass(frozen=True)
class Checkpointing(Option):
    name: Literal["none", "full", "half", "selective"] = "none"
    modules: tuple[str, ...] = ()
    blocks: Count | None = None

    keeps_matmuls = Fact("selective")
    skips_every_other = Fact("half")

    def refusals(self, recipe: Any) -> Iterator[str]:
        if self.blocks and self.name in ("none", "half"):
            yield (
                f"checkpointing={self.name} sets the number of blocks itself. "
                "Use checkpointing=full or selective with checkpointing.blocks."
            )
        if self.modules and not self.is_on:
            yield "checkpointing.modules has no effect with checkpointing=none. Add checkpointing=full."

    @classmethod
    def plan_options(cls, scope: PlanScope) -> list[Self]:
        """From the fastest to the smallest."""
        return [cls("none"), cls("selective"), cls("full")]
