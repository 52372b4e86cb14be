"""The compile_mode group, which runs the model through `torch.compile`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

from optforge.recipe.options.option import Fact, Machine, Option, ParentRecipe, PlanScope


@dataclass(frozen=True)
class CompileMode(Option):
    """Compilation.

    Attributes:
        name: One of the modes of `torch.compile`, or `none`.
        scope: `block` compiles each block on its own, so that blocks of one class share a graph. `model` compiles the
            model as one function.
    """

    name: Literal["none", "default", "reduce-overhead", "max-autotune"] = "none"
    scope: Literal["block", "model"] = "block"

    is_traced = False

    # On a GPU, Inductor captures CUDA graphs of its own.
    makes_graphs = Fact("reduce-overhead", "max-autotune")

    @property
    def by_block(self) -> bool:
        """Whether each block is compiled on its own."""
        return self.scope == "block"

    def refusals_on(self, recipe: ParentRecipe, machine: Machine) -> Iterator[str]:
        if not (self.makes_graphs and machine.cuda):
            return
        graphs = f"The CUDA graphs of compile_mode={self.name}"
        if recipe.pipeline.is_on:
            yield f"{graphs} would overwrite a pipeline's micro-batches in flight. Use compile_mode=default."
        if recipe.micro_batch:
            yield (
                f"{graphs} overwrite the gradients that micro_batch accumulates. "
                "Use compile_mode=default with cuda_graphs=step, or micro_batch=null."
            )

    @classmethod
    def plan_options(cls, scope: PlanScope) -> list[Self]:
        return [cls("none"), cls("default")]

    def unchecked(self, recipe: ParentRecipe, machine: Machine, ranks: int) -> Iterator[str]:
        is_checked = machine.cuda and self.name == "default" and self.by_block
        if self.is_on and not is_checked:
            yield "compile"
