"""Scores each micro-batch and weights its loss, as the user has stated or by the rule that the first updates found."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from optforge.batches.micro_batches import Count, Counts, MicroBatch, Splitter
from optforge.batches.parts import Part
from optforge.errors import RecipeError
from optforge.losses.counts import LossCounts
from optforge.losses.infer.checks import LossChecks
from optforge.losses.infer.private_autograd import collectives_so_far, terms_of
from optforge.losses.infer.sandbox import Sandbox
from optforge.losses.rule import Rule, Share, Shares, any_items, guard, is_in_model, is_nothing
from optforge.losses.scoring import Scored, marked, score, score_without_gradients, zero_from
from optforge.runtime.trees import map_tensors, tensors_in, with_tensors
from optforge.runtime.world import World

_CHECKS = 3  # updates, and evaluations
_LATER_CHECKS = 8  # each after an update that had a new term


class LossNormalizer:
    """All ranks call `begin`, `expect` for each batch, a `weigh` method for each micro-batch, and `conclude`."""

    def __init__(
        self, world: World, split: Splitter, half: bool, before_exchange: Callable[[], None] = lambda: None
    ) -> None:
        self.world, self.split, self.loss_fn = world, split, split.loss_fn
        self.rule, self.checks = Rule(), LossChecks(world, split, tolerance=2e-2 if half else 1e-3)
        self.description: str | None = None
        self.met_new_term = False
        self.is_in_model = self.loss_fn is None
        self._before_exchange = before_exchange
        self._checks_left, self._later_checks = {True: _CHECKS, False: _CHECKS}, _LATER_CHECKS  # by `training`
        self._unit = 1.0  # items for each nominal one
        self._learned: list[bool] = []
        self._micro_batches: Sequence[MicroBatch] = ()
        self._position = 0
        self._checking = False
        self.has_guessed_counts = False  # in this update
        self._sandbox = Sandbox(checks_labels=False)

    @property
    def is_checking(self) -> bool:
        return self._checking

    @property
    def has_checks_left(self) -> bool:
        return self._checks_left[True] > 0 and self.description != "whole batch"

    @property
    def may_learn_more(self) -> bool:
        """Whether a term that the rule has not seen leads to another check."""
        return self._later_checks > 0

    def check_only_once(self) -> None:
        """For a captured step, whose second call must already be the steady one."""
        self._checks_left[True], self._later_checks = 1, 0

    def begin(self, nominal: float, training: bool = True, alone: bool = False) -> LossCounts:
        self._checking, self.met_new_term = self._checks_left[training] > 0 and not alone, False
        self.has_guessed_counts = False
        return LossCounts(self.world, nominal, training=training, alone=alone)

    def begin_batch(self, micro_batches: Sequence[MicroBatch]) -> LossCounts:
        """Begins an update of only these micro-batches, on one rank."""
        loss_counts = self.begin(sum(micro_batch.nominal for micro_batch in micro_batches))
        self.expect(micro_batches)
        return loss_counts

    def expect(self, micro_batches: Sequence[MicroBatch]) -> None:
        self._micro_batches, self._position = micro_batches, 0

    def weigh_output(self, loss_counts: LossCounts, micro_batch: MicroBatch, output: Any) -> Tensor:
        """The loss to backpropagate. `micro_batch` is on the device."""
        learns = self._checking and not loss_counts.micro_batches and micro_batch.count is None
        keeps_values = learns or (self.rule.apart and not loss_counts.alone)
        collectives = collectives_so_far() if learns else 0
        part = Part(output, micro_batch, self._which_are_learned(output, micro_batch, loss_counts.training))
        if loss_counts.training or self.is_in_model:
            scored = score(output, micro_batch.target, self.loss_fn, keeps_values)
        else:
            scored = score_without_gradients(output, micro_batch.target, self.loss_fn, part.learned, keeps_values)
        if learns and loss_counts.training and self.loss_fn is not None:
            self.is_in_model = is_in_model(terms_of(scored.loss.grad_fn, scored.outputs))
        # A call that the other ranks do not make must not talk to them.
        repeatable = not self.is_in_model and (not learns or collectives_so_far() == collectives)
        shares, weighted = self._weigh(loss_counts, micro_batch, scored, part if repeatable else None)
        was_read = shares.terms or (self.rule.readings and scored.outputs)
        found_nothing = was_read and all(is_nothing(each.term) for each in shares.terms)
        if loss_counts.training and found_nothing and micro_batch.count is None and not loss_counts.alone:
            return weighted + zero_from(output)  # the backward pass still has to run, as it does on the other ranks
        return weighted

    def weigh_loss(self, loss_counts: LossCounts, micro_batch: MicroBatch, scored: Scored) -> Tensor:
        """For a loss that the user's loop has computed."""
        return self._weigh(loss_counts, micro_batch, scored, None)[1]

    def conclude(self, loss_counts: LossCounts, any_met_new_term: bool = False) -> None:
        if self._checking:
            self._checks_left[loss_counts.training] -= 1
            self.checks.conclude(self.rule, loss_counts, is_last=not self._checks_left[loss_counts.training])
        if any_met_new_term and self._later_checks:
            self._later_checks -= 1
            self._checks_left[True] = max(1, self._checks_left[True])
        self._checking, self._micro_batches = False, ()

    def _weigh(
        self, loss_counts: LossCounts, micro_batch: MicroBatch, scored: Scored, part: Part | None
    ) -> tuple[Shares, Tensor]:
        self._position += 1
        first = not loss_counts.micro_batches
        if self._position == 1:
            self._before_exchange()
        if scored.named is not None or isinstance(micro_batch.count, Mapping):
            shares = self._named(loss_counts, micro_batch, scored)
        elif loss_counts.alone:
            shares = self._whole(scored)
        elif micro_batch.count is not None:
            shares = self._stated(scored, micro_batch.count)
            if self._checking and first and self.split.count_fn is None:  # a rank that only joins in cannot know
                self._learn(micro_batch, Scored(scored.loss.detach()), None)
        else:
            shares = self._by_rule(loss_counts, micro_batch, scored, part)
        leading = shares.slots[0].count
        if first and loss_counts.training and loss_counts.foreseen is None and not loss_counts.alone:
            if self._checking:
                self._agree_on_unit(micro_batch, leading)
            loss_counts.nominal *= self._unit
        if leading is None or loss_counts.alone:
            leading = (
                1
                if loss_counts.alone
                else self.split.count_labels(micro_batch)
                if micro_batch.count is None
                else micro_batch.rows
            )
        return shares, loss_counts.add(shares.slots, scored.metrics, leading, micro_batch.padding)

    def _whole(self, scored: Scored) -> Shares:
        terms = terms_of(scored.loss.grad_fn, scored.outputs)
        guard(terms)
        self.description = self.description or "whole batch"
        return Shares([Share(scored.loss, any_items(terms))])

    def _stated(self, scored: Scored, count: Count) -> Shares:
        guard(terms_of(scored.loss.grad_fn, scored.outputs), count)
        sums = self.split.sums_loss()
        self.description = "sum" if sums else "mean, by the stated count"
        return Shares([Share(scored.loss, None if sums else count)])

    def _named(self, loss_counts: LossCounts, micro_batch: MicroBatch, scored: Scored) -> Shares:
        counts: Counts = micro_batch.count if isinstance(micro_batch.count, Mapping) else {}
        terms = scored.named or (dict.fromkeys(counts, scored.loss) if micro_batch.padding else {})
        if terms.keys() != counts.keys():
            raise RecipeError(
                f"The loss has the terms {sorted(terms)}, and count_fn counts {sorted(counts)}. Give both the same "
                "names: {name: term} and {name: count}, with None as the count of a sum."
            )
        means = [name for name, count in counts.items() if count is not None]
        if loss_counts.training and means and self._position == 1:
            if loss_counts.micro_batches:
                raise RecipeError(
                    "Terms with counts of their own need the whole update's counts before its first backward pass. "
                    "Pass the whole batch to one run.microbatches, and let micro_batch split it."
                )
            real: list[Any] = [each.count for each in self._micro_batches if not each.padding]
            totals = [sum(each[name] for each in real) for name in means]
            loss_counts.foresee(map_tensors(lambda total: total.to(self.world.device, non_blocking=True), totals))
        for name, term in terms.items():
            guard(terms_of(term.grad_fn, scored.outputs), counts[name])
        sums = sum((terms[name] for name in terms if name not in means), torch.zeros((), device=self.world.device))
        self.description = "each term by its stated count"
        return Shares([*(Share(terms[name], counts[name]) for name in means), Share(sums, None)])

    def _by_rule(self, loss_counts: LossCounts, micro_batch: MicroBatch, scored: Scored, part: Part | None) -> Shares:
        if self._checking and not loss_counts.micro_batches:
            self._learn(micro_batch, scored, part)
        shares = self.rule.shares(scored, micro_batch, self.split)
        self.met_new_term |= not shares.knew
        self.description = self.rule.describe()
        if self.rule.apart and loss_counts.training and not loss_counts.micro_batches:
            assert part is not None
            loss_counts.foresee(self._foreseen_counts(part, shares))
        if self._checking:
            self.checks.watch(self.rule, micro_batch, part, shares, last=self._position == len(self._micro_batches))
        return shares

    def _learn(self, micro_batch: MicroBatch, scored: Scored, part: Part | None) -> None:
        self.rule = self.checks.learn(scored, micro_batch, part, self._later_micro_batches())

    def _later_micro_batches(self) -> list[MicroBatch]:
        """With their targets on the device."""
        later = [micro_batch for micro_batch in self._micro_batches[1:] if not micro_batch.padding]
        return [replace(each, target=MicroBatch(None, each.target).to(self.world.device).target) for each in later]

    def _foreseen_counts(self, part: Part, own: Shares) -> list[Count]:
        """This rank's totals. The later micro-batches' counts come from calls of the loss with blank outputs."""
        first: list[Any] = [0 if part.micro_batch.padding else share.count for share in own.slots[:-1]]
        totals = first
        for micro_batch in self._later_micro_batches():
            try:
                counts = self._counts_of(part.standing_in(micro_batch, self._sandbox.blank))
            except Exception:  # whatever the user's code raises
                counts = [count * micro_batch.rows / part.rows for count in first]
                self.has_guessed_counts = True
            totals = [total + count for total, count in zip(totals, counts, strict=True)]
        return totals

    def _counts_of(self, part: Part) -> list[Any]:
        tensors = zip(tensors_in(part.output), part.learned, strict=True)
        output = with_tensors(part.output, (marked(tensor) if learned else tensor for tensor, learned in tensors))
        with self._sandbox.around(self.loss_fn):
            scored = score(output, part.micro_batch.target, self.loss_fn)
        counts = self.rule.counts(self.rule.read(scored, part.rows)[0], part.rows)
        return [counts.get(slot, 0) for slot in range(self.rule.slots - 1)]

    def _agree_on_unit(self, micro_batch: MicroBatch, count: Count | None) -> None:
        """Keeps the gradients near their true size, which fp16 needs. As a power of two it changes no rounding."""
        items = float(count or 0)
        ratio = items / micro_batch.nominal if items > micro_batch.nominal or items == micro_batch.rows else 1
        if ratios := [each for each in self.world.gather(ratio if 0 < items < math.inf else None) if each]:
            self._unit = 2.0 ** round(math.log2(max(ratios)))

    def _which_are_learned(self, output: Any, micro_batch: MicroBatch, training: bool) -> list[bool]:
        """In an evaluation nothing has a gradient, so the last update tells, or else a guess."""
        tensors = tensors_in(output)
        if training:
            self._learned = [tensor.requires_grad for tensor in tensors]
        if len(self._learned) == len(tensors):
            return self._learned
        given = {id(tensor) for tensor in tensors_in((micro_batch.inputs, micro_batch.target))}
        return [tensor.is_floating_point() and id(tensor) not in given for tensor in tensors]
