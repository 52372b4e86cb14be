"""The sharding group, which chooses the kind of data parallelism: DDP, FSDP2 or DeepSpeed's ZeRO."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Final, Literal, Self

from optforge.recipe.options.option import Fact, Machine, Option, ParentRecipe, PlanScope, Tolerance
from optforge.recipe.options.precision import BF16_ROUNDING
from optforge.recipe.schema import Count

_ZERO_STAGES = {"zero1": 1, "zero2": 2, "zero2_offload": 2, "zero3": 3, "zero3_offload": 3}
_PLANNED: Final = ("ddp", "grad_op", "full", "hybrid", "zero1", "zero2", "zero3")
_SENT_SHARES = {"none": 1, "bf16": 0.5, "powersgd": 0.05}


@dataclass(frozen=True)
class Sharding(Option):
    """Data parallelism.

    Attributes:
        name: `ddp` shards nothing. FSDP2's `full` shards the weights, the gradients and the optimizer's state.
            `grad_op` also does, but keeps the weights gathered from the forward to the backward pass. `hybrid` shards
            within groups that replicate each other, and `offload` keeps the shards on the host. The `zero` options are
            DeepSpeed's.
        shard_size: For `hybrid`, the number of ranks that hold one copy of the model. None is the ranks of one node.
        scope: `block` gathers the weights one block at a time, and `model` gathers all at once.
        check_order: Whether ranks that run different blocks get an error. Without the check they would hang.
        compression: How the gradients are compressed before they are reduced.
        powersgd_rank: The rank of PowerSGD's approximation of each gradient.
        gather: With `auto`, a mixed precision gathers the weights in half. `fp32` gathers them as they are stored.
    """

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

    # Every rank holds the full weights, gradients and optimizer state.
    keeps_full_weights = Fact("none", "ddp")
    uses_fsdp = Fact("grad_op", "full", "hybrid", "offload")
    # The weights are sharded, and are all-gathered for the forward pass.
    gathers_weights = Fact("grad_op", "full", "hybrid", "offload", "zero3", "zero3_offload")
    # The gathered weights are freed after the forward pass, and gathered again for the backward pass.
    frees_after_forward = Fact("full", "hybrid", "offload", "zero3", "zero3_offload")
    offloads = Fact("offload", "zero2_offload", "zero3_offload")
    is_hybrid = Fact("hybrid")

    @property
    def zero_stage(self) -> int:
        """The stage of DeepSpeed's ZeRO, or 0 without DeepSpeed."""
        return _ZERO_STAGES.get(self.name, 0)

    @property
    def by_block(self) -> bool:
        """Whether the weights are gathered one block at a time."""
        return self.scope == "block"

    @property
    def sent_share(self) -> float:
        """The share of the gradients' bytes that is still sent after compression."""
        return _SENT_SHARES[self.compression]

    @property
    def reduces_in_bf16(self) -> bool:
        """Whether fp32 gradients are cast to bf16 for their reduction."""
        return self.compression == "bf16"

    @property
    def is_low_rank(self) -> bool:
        """Whether the gradients are compressed by PowerSGD."""
        return self.compression == "powersgd"

    @property
    def tolerance(self) -> Tolerance:
        return BF16_ROUNDING if self.reduces_in_bf16 else Tolerance()

    def for_frozen_model(self) -> Self:
        """Returns the option that shards the weights alike without DeepSpeed, whose engine needs an optimizer."""
        if not self.zero_stage:
            return self
        if not self.gathers_weights:
            return replace(self, name="ddp")  # ZeRO 1 and 2 shard no weights.
        return replace(self, name="offload" if self.offloads else "full")

    def refusals(self, recipe: ParentRecipe) -> Iterator[str]:
        setting = f"sharding={self.name}"
        precision = recipe.precision
        if self.shard_size and not self.is_hybrid:
            yield (
                f"sharding.shard_size sets the mesh of sharding=hybrid, not of {setting}. "
                "Use sharding=hybrid, or drop sharding.shard_size."
            )
        if self.reduces_in_bf16 and (self.zero_stage or not self.is_on):
            yield (
                f"sharding.compression=bf16 is torch's own, which {setting} does not use. "
                "Use sharding=ddp, full or hybrid, or sharding.compression=none."
            )
        if self.is_low_rank and self.name != "ddp":
            yield f"sharding.compression=powersgd is a hook of DDP, not of {setting}. Use sharding=ddp."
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
                f"DeepSpeed always keeps fp32 optimizer state for fp16 weights, so {setting} cannot give "
                "precision=fp16_true. Use precision=fp16, precision=bf16_true or sharding=full."
            )
        if self.zero_stage and self.offloads and precision.stores_half:
            yield (
                f"DeepSpeed offloads bf16 optimizer state only with its own Adam, so {setting} cannot give "
                "precision=bf16_true. Use precision=bf16 or sharding=offload."
            )

    @classmethod
    def plan_options(cls, scope: PlanScope) -> list[Self]:
        options = [cls()]
        if scope.ranks == 1:
            return options
        for name in _PLANNED:
            is_main_technique = name in ("ddp", "full")
            if scope.is_survey and not is_main_technique:
                continue
            if name == "hybrid" and scope.ranks < 4:
                continue
            options.append(cls(name))
            if is_main_technique and scope.allow_lossy:
                options.append(cls(name, compression="bf16"))
        return options

    def as_traced(self, recipe: ParentRecipe, machine: Machine) -> Self:
        """Sharding changes a step's operators only if the forward pass gets the weights in half."""
        return type(self)("full" if recipe.gathers_in_half else "none")

    def unchecked(self, recipe: ParentRecipe, machine: Machine, ranks: int) -> Iterator[str]:
        if self.zero_stage:
            yield "DeepSpeed"
        if self.offloads:
            yield "offload"
        if self.name == "ddp" and machine.cuda and ranks > 1:
            yield "DDP on GPUs"
        if self.sent_share < 1:
            yield "gradient compression"
