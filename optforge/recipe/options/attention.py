"""The attention group."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

from optforge.recipe.options.option import Fact, Machine, Option


@dataclass(frozen=True)
class Attention(Option):
    name: Literal["auto", "flash", "cudnn", "efficient", "math"] = "auto"
    kernel: str | None = None

    is_forced = Fact("flash", "cudnn", "efficient", "math")  # to one of torch's kernels
    is_unfused = Fact("math")
    takes_no_mask = Fact("flash")  # on a GPU
    takes_no_groups = Fact("efficient")  # of query heads that share their keys
    plans_each_shape = Fact("cudnn")

    def allows(self, kernel: str) -> bool:
        return self.name in ("auto", kernel)

    def refusals(self, recipe: Any) -> Iterator[str]:
        if self.kernel and self.is_forced:
            yield f"attention.kernel and attention={self.name} each choose a kernel. Drop one of them."

    def refusals_on(self, recipe: Any, machine: Machine) -> Iterator[str]:
        own = f"attention={self.name}"
        if self.name in ("cudnn", "efficient") and not machine.cuda:
            yield f"{own} needs a CUDA GPU. On a CPU use attention=auto, flash or math."
        if self.name in ("flash", "cudnn") and machine.cuda and not machine.from_ampere:
            yield f"{own} needs a GPU of the Ampere generation or later. Use attention=efficient."
        if self.name in ("flash", "cudnn") and machine.cuda and not recipe.precision.in_half:
            yield f"On a GPU, {own} needs half precision. Use precision=bf16 or attention=efficient."

    def as_traced(self, recipe: Any, machine: Machine) -> Self:
        return type(self)("flash" if self.name in ("cudnn", "efficient") else self.name)

    def unchecked(self, recipe: Any, machine: Machine, ranks: int) -> Iterator[str]:
        if self.kernel:
            yield "attention.kernel, for which torch's own kernel stands in"
