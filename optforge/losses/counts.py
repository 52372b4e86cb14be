"""The loss weighting: how the losses of micro-batches and ranks become the loss of one big batch.

A micro-batch's loss is a mean over its own valid tokens, or over other items. That number is its `count`. The loss of
the big batch is

    sum(loss * count) / global_count          where global_count = sum(count) over all micro-batches and ranks

torchtitan all-reduces `global_count` before the first forward pass. Here a count may lie on the GPU, or be known only
once its micro-batch has run, and a step may cost no extra collective. So the division comes in two parts:

1. `add` returns `loss * count / global_tokens` for the backward pass. `global_tokens` is the number of labels on all
   ranks, ignored ones included. It follows from the shapes, so it travels in the host's message with which the ranks
   begin every step anyway. It cancels out, and only keeps the gradients near their true size, which fp16 needs.
2. The counts ride along in the all-reduce of the gradient norm. `finish` then returns the correction
   `global_tokens / global_count`, which the update applies to the gradients together with the clipping.

For example, take one rank with two micro-batches of 8 labels, of which 6 and 2 are valid. Their losses are multiplied
by 6/16 and 2/16, and the gradients by 16/8. That makes 6/8 and 2/8.

Every back end averages the gradients over the data-parallel ranks, so `add` also multiplies by their number.

Three cases differ:

- A loss that is a sum has the count None. Its weight is 1 / global_tokens, and the correction is global_tokens.
- A loss whose terms have different counts has a *slot* for each count, and a last slot for its sums, which may be
  empty. One correction cannot serve several slots, so their global counts are all-reduced before the first backward
  pass, by `set_global_counts`. The correction is then 1, unless the micro-batches turn out to have other counts.
- A batch that is not split at all is backpropagated as it is, with no correction.

To change what one loss averages over, change its count function in builtin.py. To change how much a micro-batch of any
loss weighs, change `counts` in `add`: the weights, the correction and the reported loss all follow from it. A loss with
several slots then needs the same change where normalizer.py adds up the counts for `set_global_counts`. Read no
tensor's value here, or every step will wait for the GPU. tests/losses/test_losses.py holds all of this to a plain loop.

A micro-batch with no items has a NaN loss and a weight of zero. zero_counts.py keeps that NaN out of the gradients.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from optforge.batches.counts import Count
from optforge.errors import RecipeError
from optforge.runtime.devices import scalar
from optforge.runtime.world import World


@dataclass(frozen=True)
class Evaluation:
    """Means over the batches of all ranks, and the same on every rank.

    They are tensors, so nothing waits for the device until they are read.

    Attributes:
        loss: The loss of all batches, as if they were one. If they had nothing to score, it is NaN in an evaluation
            and 0 in an update.
        metrics: The means that the loss function returned beside the loss, by name.
        count: The number of items that the loss averaged, such as valid tokens.
    """

    loss: Tensor
    metrics: dict[str, Tensor] = field(default_factory=dict)
    count: Tensor | None = None


@dataclass(frozen=True)
class Share:
    """What one micro-batch contributes to one slot. Most losses have a single slot.

    Attributes:
        value: The loss, or the terms of it that belong to this slot.
        count: The number of items that `value` is the mean of. None if it is a sum.
        reported: A value to log in place of `value`. It is needed when the loss adds a second mean that may have no
            items: the logged loss would then be NaN, although the gradients are kept finite.
    """

    value: Tensor
    count: Count | None
    reported: Tensor | None = None


class LossForm(NamedTuple):
    """The layout of the totals, which ranks have to agree on before they add them up."""

    metric_names: list[str]
    slots: int
    has_sum: bool  # Whether the last slot holds a sum and not a mean.


class Finished(NamedTuple):
    """The result of an update or an evaluation."""

    means: Evaluation
    correction: Tensor | None  # The factor that the gradients still need, or None if they need none.


class _Totals(NamedTuple):
    """The sums over micro-batches. They are kept joined in one vector, in this order, for one all-reduce."""

    metric_count: Tensor  # Shape [1]: the items that the metrics average.
    metrics: Tensor  # Shape [metrics]: sum(metric * count).
    losses: Tensor  # Shape [slots]: sum(loss * count).
    counts: Tensor  # Shape [slots]: sum(count).


class LossCounts:
    """Weights the micro-batches of one update or one evaluation, and keeps their running totals.

    Args:
        world: The data-parallel ranks.
        global_tokens: The provisional divisor. Any positive number that is the same on all ranks gives the same update.
        training: False for an evaluation, which only keeps the totals.
        is_whole_batch: Whether the one loss that will be added is already that of the big batch.
    """

    def __init__(
        self, world: World, global_tokens: float, *, training: bool = True, is_whole_batch: bool = False
    ) -> None:
        self.world = world
        self.global_tokens = global_tokens or 1.0  # A batch with no labels must not divide by zero.
        self.training = training
        self.is_whole_batch = is_whole_batch
        self.global_counts: Tensor | None = None  # By slot, if they were all-reduced before the backward passes.
        self.metric_names: list[str] = []
        self.slots = 1
        self.has_sum = False
        self.micro_batches = 0  # How many were added.
        # The update stores here the factor that it gave the gradients: the correction over fp16's loss scale.
        self.applied_correction: Tensor | None = None
        self._totals: Tensor | None = None
        self._divisor_of_last_stage: Tensor | None = None

    def add(
        self, shares: Sequence[Share], metrics: Mapping[str, Count], metric_count: Count, is_padding: bool = False
    ) -> Tensor:
        """Adds one micro-batch to the totals, and returns the weighted loss to backpropagate.

        Args:
            shares: One for each slot. Only the last may be a sum.
            metrics: Means to report, by name.
            metric_count: The number of items that the metrics average.
            is_padding: Whether the micro-batch runs only to keep this rank in step. All its counts are then zero.
        """
        self._note_form(shares, metrics)
        counts = [1 if share.count is None else share.count for share in shares]

        # Each total is a sum of value * weight. The entries are in the order of `_Totals`.
        entries: list[tuple[Count, Count]] = [(1, metric_count)]
        for name in self.metric_names:
            entries.append((metrics[name], metric_count))
        for share, count in zip(shares, counts, strict=True):
            entries.append((share.value if share.reported is None else share.reported, count))
        for count in counts:
            entries.append((1, count))

        values = self._stacked([value for value, _ in entries])
        weights = self._stacked([0 if is_padding else weight for _, weight in entries])
        weighted = torch.where(weights > 0, values * weights, 0)  # The mean of no items is NaN, and NaN * 0 is too.
        self._totals = weighted if self._totals is None else self._totals + weighted

        if self.is_whole_batch or not self.training:
            return shares[0].value
        local_counts = weights[-self.slots :]
        return self._weighted_loss(shares, local_counts)

    def _weighted_loss(self, shares: Sequence[Share], local_counts: Tensor) -> Tensor:
        """The first part of the division. `local_counts` has this micro-batch's count for each slot."""
        ranks = self.world.size
        if self.global_counts is None:
            return shares[0].value * (local_counts[0] * (ranks / self.global_tokens))
        portions = local_counts / torch.where(self.global_counts > 0, self.global_counts, 1)
        losses = torch.stack([share.value.float() for share in shares])
        return (losses * portions).sum() * ranks

    def _correction(self, totals: _Totals) -> Tensor:
        """The second part of the division: it replaces what `_weighted_loss` divided by with the true global count."""
        divisor = self._divisor_of_last_stage
        if divisor is None:
            divisor = self._divisor()
        if self.has_sum and self.slots == 1:
            return divisor
        global_count = totals.counts[0]
        return torch.where((global_count > 0) & (divisor > 0), divisor / global_count, 1.0)

    def _mean_loss(self, totals: _Totals) -> Tensor:
        """The loss of the big batch, for reporting."""
        means = torch.where(totals.counts > 0, totals.losses / totals.counts, 0)
        loss = means[:-1].sum() + totals.losses[-1] if self.has_sum else means[0]
        if self.training:
            return loss
        # An evaluation with nothing to score must not look like a perfect one.
        return torch.where(totals.counts.any(), loss, torch.nan)

    def set_global_counts(self, local_counts: Sequence[Count]) -> None:
        """All-reduces the counts of a loss with several slots. Every rank calls it before its first `add`.

        Args:
            local_counts: This rank's totals over all its micro-batches, for every slot but the last, which is the sum.
        """
        global_counts = self.world.sum(self._stacked(local_counts))
        self.global_counts = torch.cat([global_counts, self._stacked([1])])

    @property
    def totals(self) -> Tensor:
        """This rank's totals, as one vector. An update all-reduces it together with the gradient norm."""
        assert self._totals is not None
        return self._totals

    def finish(self, global_totals: Tensor | None = None) -> Finished:
        """Returns the means over all ranks, and the correction of the gradients.

        Args:
            global_totals: `totals` summed over the ranks. If it is None, this call all-reduces them, in place.
        """
        if global_totals is None:
            global_totals = self.world.sum(self.totals)
        totals = _Totals(*global_totals.split([1, len(self.metric_names), self.slots, self.slots]))
        loss = self._mean_loss(totals)
        metrics = {}
        if self.metric_names:
            metrics = dict(zip(self.metric_names, totals.metrics / totals.metric_count, strict=True))
        means = Evaluation(loss, metrics, totals.metric_count[0])
        return Finished(means, None if self.is_whole_batch else self._correction(totals))

    @property
    def form(self) -> LossForm:
        """The layout of `totals`."""
        return LossForm(self.metric_names, self.slots, self.has_sum)

    def take_from_last_stage(self, stages: World, form: LossForm) -> None:
        """Copies the totals from a pipeline's last stage, which alone sees the loss. `form` is that stage's."""
        self.metric_names, self.slots, self.has_sum = form
        last = stages.size - 1
        divisor = self._divisor().view(1)
        if stages.rank == last:
            message = torch.cat([self.totals, divisor])
        else:
            length_of_totals = 1 + len(self.metric_names) + 2 * self.slots
            message = divisor.new_empty(length_of_totals + 1)
        stages.copy_from_first(message, last)
        self._totals = message[:-1]
        self._divisor_of_last_stage = message[-1]

    def _divisor(self) -> Tensor:
        """What `_weighted_loss` has divided the first slot by."""
        if self.global_counts is None:
            return scalar(self.global_tokens, self.world.device)
        return self.global_counts[0]

    def _note_form(self, shares: Sequence[Share], metrics: Mapping[str, Count]) -> None:
        names = sorted(metrics)
        if self.micro_batches and names != self.metric_names:
            raise RecipeError(
                f"loss_fn returned the metrics {self.metric_names} and then {names}. Return the same each time."
            )
        self.metric_names = names
        self.slots = len(shares)
        self.has_sum |= shares[-1].count is None
        self.micro_batches += 1

    def _stacked(self, numbers: Sequence[Count]) -> Tensor:
        """Returns an fp32 vector on the device. An object that is listed several times is copied there only once."""
        scalars: dict[int, Tensor] = {}
        for number in numbers:
            if id(number) not in scalars:
                scalars[id(number)] = scalar(number, self.world.device)
        return torch.stack([scalars[id(number)] for number in numbers])
