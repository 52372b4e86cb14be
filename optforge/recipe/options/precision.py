"""The precision group."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

from optforge.recipe.options.option import Fact, Machine, Option, PlanScope, Tolerance

BF16_ROUNDING = Tolerance(2e-2, 1e-1, 2.5e-1, 2.5e-1, 5e-2, "bf16", "bfloat16", True)
_FP16_ROUNDING = Tolerance(5e-3, 3e-2, 1e-1, 1e-1, 2e-2, "fp16", "float16", True)
_TF32_ROUNDING = _FP16_ROUNDING._replace(rounding="tf32", control_is_alike=False)  # it has the same 11 bits


@dataclass(frozen=True)
class Precision(Option):
    name: Literal["fp32", "tf32", "bf16", "fp16", "bf16_true", "fp16_true"] = "fp32"
    rounding: Literal["nearest", "stochastic"] = "nearest"

    in_bf16 = Fact("bf16", "bf16_true")
    in_half = Fact("bf16", "fp16", "bf16_true", "fp16_true")
    in_tf32 = Fact("tf32")
    is_mixed = Fact("bf16", "fp16")  # computes in half, on fp32 master weights
    scales_loss = Fact("fp16")
    stores_half = Fact("bf16_true", "fp16_true")
    stores_fp16 = Fact("fp16_true")

    @property
    def compute_dtype(self) -> str:
        return "bfloat16" if self.in_bf16 else "float16" if self.in_half else "float32"

    @property
    def unit(self) -> str:
        """The part of a GPU that multiplies its matrices: fp32, tf32 or half."""
        return "half" if self.in_half else self.name

    @property
    def without_masters(self) -> "Precision":
        return Precision("bf16_true" if self.in_bf16 else "fp16_true") if self.in_half else self

    @property
    def rounds_stochastically(self) -> bool:
        return self.rounding == "stochastic"

    def refusals(self, recipe: Any) -> Iterator[str]:
        if self.rounds_stochastically and self.name != "bf16_true":
            yield "precision.rounding=stochastic is for weights that are stored in bf16. Use precision=bf16_true."
        if self.rounds_stochastically and recipe.cuda_graphs.is_on:
            yield "A graph would replay one step's random rounding. Use cuda_graphs=none or precision.rounding=nearest."

    def unchecked(self, recipe: Any, machine: Machine, ranks: int) -> Iterator[str]:
        if self.rounds_stochastically:
            yield "stochastic rounding, for which rounding to the nearest stands in"

    @property
    def tolerance(self) -> Tolerance:
        if self.in_half:
            return BF16_ROUNDING if self.in_bf16 else _FP16_ROUNDING
        return _TF32_ROUNDING if self.in_tf32 else Tolerance()

    def refusals_on(self, recipe: Any, machine: Machine) -> Iterator[str]:
        if self.in_tf32 and not machine.from_ampere:
            yield "precision=tf32 needs a CUDA GPU of the Ampere generation or later. Use precision=fp32."
        if self.in_bf16 and machine.cuda and not machine.from_ampere:
            yield f"This GPU has no bf16 tensor cores, which precision={self.name} needs. Use precision=fp16."

    @classmethod
    def plan_options(cls, scope: PlanScope) -> list[Any]:
        half = cls("fp16" if scope.machine.cuda and not scope.machine.from_ampere else "bf16")
        return [cls("fp32"), cls("tf32"), half, *([half.without_masters] if scope.allow_lossy else [])]

    def as_traced(self, recipe: Any, machine: Machine) -> Self:
        return type(self)() if self.in_tf32 else type(self)(self.name)
