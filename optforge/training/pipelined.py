"""The trainer of a pipeline, whose micro-batches go through a schedule and not through a loop."""

import zlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from optforge.backends.lockstep import Action, Message
from optforge.backends.pipeline.backend import PipelineBackend
from optforge.backends.pipeline.pieces import Route, Work
from optforge.backends.pipeline.schedules import padded_count
from optforge.errors import RecipeError
from optforge.runtime.trees import as_arguments, layout, tensors_in
from optforge.training.passes import Passes
from optforge.training.pieces import Piece, Splitter
from optforge.training.tally import Tally
from optforge.training.trainer import Trainer
from optforge.training.update import Updater
from optforge.training.weigher import Weigher
from optforge.transforms.fusion import move_step_counts

_COMPARED_BATCHES = 3  # by their content; later ones only by their shapes


class PipelineTrainer(Trainer):
    """Its `world` is the ranks that hold one stage, so each stage settles uneven data as a plain run does."""

    backend: PipelineBackend

    def __init__(self, passes: Passes, split: Splitter, updater: Updater, holds_logits: bool) -> None:
        super().__init__(passes, split, updater)
        self._holds_logits = holds_logits
        self._checksum = 0
        self._has_trained = False
        self._form: Any = None  # of the last stage's totals
        self._last_stage_checks = False
        self._batches_to_compare = _COMPARED_BATCHES

    def prepare(self, pieces: list[Piece]) -> None:
        """Splits the model, if that has not happened yet."""
        if self.backend.plan is None:
            count = padded_count(self.backend.settings, len(pieces))
            self.backend.split(self.passes.placed(pieces[0]).inputs, count, self._holds_logits)
            if any(group.get("fused") for group in self.updater.optimizer.param_groups):
                move_step_counts(self.updater.optimizer)

    def accumulate(self, pieces: list[Piece]) -> None:
        assert self.tally is not None
        self._run(pieces, self.tally, training=True)

    def score_all(self, pieces: list[Piece], tally: Tally) -> None:
        with torch.no_grad():
            self._run(pieces, tally, training=False)
        self.backend.release()

    def meet(self, action: Action, *values: float) -> list[Message]:
        checksum, self._checksum = self._checksum, 0
        rows = self.backend.along.exchange(action, checksum, self.lockstep.wants_stop)
        self.lockstep.passes_on_stop = any(row[2] for row in rows)
        if len({row[0] for row in rows}) > 1:
            raise self.lockstep.disagreement([Message(Action(int(row[0])), ()) for row in rows])
        if len({row[1] for row in rows}) > 1:
            raise RecipeError(
                "The stages of one pipeline were given different batches. Choose each rank's share by run.data_rank, "
                "not by its rank, and draw any random augmentation from a generator of its own."
            )
        return super().meet(action, *values)

    def _announce(self, action: Action, pieces: list[Piece]) -> list[Message]:
        batch = [(piece.inputs, piece.target) for piece in pieces]
        self._checksum = zlib.crc32(repr([tensor.shape for tensor in tensors_in(batch)]).encode())
        self._batches_to_compare -= 1
        for tensor in tensors_in(batch) if self._batches_to_compare >= 0 else ():
            if tensor.is_cpu:
                content = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy()
                self._checksum = zlib.crc32(content, self._checksum)  # type: ignore[arg-type]
        return super()._announce(action, pieces)

    def _is_whole(self, pieces: list[Piece]) -> bool:
        return False

    def _conclude(self, weigher: Weigher, tally: Tally, any_met_new_term: bool) -> None:
        super()._conclude(weigher, tally, any_met_new_term)
        if self._last_stage_checks:
            along, checks = self.backend.along, weigher.checks
            found = weigher.description, checks.difference, checks.warning
            weigher.description, checks.difference, warning = along.broadcast(found, along.size - 1)
            if warning:
                checks.warn(warning)

    def _take_totals(self, tally: Tally) -> None:
        """From the last stage, which alone sees the loss."""
        along = self.backend.along
        has_changed, checks = along.exchange(tally.form != self._form, self.weigher.is_checking)[-1]
        self._last_stage_checks = bool(checks)
        if has_changed:
            self._form = along.broadcast(tally.form, along.size - 1)
        tally.take_from(along, along.size - 1, self._form)

    def _run(self, pieces: list[Piece], tally: Tally, training: bool) -> None:
        backend, everyone = self.backend, self.backend.setup.everyone
        self.prepare(pieces)
        padding = padded_count(backend.settings, len(pieces)) - len(pieces)
        self.padded_pieces += padding * self.world.size
        pieces = [*pieces, *[replace(pieces[-1], padding=True)] * padding]
        self.weigher.expect(pieces)
        works: list[Work] = []

        def find_routes() -> None:
            shapes = {layout(piece.inputs): piece for piece in pieces}
            routes = {key: backend.route(self.passes.placed(piece).inputs) for key, piece in shapes.items()}
            works.extend(self._work(piece, routes[layout(piece.inputs)], tally) for piece in pieces)

        everyone.on_each(find_routes)
        foreign: list[str | None] = []
        for piece in backend.runner.pieces:
            watching = training and not self._has_trained
            piece.on_output = (lambda output: foreign.append(backend.foreign_weight_in(output))) if watching else None
        with self.passes.in_scope():
            backend.runner.run(works, training)
        if training and not self._has_trained:
            for name in filter(None, everyone.gather(next(filter(None, foreign), None))):
                raise RecipeError(
                    f"The loss reads {name}, which another stage holds. Use the optimizer's weight_decay for a "
                    "penalty, or pipeline=none."
                )
            self._has_trained = True
        self._take_totals(tally)

    def _work(self, piece: Piece, route: Route, tally: Tally) -> Work:
        def forward() -> Any:
            with self.passes.running(piece) as placed:
                return self.passes.output(*as_arguments(placed.inputs))

        def loss() -> Tensor:
            with self.passes.running(piece) as placed:
                return self.updater.scaled(self.weighted_loss(placed, tally))

        return Work(route, forward, loss)
