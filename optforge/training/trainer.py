"""Accumulates, updates and evaluates, with all ranks together even when their data is uneven."""

import functools
import gc
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from optforge.backends.lockstep import Action, Message
from optforge.backends.optimizers import needs_closure
from optforge.errors import RecipeError
from optforge.runtime.devices import scalar
from optforge.runtime.memory import is_out_of_memory
from optforge.training.passes import Passes
from optforge.training.pieces import Piece, Sizer, Splitter
from optforge.training.scoring import Scored
from optforge.training.tally import Evaluation, Tally
from optforge.training.update import StepResult, Updater
from optforge.training.weigher import Weigher

_TRAINING = (Action.STEP, Action.MICROBATCHES, Action.UPDATE)


class Trainer:
    def __init__(self, passes: Passes, split: Splitter, updater: Updater) -> None:
        self.passes, self.split, self.updater = passes, split, updater
        self.backend = passes.backend
        self.world, self.lockstep = self.backend.world, self.backend.setup.lockstep
        self.needs_closure = needs_closure(updater.optimizer)
        self.tally: Tally | None = None  # of the update in progress
        half = passes.dtypes.compute != torch.float32
        # A loop of the user's own may have another loss than loss_fn.
        self.weigher, self._loop_weigher = (Weigher(self.world, split, half, self._reach_loss) for _ in range(2))
        self.last_weigher = self.weigher  # of the latest update
        self.padded_pieces = 0
        self.joined_updates = 0

    def step(self, inputs: Any, target: Any) -> StepResult:
        if self.needs_closure:
            return self._step_with_closure(inputs, target)
        if callable(self.split.micro_batch) and self.backend.name == "single":
            self._accumulate_halving(self.split.micro_batch, inputs, target)
        else:
            self.accumulate(self.start(Action.STEP, inputs, target))
        return self.update()

    def start(self, action: Action, inputs: Any, target: Any) -> list[Piece]:
        """This rank's pieces, as many as on every other rank."""
        pieces = self.split(inputs, target)
        return self._start(action, pieces, self._announce(action, pieces))

    def accumulate(self, pieces: list[Piece]) -> None:
        assert self.tally is not None
        for index, piece in enumerate(pieces, 1):
            with self.passes.running(piece) as placed:
                self.passes.backward(self.updater.scaled(self.weighted_loss(placed, self.tally)), index == len(pieces))

    def weighted_loss(self, placed: Piece, tally: Tally) -> Tensor:
        weigh = functools.partial(self.weigher.weigh_output, tally, placed)
        return self.passes.loss(placed, weigh, traces_model=self.weigher.is_in_model)

    def backward(self, placed: Piece, scored: Scored, last: bool) -> None:
        """For a loop of the user's own."""
        assert self.tally is not None
        self.passes.backward(self.updater.scaled(self._loop_weigher.weigh_loss(self.tally, placed, scored)), last)

    def update(self) -> StepResult:
        return self._update(self.meet(Action.UPDATE, *self._update_summary()))

    def discard(self) -> None:
        """Drop a half-finished update, so that nothing of it reaches the next."""
        self.tally = None
        self.backend.clear_gradients()

    def finish_tally(self, messages: list[Message]) -> tuple[bytes, Tally]:
        """The parameters that any rank used, and the tally of the update."""
        assert self.tally is not None
        used, changed = self.backend.usage(), self.passes.buffers.changes()
        if len({message.values[0] for message in messages}) > 1:
            reports = self.world.gather((used, changed, self.tally.metric_names))
            if any(report[2] != self.tally.metric_names or len(report[0]) != len(used) for report in reports):
                raise RecipeError(
                    "The ranks differ in their metrics or trainable parameters. Keep them the same on all."
                )
            used, changed = (bytes(map(max, zip(*(r[part] for r in reports), strict=True))) for part in (0, 1))
        self.tally.sums = any(message.values[1] for message in messages)
        self._conclude(self.last_weigher, self.tally, any(message.values[2] for message in messages))
        self.passes.buffers.finish(changed)
        tally, self.tally = self.tally, None
        return used, tally

    def evaluate(self, batches: Iterable[tuple[Any, Any]]) -> Evaluation:
        tally, ran = self.weigher.begin(1.0, training=False), False
        modes = {module: module.training for module in self.passes.model.modules()}
        try:
            for pieces in self._evaluation_rounds(batches):
                self.passes.model.eval()
                self.score_all(pieces, tally)
                ran = True
        finally:
            for module, training in modes.items():
                module.training = training
        if not ran:
            raise RecipeError("run.evaluate got no batch on any rank. An iterator that was used up is empty.")
        self._conclude(self.weigher, tally, False)
        return tally.finish()[0]

    def score_all(self, pieces: list[Piece], tally: Tally) -> None:
        self.weigher.expect(pieces)
        for piece in pieces:
            with torch.no_grad(), self.passes.running(piece) as placed:
                self.weighted_loss(placed, tally)

    def meet(self, action: Action, *values: float) -> list[Message]:
        """Tell the others what this rank is about to do. While they are still training, train along with no data."""
        while True:
            messages = self.lockstep.say(action, *values)
            actions = {message.action for message in messages}
            lead = min(actions)
            follows_training = lead in _TRAINING and not {Action.STEP, Action.MICROBATCHES} <= actions
            follows_evaluation = actions == {Action.EVALUATE, Action.FINISH_EVALUATING}
            if len(actions) > 1 and not (follows_evaluation or (follows_training and not self.needs_closure)):
                raise self.lockstep.disagreement(messages)
            if action is lead or follows_evaluation:
                return messages
            self._join(lead, messages, action)

    def _accumulate_halving(self, sizer: Sizer, inputs: Any, target: Any) -> None:
        """A try that runs out of memory leaves nothing behind: no gradient, random number or change of a buffer."""
        device = self.world.device
        before = torch.get_rng_state(), torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        restore_buffers = self.passes.buffers.snapshot()
        while True:
            try:
                self.accumulate(self.start(Action.STEP, inputs, target))
                return
            except (RuntimeError, MemoryError) as error:
                self.discard()
                if not is_out_of_memory(error) or not sizer.halve(inputs, target):
                    raise
            gc.collect()  # the traceback held the activations
            restore_buffers()
            torch.set_rng_state(before[0])
            if before[1] is not None:
                torch.cuda.empty_cache()
                torch.cuda.set_rng_state(before[1], device)

    def _join(self, lead: Action, messages: list[Message], waiting_at: Action) -> None:
        if lead is Action.UPDATE:
            if not self.joined_updates:
                warnings.warn(
                    f"Rank {self.world.rank} is at run.{waiting_at.name.lower()} while others still train. It joins "
                    "their updates with no data. If it did not run out of data, make that call on every rank.",
                    stacklevel=2,
                )
            self.joined_updates += 1
            self._update(messages)
            return
        with torch.enable_grad():
            pieces = self._start(lead, [], messages)
            if lead is Action.STEP:
                self.accumulate(pieces)
                return
            for index, piece in enumerate(pieces, 1):
                with self.passes.running(piece) as placed:
                    self.backward(placed, Scored(self.passes.zero_loss(placed)), last=index == len(pieces))

    def _announce(self, action: Action, pieces: list[Piece]) -> list[Message]:
        return self.meet(action, len(pieces), sum(piece.nominal for piece in pieces))

    def _start(self, action: Action, pieces: list[Piece], messages: list[Message]) -> list[Piece]:
        pieces, nominal = self._equalised(action, pieces, messages)
        if self.tally is None:
            self.last_weigher = self.weigher if action is Action.STEP else self._loop_weigher
            self.tally = self.last_weigher.begin(nominal, alone=action is Action.STEP and self._is_whole(pieces))
            self.passes.buffers.start()
        self.last_weigher.expect(pieces)
        return pieces

    def _is_whole(self, pieces: list[Piece]) -> bool:
        """Whether the loss needs no weight."""
        return len(pieces) == self.world.size == 1 and not isinstance(pieces[0].count, Mapping)

    def _equalised(self, action: Action, pieces: list[Piece], messages: list[Message]) -> tuple[list[Piece], float]:
        rows = [message.values[:2] if message.action is action else (0, 0) for message in messages]
        sizes, nominals = ([*column] for column in zip(*rows, strict=True))
        if not any(sizes):
            raise RecipeError("The batch is empty on every rank. Pass inputs with at least one sample.")
        model = pieces[0] if pieces else None
        if not all(sizes):
            donor = sizes.index(max(sizes))
            model = self.world.broadcast(pieces[0].to(torch.device("cpu")) if self.world.rank == donor else None, donor)
        most = int(max(sizes))
        self.lockstep.expect_passes(action, most)
        self.padded_pieces += int(most * len(sizes) - sum(sizes))
        assert model is not None
        return [*pieces, *[replace(model, padding=True)] * (most - len(pieces))], sum(nominals)

    def _reach_loss(self) -> None:
        """A rank that has skipped a sharded block must be found out before it waits for the others' counts."""
        self.lockstep.take_turn(Action.BACKWARD, 0)

    def _conclude(self, weigher: Weigher, tally: Tally, any_met_new_term: bool) -> None:
        weigher.conclude(tally, any_met_new_term)

    def _update_summary(self) -> tuple[float, float, float]:
        assert self.tally is not None
        facts = self.backend.usage() + self.passes.buffers.changes() + repr(self.tally.metric_names).encode()
        return zlib.crc32(facts), self.tally.sums, self.last_weigher.met_new_term

    def _update(self, messages: list[Message]) -> StepResult:
        if any(message.action is not Action.UPDATE for message in messages):
            messages = self.lockstep.say(Action.UPDATE, *self._update_summary())  # now with the ranks that joined
        means, norm = self.updater.apply(*self.finish_tally(messages))
        skipped = norm is None or self.updater.overflowed(norm)
        self.updater.conclude(skipped)
        norm = scalar(float("inf"), self.world.device) if norm is None else norm
        return StepResult(means.loss, norm, means.metrics, skipped)

    def _step_with_closure(self, inputs: Any, target: Any) -> StepResult:
        results = []

        def closure() -> Tensor:
            self.backend.clear_gradients()
            self.accumulate(self.start(Action.STEP, inputs, target))
            used, tally = self.finish_tally(self.meet(Action.UPDATE, *self._update_summary()))

            def prepare() -> None:
                means, norm, factor = self.updater.measure(tally)
                self.updater.rescale(factor)
                results.append(StepResult(means.loss, norm, means.metrics, False))

            self.backend.step(used, prepare)
            return results[-1].loss

        self.updater.optimizer.step(closure)  # type: ignore[arg-type]
        self.backend.clear_gradients()
        self.updater.conclude(False)
        return results[0]

    def _evaluation_rounds(self, batches: Iterable[tuple[Any, Any]]) -> Iterator[list[Piece]]:
        for inputs, target in batches:
            pieces = self.split(inputs, target)
            if pieces:
                yield self._equalised(Action.EVALUATE, pieces, self._announce(Action.EVALUATE, pieces))[0]
        while True:
            messages = self.meet(Action.FINISH_EVALUATING)
            if all(message.action is Action.FINISH_EVALUATING for message in messages):
                return
            yield self._equalised(Action.EVALUATE, [], messages)[0]
