"""The trainer of a pipeline, whose micro-batches go through a schedule and not through a loop."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from optforge.batches.micro_batches import MicroBatch, Splitter
from optforge.errors import RecipeError
from optforge.losses.counts import LossCounts
from optforge.losses.normalizer import LossNormalizer
from optforge.parallel.pipeline.chunks import MicroBatchWork, Route
from optforge.parallel.pipeline.stages import PipelineBackend
from optforge.parallel.sync.lockstep import Action, Message
from optforge.runtime.trees import as_arguments, signature_of
from optforge.techniques.fusions.switches import move_step_counts
from optforge.training.passes import Passes
from optforge.training.trainer import DIFFERENT_BATCHES, Trainer
from optforge.training.update import Updater


class PipelineTrainer(Trainer):
    """Its `data_group` is the ranks that hold one stage, so each stage settles uneven data as a plain run does."""

    backend: PipelineBackend

    def __init__(self, passes: Passes, split: Splitter, updater: Updater) -> None:
        super().__init__(passes, split, updater)
        self._checksum = 0
        self._has_trained = False
        self._form: Any = None  # of the last stage's totals
        self._last_stage_checks = False

    def prepare(self, micro_batches: list[MicroBatch]) -> None:
        """Splits the model, if that has not happened yet."""
        if self.backend.plan is None:
            count = self.backend.settings.padded_count(len(micro_batches))
            inputs = self.passes.placed(micro_batches[0]).inputs
            if self.backend.sharing:
                self.backend.sharing.settle(as_arguments(inputs))
            self.backend.split(inputs, count)
            if any(group.get("fused") for group in self.updater.optimizer.param_groups):
                move_step_counts(self.updater.optimizer)

    def accumulate(self, micro_batches: list[MicroBatch]) -> None:
        assert self.loss_counts is not None
        self._run(micro_batches, self.loss_counts, training=True)

    def score_all(self, micro_batches: list[MicroBatch], loss_counts: LossCounts) -> None:
        with torch.no_grad():
            self._run(micro_batches, loss_counts, training=False)
        self.backend.release()

    def meet(self, action: Action, *values: float) -> list[Message]:
        checksum, self._checksum = self._checksum, 0
        rows = self.backend.pipeline_group.exchange(action, checksum, self.lockstep.wants_stop)
        self.lockstep.passes_on_stop = any(row[2] for row in rows)
        if len({row[0] for row in rows}) > 1:
            raise self.lockstep.disagreement([Message(Action(int(row[0])), ()) for row in rows])
        if len({row[1] for row in rows}) > 1:
            raise RecipeError(f"The stages of one pipeline {DIFFERENT_BATCHES}")
        return super().meet(action, *values)

    def _announce(self, action: Action, micro_batches: list[MicroBatch]) -> list[Message]:
        checksum = self._checksum = self.checksum_of(micro_batches)
        nominal = sum(micro_batch.nominal for micro_batch in micro_batches)
        return self.meet(action, len(micro_batches), nominal, checksum)

    def _is_whole(self, micro_batches: list[MicroBatch]) -> bool:
        return False

    def _conclude(self, normalizer: LossNormalizer, loss_counts: LossCounts, any_met_new_term: bool) -> None:
        super()._conclude(normalizer, loss_counts, any_met_new_term)
        if self._last_stage_checks:
            pipeline_group, checks = self.backend.pipeline_group, normalizer.checks
            found = normalizer.description, checks.difference, checks.mismatch
            found = pipeline_group.broadcast(found, pipeline_group.size - 1)
            normalizer.description, checks.difference, checks.mismatch = found

    def _take_totals(self, loss_counts: LossCounts) -> None:
        """From the last stage, which alone sees the loss."""
        pipeline_group = self.backend.pipeline_group
        has_changed, checks = pipeline_group.exchange(loss_counts.form != self._form, self.normalizer.is_checking)[-1]
        self._last_stage_checks = bool(checks)
        if has_changed:
            self._form = pipeline_group.broadcast(loss_counts.form, pipeline_group.size - 1)
        loss_counts.take_from(pipeline_group, pipeline_group.size - 1, self._form)

    def _run(self, micro_batches: list[MicroBatch], loss_counts: LossCounts, training: bool) -> None:
        backend, all_ranks = self.backend, self.backend.mesh.all_ranks
        self.prepare(micro_batches)
        padding = backend.settings.padded_count(len(micro_batches)) - len(micro_batches)
        self.padded_micro_batches += padding * self.data_group.size
        micro_batches = [*micro_batches, *[replace(micro_batches[-1], padding=True)] * padding]
        self.normalizer.expect(micro_batches)
        works: list[MicroBatchWork] = []

        def find_routes() -> None:
            shapes = {signature_of(micro_batch.inputs): micro_batch for micro_batch in micro_batches}
            routes = {key: backend.route(self.passes.placed(micro_batch).inputs) for key, micro_batch in shapes.items()}
            works.extend(self._work(each, routes[signature_of(each.inputs)], loss_counts) for each in micro_batches)

        all_ranks.on_each(find_routes)
        foreign: list[str | None] = []
        for chunk in backend.runner.chunks:
            watching = training and not self._has_trained
            chunk.on_output = (lambda output: foreign.append(backend.foreign_weight_in(output))) if watching else None
        with self.passes.in_scope():
            backend.runner.run(works, training)
        if training and not self._has_trained:
            for name in filter(None, all_ranks.gather(next(filter(None, foreign), None))):
                raise RecipeError(
                    f"The loss reads {name}, which another stage holds. Use the optimizer's weight_decay for a "
                    "penalty, or pipeline=none."
                )
            self._has_trained = True
        self._take_totals(loss_counts)

    def _work(self, micro_batch: MicroBatch, route: Route, loss_counts: LossCounts) -> MicroBatchWork:
        def forward() -> Any:
            with self.passes.running(micro_batch) as placed:
                return self.passes.output(*as_arguments(placed.inputs))

        def loss() -> Tensor:
            with self.passes.running(micro_batch) as placed:
                return self.updater.scaled(self.weighted_loss(placed, loss_counts))

        return MicroBatchWork(route, forward, loss)
