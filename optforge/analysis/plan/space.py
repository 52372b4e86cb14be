"""The recipes that a plan may choose from."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from optforge.errors import RecipeError
from optforge.recipe.hardware import Hardware
from optforge.recipe.recipe import Checkpointing, CompileMode, CudaGraphs, Pipeline, Precision, Recipe, Sharding
from optforge.recipe.rules import check_batch, check_hardware, check_ranks
from optforge.training.pieces import micro_batch_size

_SHARDINGS = ("ddp", "grad_op", "full", "hybrid", "zero1", "zero2", "zero3")
_SCHEDULES = ("1f1b", "interleaved", "zero_bubble")  # gpipe is never faster or smaller than 1f1b


@dataclass(frozen=True)
class Space:
    base: Recipe
    fixed: Collection[str]
    batch_size: int
    allow_lossy: bool = False
    keeps_split: bool = False  # for a model whose samples are coupled
    can_capture: bool = True
    is_survey: bool = False  # of many GPUs, which has time for the main techniques only

    def families(self, hardware: Hardware, ranks: int) -> list[Recipe]:
        """All that is left to choose in each is its checkpointing and micro-batch. Raises why, if there is none."""
        choices = self._choices(hardware, ranks)
        options = [[getattr(self.base, key)] if key in self.fixed else values for key, values in choices.items()]
        found, refusals = [], []
        for values in itertools.product(*options):
            try:
                recipe = replace(self.base, **dict(zip(choices, values, strict=True)))
                check_hardware(recipe, hardware.machine)
                check_ranks(recipe, ranks)
                check_batch(self.batch_size, ranks, recipe.pipeline.depth)
                found += [recipe] * ("sharding" in self.fixed or _is_distinct(recipe, ranks))
            except RecipeError as error:
                refusals.append(error)
        if not found:
            raise refusals[0]
        return found

    def checkpointings(self) -> list[Checkpointing]:
        """From the fastest to the smallest."""
        if "checkpointing" in self.fixed:
            return [self.base.checkpointing]
        return [Checkpointing("none"), Checkpointing("selective"), Checkpointing("full")]

    def micro_batches(self, family: Recipe, ranks: int) -> list[Any]:
        """From the largest down: the share's divisors, and its halvings, which may leave a short last piece."""
        if "micro_batch" in self.fixed or self.keeps_split:
            return [self.base.micro_batch]
        depth = family.pipeline.depth
        share = self.batch_size // (ranks // depth)
        sizes = {n for n in range(1, share + 1) if share % n == 0} | {-(-share >> n) for n in range(share.bit_length())}
        kept: list[int] = []
        for size in sorted(sizes, reverse=True):
            if size * depth <= max(share, depth) and (not kept or size <= 0.75 * kept[-1]):
                kept.append(size)
        return [None if size == micro_batch_size(None, share, depth) else size for size in kept]

    def _choices(self, hardware: Hardware, ranks: int) -> dict[str, list[Any]]:
        on_gpu = hardware.machine.cuda
        half = "fp16" if on_gpu and hardware.capability < (8, 0) else "bf16"
        precisions: list[Any] = ["fp32", "tf32", half, *[f"{half}_true"] * self.allow_lossy]
        schedules = () if self.keeps_split else ("1f1b",) if self.is_survey else _SCHEDULES
        return {
            "precision": [Precision(name) for name in precisions],
            "compile_mode": [CompileMode("none"), CompileMode("default")],
            "cuda_graphs": [CudaGraphs("none"), *[CudaGraphs("step")] * self.can_capture],
            "sharding": list(self._shardings(ranks)),
            "pipeline": [Pipeline(), *_pipelines(ranks, schedules)],
        }

    def _shardings(self, ranks: int) -> Iterator[Sharding]:
        yield Sharding()
        name: Any
        for name in () if ranks == 1 else ("ddp", "full") if self.is_survey else _SHARDINGS:
            if name != "hybrid" or ranks >= 4:
                yield Sharding(name)
            if self.allow_lossy and name in ("ddp", "full"):
                yield Sharding(name, compression="bf16")


def _is_distinct(recipe: Recipe, ranks: int) -> bool:
    """A stage on one rank has nothing to shard, and on several all of FSDP2's options do the same."""
    usable = ("none",) if recipe.pipeline.depth == ranks else ("ddp", "full")
    return recipe.pipeline.name == "none" or recipe.sharding.name in usable


def _pipelines(ranks: int, schedules: Sequence[str]) -> Iterator[Pipeline]:
    name: Any
    for stages in (n for n in range(2, min(ranks, 16) + 1) if ranks % n == 0):
        for name in schedules:
            yield Pipeline(name, stages)


def varied(recipe: Recipe, **changes: Any) -> Recipe | None:
    """None if the table of refused combinations has it."""
    with suppress(RecipeError):
        return replace(recipe, **changes)
    return None
