"""The quantization group."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

from optforge.recipe.options.option import Fact, Option, PlanScope


@dataclass(frozen=True)
class Quantization(Option):
    name: Literal["none", "nf4", "int8"] = "none"
    skip: tuple[str, ...] = ()

    in_4_bits = Fact("nf4")

    @property
    def loss_tolerance(self) -> float:
        """How far the rounding may move the first loss. The training on the rounded weights gets no wider tolerance."""
        return 0.25 if self.in_4_bits else 0.02

    def refusals(self, recipe: Any) -> Iterator[str]:
        own = f"quantization={self.name}"
        if self.skip and not self.is_on:
            yield "quantization.skip has no effect with quantization=none. Add quantization=nf4 or int8."
        if self.is_on and recipe.sharding.zero_stage == 3:
            yield f"ZeRO-3 cannot shard the packed weights of {own}. Use sharding=full."
        if self.is_on and recipe.pipeline.is_on:
            yield f"A pipeline cannot split the packed weights of {own}. Use pipeline=none with sharding=full."

    @classmethod
    def plan_options(cls, scope: PlanScope) -> list[Self]:
        return [cls(), cls("int8"), cls("nf4")] if scope.allow_lossy and scope.is_mostly_frozen else []

    def unchecked(self, recipe: Any, machine: Any, ranks: int) -> Iterator[str]:
        if self.is_on and not self.in_4_bits:
            yield "quantization=int8"
