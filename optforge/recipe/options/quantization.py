"""The quantization group, which stores frozen linear weights in fewer bits. With LoRA, `nf4` is QLoRA."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

from optforge.recipe.options.option import Fact, Machine, Option, ParentRecipe, PlanScope


@dataclass(frozen=True)
class Quantization(Option):
    """The quantization of frozen weights.

    Attributes:
        name: The format: `nf4` (4-bit NormalFloat), `int8` or `none`.
        skip: Linear layers to leave as they are, each given by a part of its name.
    """

    name: Literal["none", "nf4", "int8"] = "none"
    skip: tuple[str, ...] = ()

    in_4_bits = Fact("nf4")

    @property
    def loss_tolerance(self) -> float:
        """The relative change of the first loss that `verify` allows the quantization itself.

        The training that follows is compared on the quantized weights, and gets no wider `tolerance`.
        """
        return 0.25 if self.in_4_bits else 0.02

    def refusals(self, recipe: ParentRecipe) -> Iterator[str]:
        setting = f"quantization={self.name}"
        if self.skip and not self.is_on:
            yield "quantization.skip has no effect with quantization=none. Add quantization=nf4 or int8."
        if self.is_on and recipe.sharding.zero_stage == 3:
            yield f"ZeRO-3 cannot shard the quantized weights of {setting}. Use sharding=full."
        if self.is_on and recipe.pipeline.is_on:
            yield f"A pipeline cannot split the quantized weights of {setting}. Use pipeline=none with sharding=full."

    @classmethod
    def plan_options(cls, scope: PlanScope) -> list[Self]:
        if scope.allow_lossy and scope.is_mostly_frozen:
            return [cls(), cls("int8"), cls("nf4")]
        return []

    def unchecked(self, recipe: ParentRecipe, machine: Machine, ranks: int) -> Iterator[str]:
        if self.is_on and not self.in_4_bits:
            yield "quantization=int8"
