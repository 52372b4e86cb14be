"""The recipes that a plan may choose from."""

import itertools
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from optforge.errors import RecipeError
from optforge.recipe.hardware import Hardware
from optforge.recipe.layout import Layout
from optforge.recipe.options.checkpointing import Checkpointing
from optforge.recipe.options.option import Machine, PlanScope
from optforge.recipe.recipe import Recipe, check_hardware, options_of
from optforge.training.micro_batches import micro_batch_size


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
        scope = PlanScope(hardware.machine, ranks, self.allow_lossy, self.keeps_split, self.can_capture, self.is_survey)
        offered = {group: each.plan_options(scope) for group, each in options_of(self.base).items()}
        choices = {group: values for group, values in offered.items() if values and group != "checkpointing"}
        options: Any = [[getattr(self.base, key)] if key in self.fixed else values for key, values in choices.items()]
        found, refusals = [], []
        for values in itertools.product(*options):
            try:
                recipe = replace(self.base, **dict(zip(choices, values, strict=True)))
                check_hardware(recipe, hardware.machine)
                (layout := Layout.of(recipe, ranks)).check_batch(self.batch_size)
                if "sharding" in self.fixed or _is_distinct(recipe, layout):
                    found.append(recipe)
            except RecipeError as error:
                refusals.append(error)
        if not found:
            raise refusals[0]
        return found

    def checkpointings(self) -> list[Checkpointing]:
        """From the fastest to the smallest."""
        if "checkpointing" in self.fixed:
            return [self.base.checkpointing]
        return Checkpointing.plan_options(PlanScope(Machine(False), 1))

    def micro_batches(self, family: Recipe, ranks: int) -> list[Any]:
        """From the largest down: the share's divisors, and its halvings, which may leave a short last piece."""
        if "micro_batch" in self.fixed or self.keeps_split:
            return [self.base.micro_batch]
        layout = Layout.of(family, ranks)
        share, depth = self.batch_size // layout.data_ranks, layout.pipeline
        sizes = {n for n in range(1, share + 1) if share % n == 0} | {-(-share >> n) for n in range(share.bit_length())}
        kept: list[int] = []
        for size in sorted(sizes, reverse=True):
            if size * depth <= max(share, depth) and (not kept or size <= 0.75 * kept[-1]):
                kept.append(size)
        return [None if size == micro_batch_size(None, share, depth) else size for size in kept]


def _is_distinct(recipe: Recipe, layout: Layout) -> bool:
    """A stage on one rank has nothing to shard, and on several all of FSDP2's options do the same."""
    sharding = recipe.sharding
    if layout.pipeline == 1:
        return True
    return sharding.keeps_whole or sharding.frees_after_forward if layout.data_ranks > 1 else not sharding.is_on


def varied(recipe: Recipe, **changes: Any) -> Recipe | None:
    """None if that combination is refused."""
    with suppress(RecipeError):
        return replace(recipe, **changes)
    return None
