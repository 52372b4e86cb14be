"""Bounds on a layout's time and memory, derived from the traces of one plain rank. Most layouts need no more."""

import math
from collections.abc import Callable
from dataclasses import replace

from optforge.estimate.estimator import Estimator
from optforge.estimate.simulated_step import SimulatedStep
from optforge.plan.space import Space, varied
from optforge.recipe.layout import Layout
from optforge.recipe.options.checkpointing import Checkpointing
from optforge.recipe.options.pipeline import Pipeline
from optforge.recipe.options.sharding import Sharding
from optforge.recipe.recipe import Recipe, runs_alone

TRUST = 0.8  # how far a bound trusts that blocks, or stages, are all alike
_BEST_SHARE = 0.87  # of a GPU's peak rate, that any kernel reaches
_COLLECTIVES_A_BLOCK = {"tensor": 8, "context": 4}  # over both passes, each of the block's input or more


class LowerBound:
    def __init__(
        self, estimator: Estimator, space: Space, ranks: int, step_of: Callable[[Recipe], SimulatedStep | None]
    ) -> None:
        self.estimator, self.space, self.ranks, self._step_of = estimator, space, ranks, step_of
        self._per_sample: dict[Recipe | None, tuple[float, float] | None] = {None: None}

    def arithmetic_ms(self, family: Recipe) -> float:
        """It needs no trace of its own. Infinite if the weights and their state alone do not fit."""
        if (size := self.space.size) is None or not self.estimator.on_gpu:
            return 0
        if self._spare_bytes(family, with_gradients=True) < 0:
            return math.inf
        rate = self.estimator.hardware.flops("fp8" if family.precision.in_float8 else family.precision.unit)
        rate *= _BEST_SHARE * max(1, self.estimator.hardware.arithmetic_speed)
        return 1e3 * size.flops * self.space.batch_size / self.ranks / rate

    def busy_ms(self, recipe: Recipe, samples: int) -> float:
        """With what its layout adds that nothing can hide."""
        layout = Layout.of(recipe, self.ranks)
        busy = (self._of_sample(recipe, recipe.checkpointing) or (0,))[0] * self.space.batch_size / self.ranks
        busy += self._sharing_ms(recipe, layout)
        settings, count = recipe.pipeline, self.space.batch_size / layout.data_ranks / samples
        idle = (settings.depth - 1) / (3 if settings.splits_backward else 1) / (settings.chunks or 1)
        busy *= 1 + (TRUST if settings.splits_backward else 1) * idle / count
        return (
            busy + self._reduce_ms(recipe, count) if layout.pipeline > 1 else max(busy, self._reduce_ms(recipe, count))
        )

    def excess_bytes(self, recipe: Recipe, samples: int) -> float:
        """The first stage of a pipeline keeps as much as all its stages do of one micro-batch."""
        layout = Layout.of(recipe, self.ranks)
        saved = (self._of_sample(recipe, recipe.checkpointing) or (0, 0))[1] * samples / layout.sample_ranks
        accumulates = samples * layout.data_ranks < self.space.batch_size
        return saved * (TRUST if layout.pipeline > 1 else 1) - self._spare_bytes(recipe, with_gradients=accumulates)

    def plain_step(self, family: Recipe, level: Checkpointing) -> SimulatedStep | None:
        plain = _plain(family, level)
        return self._step_of(plain) if plain else None

    def _of_sample(self, family: Recipe, level: Checkpointing) -> tuple[float, float] | None:
        """Milliseconds, and the bytes that are kept for the backward pass."""
        if (plain := _plain(family, level)) not in self._per_sample:
            self._per_sample[plain] = None
            if step := self.plain_step(family, level):
                saved = 0 if level.offloads else sum(step.simulation.traced.replay.saved_bytes) * step.simulation.scale
                self._per_sample[plain] = step.passes_cost().device_ms / step.samples, saved / step.samples
        return self._per_sample[plain]

    def _sharing_ms(self, family: Recipe, layout: Layout) -> float:
        if not family.is_model_parallel or not (step := self.plain_step(family, Checkpointing("full"))):
            return 0
        replay, collective_ms = step.simulation.traced.replay, step.simulation.cost_model.collective_ms
        kept = [nbytes for call, nbytes in zip(replay.calls, replay.saved_bytes, strict=True) if call in replay.blocks]
        narrowed = 2 if family.precision.is_mixed and not family.gathers_in_half else 1
        samples = self.space.batch_size / layout.data_ranks
        nbytes = min(kept, default=0) * step.simulation.scale / step.samples / narrowed * samples / layout.context
        ms = _COLLECTIVES_A_BLOCK["tensor"] * collective_ms("all_gather", nbytes, layout.tensor)
        ms += _COLLECTIVES_A_BLOCK["context"] * collective_ms("all_to_all", nbytes / layout.tensor, layout.context)
        return ms * len(kept) / layout.pipeline

    def _reduce_ms(self, recipe: Recipe, micro_batches: float) -> float:
        """What the ranks that share a weight send. A pipeline does so after its last backward pass."""
        layout, size, sharding = Layout.of(recipe, self.ranks), self.space.size, recipe.sharding
        if not (size and self.estimator.on_gpu and (step := self.plain_step(recipe, recipe.checkpointing))):
            return 0
        nbytes, collective_ms = (
            2 * size.trained / layout.pipeline / layout.tensor,
            step.simulation.cost_model.collective_ms,
        )
        if layout.pipeline > 1 or not sharding.frees_after_forward:
            return collective_ms("all_reduce", nbytes * sharding.sent_share, layout.weight_ranks, layout.tensor)
        units = max(1, len(step.simulation.traced.replay.blocks) * sharding.by_block)
        is_narrow = recipe.precision.in_float8
        each = collective_ms(
            "all_gather", nbytes / units / (1 + is_narrow), layout.shard * layout.context, layout.tensor
        )
        return 3 * units * each * micro_batches  # two gathers and a reduction

    def _spare_bytes(self, family: Recipe, with_gradients: bool) -> float:
        size, sharding, precision = self.space.size, family.sharding, family.precision
        layout = self.estimator.layout(family, self.ranks)
        if size is None or sharding.offloads:
            return math.inf
        width, computed = 2 if precision.stores_half else 4, 2 if precision.in_half else 4
        shards = 1 if sharding.keeps_full_weights else layout.shard * layout.context
        frozen = size.frozen * (0.5 if family.quantization.is_on else computed)
        held = (width * size.trained + frozen) / (shards if sharding.gathers_weights else 1)
        held += width * (size.state + with_gradients * size.trained) / shards
        if sharding.gathers_weights and shards > 1 and (layout.pipeline > 1 or not sharding.frees_after_forward):
            held += computed * size.trained + frozen  # they stay whole during a step
        if layout.pipeline > 1 and (shards > 1 or not with_gradients):
            held += width * size.trained
        return self.estimator.room_bytes(layout) - held / layout.pipeline / layout.tensor


def _plain(family: Recipe, level: Checkpointing) -> Recipe | None:
    """The same operators on whole samples."""
    sharding = replace(Sharding("full"), gather=family.sharding.gather) if family.gathers_in_half else Sharding("ddp")
    sharding = family.sharding if runs_alone(family) else sharding
    alone = {"pipeline": Pipeline(), "tensor_parallel": 1, "context_parallel": 1, "memory_limit_gb": None}
    return varied(family, sharding=sharding, checkpointing=level, micro_batch=None, **alone)
