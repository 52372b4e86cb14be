"""The recipes that a plan may choose from."""

import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from optforge.batches.micro_batches import micro_batch_size
from optforge.errors import RecipeError
from optforge.recipe.hardware import Hardware
from optforge.recipe.layout import Layout
from optforge.recipe.options.checkpointing import Checkpointing
from optforge.recipe.options.model_parallel import model_parallel_options
from optforge.recipe.options.option import Machine, PlanScope
from optforge.recipe.recipe import Recipe, check_hardware, options_of

_OF_THE_LAYOUT = ("sharding", "pipeline", "tensor_parallel", "context_parallel")


class ModelSize(NamedTuple):
    """In elements, and for one sample."""

    trained: int
    frozen: int
    state: float  # of the optimizer, as if all were fp32
    flops: float
    tokens: float


@dataclass(frozen=True)
class Space:
    base: Recipe
    fixed: Collection[str]
    batch_size: int
    allow_lossy: bool = False
    keeps_split: bool = False  # for a model whose samples are coupled
    can_capture: bool = True
    is_survey: bool = False  # of many GPUs, which has time for the main techniques only
    size: ModelSize | None = None

    def families(self, hardware: Hardware, ranks: int) -> list[Recipe]:
        """All that is left to choose in each is its checkpointing and micro-batch. Raises why, if there is none."""
        scope = PlanScope(hardware.machine, ranks, self.allow_lossy, self.keeps_split, self.can_capture, self.is_survey)
        scope = scope._replace(is_mostly_frozen=bool(self.size and self.size.frozen > self.size.trained))
        offered: dict[str, Any] = {group: each.plan_options(scope) for group, each in options_of(self.base).items()}
        offered |= model_parallel_options(
            scope, hardware.gpus_per_node, self.batch_size, self.size.tokens if self.size else 0
        )
        free = {key: values for key, values in offered.items() if values and key not in {*self.fixed, "checkpointing"}}
        refusals: list[RecipeError] = []

        def allowed(base: Recipe, keys: list[str], check: Callable[[Recipe], bool]) -> Iterator[Recipe]:
            for values in itertools.product(*(free[key] for key in keys)):
                try:
                    if check(recipe := replace(base, **dict(zip(keys, values, strict=True)))):
                        yield recipe
                except RecipeError as error:
                    refusals.append(error)

        def has_layout(recipe: Recipe) -> bool:
            (layout := Layout.of(recipe, ranks, hardware.gpus_per_node)).check_batch(self.batch_size)
            fills_stages = "pipeline" in self.fixed or self.batch_size >= layout.data_ranks * layout.pipeline
            return fills_stages and ("sharding" in self.fixed or _is_distinct(recipe, layout))

        def runs(recipe: Recipe) -> bool:
            check_hardware(recipe, hardware.machine)
            return True

        layouts = allowed(self.base, [key for key in free if key in _OF_THE_LAYOUT], has_layout)
        found = [each for base in layouts for each in allowed(base, [k for k in free if k not in _OF_THE_LAYOUT], runs)]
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
    if layout.pipeline == 1 and layout.tensor > 1 and layout.weight_ranks == 1:
        return not sharding.is_on
    if layout.pipeline == 1:
        return not sharding.is_hybrid or min(layout.shard, layout.replicate) > 1
    return (
        sharding.keeps_full_weights or sharding.frees_after_forward if layout.weight_ranks > 1 else not sharding.is_on
    )


def varied(recipe: Recipe, **changes: Any) -> Recipe | None:
    """None if that combination is refused."""
    with suppress(RecipeError):
        return replace(recipe, **changes)
    return None
