"""Runs a step's micro-batches through a pipeline's schedule, in place of the loop in `Trainer.train_step`.

Every stage is given the same batch, and its data group is the ranks that hold the same stage. So each stage splits,
counts and pads as a run without a pipeline does. Only the last stage sees the loss, and afterwards sends its totals to
the others, so that all of them correct their gradients alike and report the same figures.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from optforge.batches.micro_batches import MicroBatch
from optforge.errors import RecipeError
from optforge.losses.counts import LossCounts, LossForm
from optforge.losses.interface import LossReport
from optforge.losses.normalizer import LossNormalizer
from optforge.parallel.pipeline.chunks import MicroBatchWork
from optforge.parallel.pipeline.stages import PipelineBackend
from optforge.parallel.sync.lockstep import Action, Message
from optforge.runtime.trees import as_arguments, signature_of
from optforge.techniques.fusions.optimizer import move_step_counts
from optforge.training.announcements import DIFFERENT_BATCHES
from optforge.training.passes import Passes
from optforge.training.update import Updater

ForwardAndLoss = Callable[[MicroBatch, LossCounts], Tensor]


class _StageMessage(NamedTuple):
    """What each stage of one pipeline tells the others before every call on the run."""

    action: float
    batch_checksum: float
    wants_stop: float


class PipelineRunner:
    """What a step does differently under a pipeline.

    Attributes:
        padded_micro_batches: How many padding micro-batches the schedule has needed so far, on all data ranks.
    """

    def __init__(self, passes: Passes, updater: Updater) -> None:
        assert isinstance(passes.backend, PipelineBackend)
        self.backend = passes.backend
        self.passes = passes
        self.updater = updater
        self.stages = self.backend.mesh.pipeline_group
        self.padded_micro_batches = 0
        self._has_checked_loss = False
        self._form_of_totals: LossForm | None = None  # As the last stage has last sent it.
        self._last_stage_is_checking = False

    def split_model(self, micro_batches: list[MicroBatch]) -> None:
        """Splits the model into stages, by a trace of the first micro-batch, unless that has happened already."""
        if self.backend.plan is not None:
            return
        inputs = self.passes.to_device(micro_batches[0]).inputs
        if self.passes.model_parallel:
            self.passes.model_parallel.choose_layout(as_arguments(inputs))
        self.backend.split(inputs, self.backend.settings.padded_count(len(micro_batches)))
        optimizer = self.updater.optimizer
        if any(group.get("fused") for group in optimizer.param_groups):
            move_step_counts(optimizer)

    def run(
        self,
        micro_batches: list[MicroBatch],
        loss_counts: LossCounts,
        normalizer: LossNormalizer,
        forward_and_loss: ForwardAndLoss,
    ) -> None:
        """Runs the forward passes, and in an update the backward passes too. Afterwards every stage has the totals."""
        self.split_model(micro_batches)
        micro_batches = self._padded_for_schedule(micro_batches)
        normalizer.expect(micro_batches)
        works = self._work_for(micro_batches, loss_counts, forward_and_loss)
        if loss_counts.training and not self._has_checked_loss:
            self._run_and_check_loss(works)
        else:
            self._run_schedule(works, loss_counts.training, on_output=None)
        self._copy_totals_from_last_stage(loss_counts, normalizer.is_checking)

    def check_stages_agree(self, action: Action, batch_checksum: float) -> None:
        """Raises unless all stages make the same call on the same batch. It also spreads any stage's wish to stop."""
        lockstep = self.backend.lockstep
        rows = self.stages.exchange(*_StageMessage(action, batch_checksum, lockstep.wants_stop))
        messages = [_StageMessage(*row) for row in rows]
        lockstep.passes_on_stop = any(message.wants_stop for message in messages)
        if len({message.action for message in messages}) > 1:
            raise lockstep.disagreement([Message(Action(int(message.action)), ()) for message in messages])
        if len({message.batch_checksum for message in messages}) > 1:
            raise RecipeError(f"The stages of one pipeline {DIFFERENT_BATCHES}")

    def copy_report_from_last_stage(self, report: LossReport) -> None:
        """After a checked update or evaluation, gives every stage what the last has found out about the loss."""
        if self._last_stage_is_checking:
            found: LossReport = self.stages.broadcast(report, self.stages.size - 1)
            report.description = found.description
            report.difference = found.difference
            report.mismatch = found.mismatch

    def _padded_for_schedule(self, micro_batches: list[MicroBatch]) -> list[MicroBatch]:
        """A schedule may need a least number of micro-batches, or a multiple of the stages."""
        missing = self.backend.settings.padded_count(len(micro_batches)) - len(micro_batches)
        self.padded_micro_batches += missing * self.backend.mesh.data_group.size
        return micro_batches + [replace(micro_batches[-1], is_padding=True) for _ in range(missing)]

    def _work_for(
        self, micro_batches: list[MicroBatch], loss_counts: LossCounts, forward_and_loss: ForwardAndLoss
    ) -> list[MicroBatchWork]:
        """Returns, for each micro-batch, its route through the stages and the functions that a stage calls."""
        routes = {}

        def find_routes() -> None:
            one_of_each_shape = {signature_of(micro_batch.inputs): micro_batch for micro_batch in micro_batches}
            for signature, micro_batch in one_of_each_shape.items():
                routes[signature] = self.backend.route(self.passes.to_device(micro_batch).inputs)

        self.backend.mesh.all_ranks.on_each(find_routes)  # If one rank's shapes are refused, all ranks raise.
        works = []
        for micro_batch in micro_batches:
            forward = functools.partial(self._forward, micro_batch)
            loss = functools.partial(self._loss, micro_batch, loss_counts, forward_and_loss)
            works.append(MicroBatchWork(routes[signature_of(micro_batch.inputs)], forward, loss))
        return works

    def _forward(self, micro_batch: MicroBatch) -> Any:
        """What every stage but the last runs."""
        with self.passes.running(micro_batch) as on_device:
            return self.passes.output(*as_arguments(on_device.inputs))

    def _loss(self, micro_batch: MicroBatch, loss_counts: LossCounts, forward_and_loss: ForwardAndLoss) -> Tensor:
        """What the last stage runs."""
        with self.passes.running(micro_batch) as on_device:
            return self.updater.scaled(forward_and_loss(on_device, loss_counts))

    def _run_schedule(
        self, works: list[MicroBatchWork], training: bool, on_output: Callable[[Any], None] | None
    ) -> None:
        for chunk in self.backend.runner.chunks:
            chunk.on_output = on_output
        with self.passes.in_scope():
            self.backend.runner.run(works, training)

    def _run_and_check_loss(self, works: list[MicroBatchWork]) -> None:
        """Runs the first update, and refuses a loss that reads a weight which lies on another stage."""
        foreign_weights: list[str] = []

        def note_foreign_weight(output: Any) -> None:
            name = self.backend.foreign_weight_in(output)
            if name:
                foreign_weights.append(name)

        self._run_schedule(works, training=True, on_output=note_foreign_weight)
        for names in self.backend.mesh.all_ranks.gather(foreign_weights):
            if names:
                raise RecipeError(
                    f"The loss reads {names[0]}, which another stage holds. Use the optimizer's weight_decay for a "
                    "penalty, or pipeline=none."
                )
        self._has_checked_loss = True

    def _copy_totals_from_last_stage(self, loss_counts: LossCounts, is_checking: bool) -> None:
        """The form of the totals has to be pickled, so it is sent only when it changes."""
        last = self.stages.size - 1
        by_stage = self.stages.exchange(loss_counts.form != self._form_of_totals, is_checking)
        form_has_changed, last_stage_is_checking = by_stage[last]
        self._last_stage_is_checking = bool(last_stage_is_checking)
        if form_has_changed:
            self._form_of_totals = self.stages.broadcast(loss_counts.form, last)
        assert self._form_of_totals is not None
        loss_counts.take_from_last_stage(self.stages, self._form_of_totals)
