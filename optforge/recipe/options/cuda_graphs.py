"""The cuda_graphs group, which replays a captured step to save the host's time for launching kernels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

from optforge.recipe.options.option import Machine, Option, ParentRecipe, PlanScope


@dataclass(frozen=True)
class CudaGraphs(Option):
    """CUDA graphs.

    Attributes:
        name: `step` captures the forward pass, the backward pass, clipping and the optimizer as one graph.
    """

    name: Literal["none", "step"] = "none"

    is_traced = False

    def refusals(self, recipe: ParentRecipe) -> Iterator[str]:
        if not self.is_on:
            return
        if recipe.sharding.is_on:
            yield (
                f"cuda_graphs=step cannot capture the host-side work of sharding={recipe.sharding.name}. "
                "Use sharding=none or cuda_graphs=none."
            )
        if recipe.compile_mode.makes_graphs:
            yield (
                f"compile_mode={recipe.compile_mode.name} makes CUDA graphs of its own, which cuda_graphs=step cannot "
                "capture. Use compile_mode=default or cuda_graphs=none."
            )
        if recipe.precision.scales_loss and not recipe.fusion.optimizer:
            yield (
                "cuda_graphs=step with precision=fp16 needs the fused optimizer, which can skip an overflowed update "
                "on the device. Use fusion.optimizer=true or precision=bf16."
            )

    def refusals_on(self, recipe: ParentRecipe, machine: Machine) -> Iterator[str]:
        if self.is_on and not machine.cuda:
            yield "cuda_graphs=step needs a CUDA GPU, and this job runs on a CPU. Use cuda_graphs=none."

    @classmethod
    def plan_options(cls, scope: PlanScope) -> list[Self]:
        return [cls("none"), cls("step")] if scope.can_capture else [cls("none")]

    def unchecked(self, recipe: ParentRecipe, machine: Machine, ranks: int) -> Iterator[str]:
        if self.is_on:
            yield "CUDA graphs"
