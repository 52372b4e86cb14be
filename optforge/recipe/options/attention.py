"""The attention group, which chooses the kernel of `scaled_dot_product_attention`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

from optforge.recipe.options.option import Fact, Machine, Option, ParentRecipe


@dataclass(frozen=True)
class Attention(Option):
    """The attention kernel.

    Attributes:
        name: One of torch's kernels, or `auto`, which lets torch choose.
        kernel: The hub id of a prebuilt kernel, for a `transformers` model.
    """

    name: Literal["auto", "flash", "cudnn", "efficient", "math"] = "auto"
    kernel: str | None = None

    # torch is restricted to this one kernel.
    is_forced = Fact("flash", "cudnn", "efficient", "math")
    # The kernel holds the full matrix of attention scores.
    is_unfused = Fact("math")
    # On a GPU, the kernel accepts no attention mask.
    takes_no_mask = Fact("flash")
    # The kernel has no grouped-query attention, so the keys and values have to be repeated.
    takes_no_groups = Fact("efficient")
    # The kernel builds a plan for each new shape, so shapes should not vary.
    plans_each_shape = Fact("cudnn")

    def allows(self, kernel: str) -> bool:
        """Returns whether torch may use the kernel of this name."""
        return self.name in ("auto", kernel)

    def refusals(self, recipe: ParentRecipe) -> Iterator[str]:
        if self.kernel and self.is_forced:
            yield f"attention.kernel and attention={self.name} each choose a kernel. Drop one of them."

    def refusals_on(self, recipe: ParentRecipe, machine: Machine) -> Iterator[str]:
        setting = f"attention={self.name}"
        if self.name in ("cudnn", "efficient") and not machine.cuda:
            yield f"{setting} needs a CUDA GPU. On a CPU use attention=auto, flash or math."
        if self.name in ("flash", "cudnn") and machine.cuda:
            if not machine.from_ampere:
                yield f"{setting} needs a GPU of the Ampere generation or later. Use attention=efficient."
            if not recipe.precision.in_half:
                yield f"On a GPU, {setting} needs half precision. Use precision=bf16 or attention=efficient."

    def as_traced(self, recipe: ParentRecipe, machine: Machine) -> Self:
        """Flash attention stands in for the other fused kernels, which a CPU does not have."""
        name = "flash" if self.name in ("cudnn", "efficient") else self.name
        return type(self)(name)

    def unchecked(self, recipe: ParentRecipe, machine: Machine, ranks: int) -> Iterator[str]:
        if self.kernel:
            yield "attention.kernel, for which torch's own kernel stands in"
