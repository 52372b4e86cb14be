"""The precision group, which sets the dtypes of the weights and of the arithmetic."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self

from optforge.recipe.options.option import Fact, Machine, Option, ParentRecipe, PlanScope, Tolerance
from optforge.recipe.schema import Count

BF16_ROUNDING = Tolerance(
    loss=2e-2,
    grad_norm=1e-1,
    update=2.5e-1,
    optimizer_state=2.5e-1,
    buffer=5e-2,
    rounding="bf16",
    control_dtype="bfloat16",
    control_is_alike=True,
)
_FP16_ROUNDING = Tolerance(
    loss=5e-3,
    grad_norm=3e-2,
    update=1e-1,
    optimizer_state=1e-1,
    buffer=2e-2,
    rounding="fp16",
    control_dtype="float16",
    control_is_alike=True,
)
# float8 has three bits of mantissa, and there is no autocast to it that could serve as a control.
_FP8_ROUNDING = Tolerance(
    loss=5e-2,
    grad_norm=2.5e-1,
    update=5e-1,
    optimizer_state=5e-1,
    buffer=1e-1,
    rounding="fp8",
    control_dtype="bfloat16",
)
# TF32 has the same 11 bits of precision as fp16.
_TF32_ROUNDING = _FP16_ROUNDING._replace(rounding="tf32", control_is_alike=False)


@dataclass(frozen=True)
class Precision(Option):
    """The precision.

    Attributes:
        name: `bf16` and `fp16` are mixed precision: autocast on fp32 master weights. `bf16_true` and `fp16_true` keep
            the weights, the gradients and the optimizer's state in half. `tf32` is `fp32` with TF32 matmuls, and `fp8`
            is `bf16` with the blocks' linear layers in float8.
        rounding: How `bf16_true` rounds a weight after its update.
        scaling: Whether `fp8` has one scale for each tensor, or one for each row.
        min_width: Under `fp8`, a layer with a smaller side stays in bf16. With None, the layers that a GPU would not
            speed up stay in bf16.
    """

    name: Literal["fp32", "tf32", "bf16", "fp16", "bf16_true", "fp16_true", "fp8"] = "fp32"
    rounding: Literal["nearest", "stochastic"] = "nearest"
    scaling: Literal["tensorwise", "rowwise"] = "tensorwise"
    min_width: Count | None = None

    in_bf16 = Fact("bf16", "bf16_true", "fp8")
    in_float8 = Fact("fp8")
    in_half = Fact("bf16", "fp16", "bf16_true", "fp16_true", "fp8")
    in_tf32 = Fact("tf32")
    # The arithmetic is in half precision, on fp32 master weights.
    is_mixed = Fact("bf16", "fp16", "fp8")
    scales_loss = Fact("fp16")
    stores_half = Fact("bf16_true", "fp16_true")
    stores_fp16 = Fact("fp16_true")

    @property
    def compute_dtype(self) -> str:
        """The name of the torch dtype that activations have."""
        if self.in_bf16:
            return "bfloat16"
        if self.in_half:
            return "float16"
        return "float32"

    @property
    def unit(self) -> str:
        """The part of a GPU that multiplies the matrices: "fp32", "tf32" or "half", as `Hardware.flops` takes it."""
        return "half" if self.in_half else self.name

    @property
    def without_masters(self) -> "Precision":
        """The precision with the same compute dtype and no fp32 master weights, such as `bf16_true` for `bf16`."""
        if not self.in_half:
            return self
        return Precision("bf16_true" if self.in_bf16 else "fp16_true")

    @property
    def rounds_stochastically(self) -> bool:
        """Whether an updated bf16 weight is rounded up or down at random, so that small updates are not lost."""
        return self.rounding == "stochastic"

    @property
    def scales_by_row(self) -> bool:
        """Whether float8 has one scale for each row."""
        return self.scaling == "rowwise"

    @property
    def tolerance(self) -> Tolerance:
        if self.in_float8:
            return _FP8_ROUNDING
        if self.in_bf16:
            return BF16_ROUNDING
        if self.in_half:
            return _FP16_ROUNDING
        if self.in_tf32:
            return _TF32_ROUNDING
        return Tolerance()

    def gains_from_float8(self, outputs: int, inputs: int, on_gpu: bool) -> bool:
        """Returns whether a linear layer with these numbers of features should run in float8."""
        if self.min_width:
            return min(outputs, inputs) >= self.min_width
        if not on_gpu:
            return min(outputs, inputs) > 0  # An emulation gains at no size, so it takes every layer.
        # These are the sizes from which torchao has measured a gain on an H100.
        if self.scales_by_row:
            fewest_inputs = 1024 if outputs > 4096 else 2048
            return outputs > 2048 and inputs > fewest_inputs
        return outputs > 1024 or inputs > 4096

    def refusals(self, recipe: ParentRecipe) -> Iterator[str]:
        if not self.in_float8 and (self.scales_by_row or self.min_width):
            yield "precision.scaling and precision.min_width are for float8 matmuls. Use precision=fp8."
        if self.rounds_stochastically and self.name != "bf16_true":
            yield "precision.rounding=stochastic is for weights that are stored in bf16. Use precision=bf16_true."
        if self.rounds_stochastically and recipe.cuda_graphs.is_on:
            yield "A graph would replay one step's random rounding. Use cuda_graphs=none or precision.rounding=nearest."

    def refusals_on(self, recipe: ParentRecipe, machine: Machine) -> Iterator[str]:
        if self.in_tf32 and not machine.from_ampere:
            yield "precision=tf32 needs a CUDA GPU of the Ampere generation or later. Use precision=fp32."
        if self.in_float8 and machine.cuda and machine.capability < (8, 9):
            instead = "bf16" if machine.from_ampere else "fp16"
            yield f"This GPU has no float8 tensor cores, which precision=fp8 needs. Use precision={instead}."
        if self.in_bf16 and machine.cuda and not machine.from_ampere:
            yield f"This GPU has no bf16 tensor cores, which precision={self.name} needs. Use precision=fp16."

    @classmethod
    def plan_options(cls, scope: PlanScope) -> list[Self]:
        machine = scope.machine
        lacks_bf16 = machine.cuda and not machine.from_ampere
        options = [cls("fp32"), cls("tf32"), cls("fp16" if lacks_bf16 else "bf16")]
        if scope.allow_lossy:
            if machine.cuda:
                options.append(cls("fp8"))
            options.append(cls("fp16_true" if lacks_bf16 else "bf16_true"))
        return options

    def as_traced(self, recipe: ParentRecipe, machine: Machine) -> Self:
        """TF32 is traced as fp32, and float8 as bf16."""
        if self.in_tf32:
            return type(self)("fp32")
        if self.in_float8:
            return type(self)("bf16")
        return type(self)(self.name)

    def unchecked(self, recipe: ParentRecipe, machine: Machine, ranks: int) -> Iterator[str]:
        if self.rounds_stochastically:
            yield "stochastic rounding, for which rounding to the nearest stands in"
