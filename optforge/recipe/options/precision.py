"""The precision group."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

from optforge.recipe.options.option import Fact, Machine, Option, PlanScope, Tolerance
from optforge.recipe.schema import Count

BF16_ROUNDING = Tolerance(2e-2, 1e-1, 2.5e-1, 2.5e-1, 5e-2, "bf16", "bfloat16", True)
_FP16_ROUNDING = Tolerance(5e-3, 3e-2, 1e-1, 1e-1, 2e-2, "fp16", "float16", True)
_FP8_ROUNDING = Tolerance(5e-2, 2.5e-1, 5e-1, 5e-1, 1e-1, "fp8", "bfloat16")  # of three bits
_TF32_ROUNDING = _FP16_ROUNDING._replace(rounding="tf32", control_is_alike=False)  # it has the same 11 bits


@dataclass(frozen=True)
class Precision(Option):
    name: Literal["fp32", "tf32", "bf16", "fp16", "bf16_true", "fp16_true", "fp8"] = "fp32"
    rounding: Literal["nearest", "stochastic"] = "nearest"
    scaling: Literal["tensorwise", "rowwise"] = "tensorwise"
    min_width: Count | None = None

    in_bf16 = Fact("bf16", "bf16_true", "fp8")
    in_float8 = Fact("fp8")
    in_half = Fact("bf16", "fp16", "bf16_true", "fp16_true", "fp8")
    in_tf32 = Fact("tf32")
    is_mixed = Fact("bf16", "fp16", "fp8")  # computes in half, on fp32 master weights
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

    @property
    def scales_by_row(self) -> bool:
        return self.scaling == "rowwise"

    def gains_from_float8(self, outputs: int, inputs: int, on_gpu: bool) -> bool:
        """The sizes are those that torchao has measured on an H100. An emulation gains nowhere, so it takes all."""
        if self.min_width or not on_gpu:
            return min(outputs, inputs) >= (self.min_width or 1)
        if self.scales_by_row:
            return outputs > 2048 and inputs > (1024 if outputs > 4096 else 2048)
        return outputs > 1024 or inputs > 4096

    def refusals(self, recipe: Any) -> Iterator[str]:
        if not self.in_float8 and (self.scales_by_row or self.min_width):
            yield "precision.scaling and precision.min_width are for float8 matmuls. Use precision=fp8."
        if self.rounds_stochastically and self.name != "bf16_true":
            yield "precision.rounding=stochastic is for weights that are stored in bf16. Use precision=bf16_true."
        if self.rounds_stochastically and recipe.cuda_graphs.is_on:
            yield "A graph would replay one step's random rounding. Use cuda_graphs=none or precision.rounding=nearest."

    def unchecked(self, recipe: Any, machine: Machine, ranks: int) -> Iterator[str]:
        if self.rounds_stochastically:
            yield "stochastic rounding, for which rounding to the nearest stands in"

    @property
    def tolerance(self) -> Tolerance:
        if self.in_float8:
            return _FP8_ROUNDING
        if self.in_half:
            return BF16_ROUNDING if self.in_bf16 else _FP16_ROUNDING
        return _TF32_ROUNDING if self.in_tf32 else Tolerance()

    def refusals_on(self, recipe: Any, machine: Machine) -> Iterator[str]:
        if self.in_tf32 and not machine.from_ampere:
            yield "precision=tf32 needs a CUDA GPU of the Ampere generation or later. Use precision=fp32."
        if self.in_float8 and machine.cuda and machine.capability < (8, 9):
            instead = "bf16" if machine.from_ampere else "fp16"
            yield f"This GPU has no float8 tensor cores, which precision=fp8 needs. Use precision={instead}."
        if self.in_bf16 and machine.cuda and not machine.from_ampere:
            yield f"This GPU has no bf16 tensor cores, which precision={self.name} needs. Use precision=fp16."

    @classmethod
    def plan_options(cls, scope: PlanScope) -> list[Any]:
        half = cls("fp16" if scope.machine.cuda and not scope.machine.from_ampere else "bf16")
        lossy = [*[cls("fp8")] * scope.machine.cuda, half.without_masters] if scope.allow_lossy else []
        return [cls("fp32"), cls("tf32"), half, *lossy]

    def as_traced(self, recipe: Any, machine: Machine) -> Self:
        return type(self)() if self.in_tf32 else type(self)("bf16" if self.in_float8 else self.name)
