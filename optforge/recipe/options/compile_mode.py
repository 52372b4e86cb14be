"""The compile_mode group."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

from optforge.recipe.options.option import Fact, Machine, Option, PlanScope


@dataclass(frozen=True)
class CompileMode(Option):
    name: Literal["none", "default", "reduce-overhead", "max-autotune"] = "none"
    scope: Literal["block", "model"] = "block"

    is_traced = False
    makes_graphs = Fact("reduce-overhead", "max-autotune")  # Inductor's own CUDA graphs, on a GPU

    @property
    def by_block(self) -> bool:
        return self.scope == "block"

    def refusals_on(self, recipe: Any, machine: Machine) -> Iterator[str]:
        graphs = f"The CUDA graphs of compile_mode={self.name}"
        if self.makes_graphs and machine.cuda and recipe.pipeline.is_on:
            yield f"{graphs} would overwrite a pipeline's micro-batches in flight. Use compile_mode=default."
        if self.makes_graphs and machine.cuda and recipe.micro_batch:
            yield (
                f"{graphs} overwrite the gradients that micro_batch accumulates. "
                "Use compile_mode=default with cuda_graphs=step, or micro_batch=null."
            )

    @classmethod
    def plan_options(cls, scope: PlanScope) -> list[Self]:
        return [cls("none"), cls("default")]

    def unchecked(self, recipe: Any, machine: Machine, ranks: int) -> Iterator[str]:
        if self.is_on and (not machine.cuda or self.name != "default" or not self.by_block):
            yield "compile"
