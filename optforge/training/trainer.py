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

from optforge.batches.micro_batches import MicroBatch, Sizer, Splitter
from optforge.errors import GivenUpError, RecipeError
from optforge.losses.counts import Evaluation, LossCounts
from optforge.losses.normalizer import LossNormalizer
from optforge.losses.rule import STATE_TERMS
from optforge.losses.scoring import Scored
from optforge.parallel.sync.lockstep import Action, Message
from optforge.runtime.memory import is_out_of_memory
from optforge.runtime.trees import tensors_in
from optforge.training.exactness import Exactness, InexactUpdateError
from optforge.training.gradient_cache import GradientCache
from optforge.training.passes import Passes
from optforge.training.update import StepResult, Updater

_TRAINING = (Action.STEP, Action.MICROBATCHES, Action.UPDATE)
_NEW_TERM = 1  # these two flags share one number of a message
_GUESSED_COUNTS = 2
_COMPARED_BATCHES = 3  # by their content; later ones only by their shapes
DIFFERENT_BATCHES = (
    "were given different batches. Choose each rank's share by run.data_rank, not by its rank, and draw any random "
    "augmentation from a generator of its own."
)


class Trainer:
    """Owns the update in progress: its micro-batches, their weights, and keeping the ranks in step."""

    def __init__(self, passes: Passes, split: Splitter, updater: Updater) -> None:
        self.passes, self.split, self.updater = passes, split, updater
        self.backend, self.device = passes.backend, passes.backend.device
        self.data_group, self.lockstep = self.backend.data_group, self.backend.lockstep
        half = passes.dtypes.compute != torch.float32
        # A loop of the user's own may have another loss than loss_fn.
        self.normalizer, self._loop_weigher = (
            LossNormalizer(self.data_group, split, half, self._reach_loss) for _ in range(2)
        )
        self.last_normalizer = self.normalizer  # of the latest update
        self.exactness = Exactness(passes)
        self._gradient_cache = GradientCache(passes, updater)
        self.is_caching = False  # in the latest update
        self._caches_next = False  # the redoing of an update
        self.padded_micro_batches = 0
        self.joined_updates = 0
        self._sharers, self._batches_to_compare = self.backend.mesh.layout.sample_ranks, _COMPARED_BATCHES

    @property
    def loss_counts(self) -> LossCounts | None:
        """Of the update in progress."""
        return self.updater.loss_counts

    def step(self, inputs: Any, target: Any) -> StepResult:
        if not self.updater.needs_closure:
            return self.updater.conclude(self.step_on_device(inputs, target))
        results = []

        def closure() -> Tensor:
            self.backend.clear_gradients()
            results.append(self.step_on_device(inputs, target))
            return results[-1].loss

        with self.updater.stepping():
            self.updater.optimizer.step(closure)  # type: ignore[arg-type]
        self.backend.clear_gradients()
        return self.updater.conclude(results[0])

    def step_on_device(self, inputs: Any, target: Any, captured: bool = False) -> StepResult:
        """All of a step that comes before `updater.conclude`."""
        may_be_redone = self.normalizer.has_checks_left and not (captured or self.exactness.always_caches)
        restore = self.exactness.snapshot() if may_be_redone and self.split.loss_fn else None
        try:
            return self._try_step(inputs, target, captured)
        except InexactUpdateError:
            self._prepare_redoing()
        if restore:
            restore()
        return self._try_step(inputs, target, captured)

    def _try_step(self, inputs: Any, target: Any, captured: bool) -> StepResult:
        if callable(self.split.micro_batch) and self.backend.name == "single" and self._sharers == 1 and not captured:
            self._accumulate_halving(self.split.micro_batch, inputs, target)
        else:
            self.accumulate(self.start(Action.STEP, inputs, target))
        return self._apply(self.meet(Action.UPDATE, *self._update_summary()), captured)

    def _prepare_redoing(self) -> None:
        self.discard()
        self._caches_next = True

    def start(self, action: Action, inputs: Any, target: Any) -> list[MicroBatch]:
        """This rank's micro-batches, as many as on every other rank."""
        micro_batches = self.split(inputs, target)
        return self._start(action, micro_batches, self._announce(action, micro_batches))

    def accumulate(self, micro_batches: list[MicroBatch]) -> None:
        assert self.loss_counts is not None
        if self.is_caching:
            self._gradient_cache.accumulate(micro_batches, self.loss_counts)
            return
        for index, micro_batch in enumerate(micro_batches, 1):
            with self.passes.running(micro_batch) as placed:
                is_last = index == len(micro_batches)
                self.passes.backward(self.updater.scaled(self.weighted_loss(placed, self.loss_counts)), is_last)

    def weighted_loss(self, placed: MicroBatch, loss_counts: LossCounts) -> Tensor:
        weigh = functools.partial(self.normalizer.weigh_output, loss_counts, placed)
        return self.passes.loss(placed, weigh, traces_model=self.normalizer.is_in_model)

    def backward(self, placed: MicroBatch, scored: Scored, last: bool) -> None:
        """For a loop of the user's own."""
        assert self.loss_counts is not None
        self.passes.backward(self.updater.scaled(self._loop_weigher.weigh_loss(self.loss_counts, placed, scored)), last)

    def checks_own_loss(self, micro_batch: MicroBatch) -> bool:
        """Whether the loss that a loop of the user's own computes on it has to be checked for coupling."""
        is_stated = micro_batch.count is not None or self.backend.recipe.allow_resplit
        return self._loop_weigher.is_checking and self.exactness.was_split and not is_stated

    def update(self) -> StepResult:
        return self.updater.conclude(self._apply(self.meet(Action.UPDATE, *self._update_summary())))

    def discard(self) -> None:
        """Drop a half-finished update, so that nothing of it reaches the next."""
        self.updater.discard()

    def evaluate(self, batches: Iterable[tuple[Any, Any]]) -> Evaluation:
        loss_counts = None
        modes = {module: module.training for module in self.passes.model.modules()}
        try:
            for micro_batches in self._evaluation_rounds(batches):
                self.passes.model.eval()
                # Begun only now, since this rank may have joined the others' last updates while it waited.
                loss_counts = loss_counts or self.normalizer.begin(1.0, training=False)
                if self.exactness.always_caches:
                    self._gradient_cache.evaluate(micro_batches, loss_counts)
                else:
                    self.score_all(micro_batches, loss_counts)
        finally:
            for module, training in modes.items():
                module.training = training
        if loss_counts is None:
            raise RecipeError("run.evaluate got no batch on any rank. An iterator that was used up is empty.")
        self._conclude(self.normalizer, loss_counts, False)
        self.exactness.check_evaluation(self.normalizer)
        return loss_counts.finish()[0]

    def score_all(self, micro_batches: list[MicroBatch], loss_counts: LossCounts) -> None:
        self.normalizer.expect(micro_batches)
        for micro_batch in micro_batches:
            with torch.no_grad(), self.passes.running(micro_batch) as placed:
                self.weighted_loss(placed, loss_counts)

    def announce(self, action: Action) -> None:
        """Waits until every rank is about to save, or to load."""
        if action is Action.LOAD and self.loss_counts is not None:
            raise RecipeError("run.load was called in the middle of an update. Call run.update() first.")
        self.meet(action)

    def meet(self, action: Action, *values: float) -> list[Message]:
        """Tell the others what this rank is about to do. While they are still training, train along with no data."""
        while True:
            messages = self.lockstep.say(action, *values)
            if any(message.action is Action.GIVE_UP for message in messages):
                raise GivenUpError
            self._check_sharers_agree(messages)
            actions = {message.action for message in messages}
            lead = min(actions)
            follows_training = lead in _TRAINING and not {Action.STEP, Action.MICROBATCHES} <= actions
            follows_evaluation = actions == {Action.EVALUATE, Action.FINISH_EVALUATING}
            if len(actions) > 1 and not (follows_evaluation or (follows_training and not self.updater.needs_closure)):
                raise self.lockstep.disagreement(messages)
            if action is lead or follows_evaluation:
                return messages
            self._join(lead, messages, action)

    def _accumulate_halving(self, sizer: Sizer, inputs: Any, target: Any) -> None:
        """A try that runs out of memory leaves nothing behind: no gradient, random number or change of a buffer."""
        restore = self.exactness.snapshot()
        while True:
            try:
                self.accumulate(self.start(Action.STEP, inputs, target))
                return
            except (RuntimeError, MemoryError) as error:
                self.discard()
                if not is_out_of_memory(error) or not sizer.halve(inputs, target):
                    raise
            gc.collect()  # the traceback held the activations
            restore()
            torch.cuda.empty_cache()

    def _join(self, lead: Action, messages: list[Message], waiting_at: Action) -> None:
        if lead is Action.UPDATE:
            if not self.joined_updates:
                warnings.warn(
                    f"Rank {self.data_group.rank} is at run.{waiting_at.name.lower()} while others still train. "
                    "It joins their updates with no data. If it did not run out of data, make that call on every "
                    "rank.",
                    stacklevel=2,
                )
            self.joined_updates += 1
            try:
                self.updater.conclude(self._apply(messages))
            except InexactUpdateError:  # the others start the step again, and this rank joins that too
                self._prepare_redoing()
            return
        with torch.enable_grad():
            micro_batches = self._start(lead, [], messages)
            if lead is Action.STEP:
                self.accumulate(micro_batches)
                return
            for index, micro_batch in enumerate(micro_batches, 1):
                with self.passes.running(micro_batch) as placed:
                    self.backward(placed, Scored(self.passes.zero_loss(placed)), last=index == len(micro_batches))

    def _announce(self, action: Action, micro_batches: list[MicroBatch]) -> list[Message]:
        checksum = self.checksum_of(micro_batches) if self._sharers > 1 else 0
        return self.meet(action, len(micro_batches), sum(each.nominal for each in micro_batches), checksum)

    def checksum_of(self, micro_batches: list[MicroBatch]) -> int:
        tensors = tensors_in([(micro_batch.inputs, micro_batch.target) for micro_batch in micro_batches])
        checksum = zlib.crc32(repr([tensor.shape for tensor in tensors]).encode())
        self._batches_to_compare -= 1
        for tensor in tensors if self._batches_to_compare >= 0 else ():
            content = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            checksum = zlib.crc32(content, checksum)  # type: ignore[arg-type]
        return checksum

    def _check_sharers_agree(self, messages: list[Message]) -> None:
        for rank, message in enumerate(messages):
            first = messages[rank - rank % self._sharers]
            if message.action is not first.action:
                raise self.lockstep.disagreement(messages)
            if message != first and message.action is not Action.UPDATE:
                raise RecipeError(f"Ranks that share a sample {DIFFERENT_BATCHES}")

    def _start(self, action: Action, micro_batches: list[MicroBatch], messages: list[Message]) -> list[MicroBatch]:
        micro_batches, nominal = self._padded(action, micro_batches, messages)
        self.exactness.note_split(len(micro_batches), is_new_update=self.loss_counts is None)
        if self.loss_counts is None:
            self.last_normalizer = self.normalizer if action is Action.STEP else self._loop_weigher
            is_whole = action is Action.STEP and self._is_whole(micro_batches)
            needs_cache = self.exactness.always_caches or self._caches_next
            self.is_caching = action is Action.STEP and needs_cache and not is_whole
            alone = is_whole or self.is_caching  # either way the loss is the whole batch's, and needs no weight
            self.passes.other_runs.begin_update()
            self.updater.begin(self.last_normalizer.begin(nominal, alone=alone))
            self.passes.buffers.start()
        self.last_normalizer.expect(micro_batches)
        return micro_batches

    def _is_whole(self, micro_batches: list[MicroBatch]) -> bool:
        """Whether the loss needs no weight."""
        return len(micro_batches) == self.data_group.size == 1 and not isinstance(micro_batches[0].count, Mapping)

    def _padded(
        self, action: Action, micro_batches: list[MicroBatch], messages: list[Message]
    ) -> tuple[list[MicroBatch], float]:
        rows = [message.values[:2] if message.action is action else (0, 0) for message in messages[:: self._sharers]]
        sizes, nominals = ([*column] for column in zip(*rows, strict=True))
        if not any(sizes):
            raise RecipeError("The batch is empty on every rank. Pass inputs with at least one sample.")
        model = micro_batches[0] if micro_batches else None
        if not all(sizes):
            donor = sizes.index(max(sizes))
            offered = micro_batches[0].to(torch.device("cpu")) if self.data_group.rank == donor else None
            model = self.data_group.broadcast(offered, donor)
        most = int(max(sizes))
        self.lockstep.expect_passes(action, most)
        self.padded_micro_batches += int(most * len(sizes) - sum(sizes))
        assert model is not None
        return [*micro_batches, *[replace(model, padding=True)] * (most - len(micro_batches))], sum(nominals)

    def _reach_loss(self) -> None:
        """A rank that has skipped a sharded block must be found out before it waits for the others' counts."""
        self.lockstep.take_turn(Action.BACKWARD, 0)

    def _conclude(self, normalizer: LossNormalizer, loss_counts: LossCounts, any_met_new_term: bool) -> None:
        normalizer.conclude(loss_counts, any_met_new_term)

    def _update_summary(self) -> tuple[float, float, float]:
        assert self.loss_counts is not None
        facts = self.backend.usage() + self.passes.buffers.changes() + repr(self.loss_counts.metric_names).encode()
        doubts = (
            _NEW_TERM * self.last_normalizer.met_new_term + _GUESSED_COUNTS * self.last_normalizer.has_guessed_counts
        )
        return zlib.crc32(facts), self.loss_counts.sums, doubts

    def _apply(self, messages: list[Message], captured: bool = False) -> StepResult:
        """Agrees on the parameters that any rank used and on the loss's form, and updates."""
        if any(message.action is not Action.UPDATE for message in messages):
            messages = self.lockstep.say(Action.UPDATE, *self._update_summary())  # now with the ranks that joined
        assert self.loss_counts is not None
        used, changed = self.backend.usage(), self.passes.buffers.changes()
        if len({message.values[0] for message in messages}) > 1:
            reports = self.lockstep.world.gather((used, changed, self.loss_counts.metric_names))
            if any(report[2] != self.loss_counts.metric_names or len(report[0]) != len(used) for report in reports):
                raise RecipeError(
                    "The ranks differ in their metrics or trainable parameters. Keep them the same on all."
                )
            used, changed = (bytes(map(max, zip(*(r[part] for r in reports), strict=True))) for part in (0, 1))
        self.loss_counts.sums = any(message.values[1] for message in messages)
        normalizer = self.last_normalizer
        met_new_term = any(int(message.values[2]) & _NEW_TERM for message in messages)
        has_guessed_counts = any(int(message.values[2]) & _GUESSED_COUNTS for message in messages)
        is_in_doubt = has_guessed_counts or (met_new_term and normalizer.may_learn_more)
        self._conclude(normalizer, self.loss_counts, met_new_term)
        if has_guessed_counts:
            normalizer.checks.note_mismatch(f"The loss's terms have counts that only its outputs give. {STATE_TERMS}")
        if not self.is_caching:
            self.exactness.check_update(normalizer, normalizer is self.normalizer, is_in_doubt)
        self._caches_next = False
        self.passes.buffers.finish(changed)
        return self.updater.apply(used, on_device=captured)

    def _evaluation_rounds(self, batches: Iterable[tuple[Any, Any]]) -> Iterator[list[MicroBatch]]:
        for inputs, target in batches:
            micro_batches = self.split(inputs, target)
            if micro_batches:
                yield self._padded(Action.EVALUATE, micro_batches, self._announce(Action.EVALUATE, micro_batches))[0]
        while True:
            messages = self.meet(Action.FINISH_EVALUATING)
            if all(message.action is Action.FINISH_EVALUATING for message in messages):
                return
            yield self._padded(Action.EVALUATE, [], messages)[0]
