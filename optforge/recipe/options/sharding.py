"""The sharding group."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from optforge.recipe.options.option import Fact, Machine, Option, PlanScope, Tolerance
from optforge.recipe.options.precision import BF16_ROUNDING
from optforge.recipe.schema import Count

LARGEST_ZERO_BUCKET = 50_000_000
_ZERO_STAGES = {"zero1": 1, "zero2": 2, "zero2_offload": 2, "zero3": 3, "zero3_offload": 3}
_SENT_SHARES = {"none": 1, "bf16": 0.5, "powersgd": 0.05}


@dataclass(frozen=True)
class Sharding(Option):
    name: Literal[
        "none", "ddp", "grad_op", "full", "hybrid", "offload",
        "zero1", "zero2", "zero3", "zero2_offload", "zero3_offload",
    ] = "none"  # fmt: skip
    shard_size: Count | None = None
    scope: Literal["block", "model"] = "block"
    check_order: bool = True
    compression: Literal["none", "bf16", "powersgd"] = "none"
    powersgd_rank: Count = 4
    gather: Literal["auto", "fp32"] = "auto"

    keeps_full_weights = Fact("none", "ddp")  # weights, gradients and the optimizer's state
    uses_fsdp = Fact("grad_op", "full", "hybrid", "offload")
    gathers_weights = Fact("grad_op", "full", "hybrid", "offload", "zero3", "zero3_offload")
    frees_after_forward = Fact("full", "hybrid", "offload", "zero3", "zero3_offload")
    offloads = Fact("offload", "zero2_offload", "zero3_offload")
    is_hybrid = Fact("hybrid")

    @property
    def zero_stage(self) -> int:
        """0 without DeepSpeed."""
        return _ZERO_STAGES.get(self.name, 0)

    @property
    def by_block(self) -> bool:
        return self.scope == "block"

    @property
    def sent_share(self) -> float:
        """Of the gradients' bytes."""
        return _SENT_SHARES[self.compression]

    @property
    def reduces_in_bf16(self) -> bool:
        return self.compression == "bf16"

    @property
    def is_low_rank(self) -> bool:
        return self.compression == "powersgd"

    @property
    def tolerance(self) -> Tolerance:
        return BF16_ROUNDING if self.reduces_in_bf16 else Tolerance()

    def for_frozen_model(self) -> Self:
        """ZeRO 1 and 2 shard no weights, and FSDP2 shards them as ZeRO-3 does, with no engine to step."""
        if not self.zero_stage:
            return self
        return replace(self, name=("offload" if self.offloads else "full") if self.gathers_weights else "ddp")

    def refusals(self, recipe: Any) -> Iterator[str]:
        own, precision = f"sharding={self.name}", recipe.precision
        if self.shard_size and not self.is_hybrid:
            yield (
                f"sharding.shard_size sets the mesh of sharding=hybrid, not of {own}. "
                "Use sharding=hybrid, or drop sharding.shard_size."
            )
        if self.reduces_in_bf16 and (self.zero_stage or not self.is_on):
            yield (
                f"sharding.compression=bf16 is torch's own, which {own} does not use. "
                "Use sharding=ddp, full or hybrid, or sharding.compression=none."
            )
        if self.is_low_rank and self.name != "ddp":
            yield f"sharding.compression=powersgd is a hook of DDP, not of {own}. Use sharding=ddp."
        if self.sent_share < 1 and precision.stores_half:
            yield (
                f"sharding.compression works on fp32 gradients, and those of precision={precision.name} are half "
                "already. Use precision=bf16 or sharding.compression=none."
            )
        if self.is_low_rank and precision.scales_loss:
            yield (
                "PowerSGD carries its error from step to step, so one overflow of precision=fp16 would spoil every "
                "later update. Use precision=bf16 or sharding.compression=bf16."
            )
        if self.zero_stage and precision.stores_fp16:
            yield (
                f"DeepSpeed always keeps fp32 optimizer state for fp16 weights, so {own} cannot give "
                "precision=fp16_true. Use precision=fp16, precision=bf16_true or sharding=full."
            )
        if self.zero_stage and self.offloads and precision.stores_half:
            yield (
                f"DeepSpeed offloads bf16 optimizer state only with its own Adam, so {own} cannot give "
                "precision=bf16_true. Use precision=bf16 or sharding=offload."
            )

    @classmethod
    def plan_options(cls, scope: PlanScope) -> list[Self]:
        found = [cls()]
        names: Any = ("ddp", "grad_op", "full", "hybrid", "zero1", "zero2", "zero3") if scope.ranks > 1 else ()
        for name in names:
            if name in ("ddp", "full"):
                found += [cls(name), cls(name, compression="bf16")] if scope.allow_lossy else [cls(name)]
            elif not scope.is_survey and (name != "hybrid" or scope.ranks >= 4):
                found.append(cls(name))
        return found

    def as_traced(self, recipe: Any, machine: Machine) -> Self:
        return type(self)("full" if recipe.gathers_in_half else "none")

    def unchecked(self, recipe: Any, machine: Machine, ranks: int) -> Iterator[str]:
        parts = {"DeepSpeed": self.zero_stage, "offload": self.offloads}
        parts["DDP on GPUs"] = self.name == "ddp" and machine.cuda and ranks > 1
        parts["gradient compression"] = self.sent_share < 1
        return (part for part, used in parts.items() if used)


def zero_bucket_elements(trained_elements: int) -> int:
    """DeepSpeed's default would be 2 GB for any model."""
    return min(LARGEST_ZERO_BUCKET, max(trained_elements // 8, 4096)) // 4 * 4
