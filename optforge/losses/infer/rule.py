"""The rule that turns the terms of each micro-batch's loss into shares, which losses/counts.py weights.

The rule is found in the first updates (see checks.py), and says for each term whether it is a mean or a sum. The counts
themselves are read from the graph for every micro-batch, so the rule holds however a later batch is masked.

Most losses have one count, and so one share. A loss such as `cross_entropy + logits.square().mean()` has two: the valid
tokens, and all positions. It is then weighted `by_term`, with these slots:

    0 ... n - 1     one for each group of means that share a count
    n               the uncounted terms, which are weighted by the samples
    n + 1           the sums
"""

import functools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch

from optforge.batches.counts import Count
from optforge.batches.micro_batches import MicroBatch, Splitter
from optforge.errors import RecipeError
from optforge.losses.counts import Share
from optforge.losses.infer.graph_scoring import GraphScored
from optforge.losses.infer.readings import Observation, Reading, guess, keyed, terms_in
from optforge.losses.infer.term_counts import all_of, any_items, count_of, guard, or_zero, value_of
from optforge.losses.infer.terms import Division, Term
from optforge.losses.interface import STATE_TERMS
from optforge.runtime.trees import tensors_in


class DataCount(NamedTuple):
    """A way to count from the data, for a loss whose graph hides its count, as a fused kernel does."""

    kind: Literal["labels", "samples", "nonzero", "total"]
    tensor_index: int = 0  # For "nonzero" and "total": which of the target's tensors is counted or summed.

    def of(self, micro_batch: MicroBatch, splitter: Splitter) -> Count:
        """Returns the micro-batch's count."""
        if self.kind == "labels":
            return splitter.count_labels(micro_batch)
        if self.kind == "samples":
            return micro_batch.rows
        tensor = tensors_in(micro_batch.target)[self.tensor_index]
        return tensor.count_nonzero() if self.kind == "nonzero" else tensor.sum(dtype=torch.float32)

    def describe(self) -> str:
        """Returns the words for `applied["loss_rule"]`."""
        return {
            "labels": "mean, by labels, or else by samples",
            "samples": "mean, by samples",
            "nonzero": f"mean, by the nonzero entries of the target's tensor {self.tensor_index}",
            "total": f"mean, by the total of the target's tensor {self.tensor_index}",
        }[self.kind]


_BY_LABELS = DataCount("labels")


@dataclass(frozen=True)
class CountedTerm:
    """One term of one micro-batch's loss."""

    term: Term
    reading: Reading
    count: Count | None  # None unless it is a mean.


class ReadLoss(NamedTuple):
    """All terms of one micro-batch's loss."""

    terms: list[CountedTerm]
    has_new_term: bool  # Whether the rule has never seen one of them, so that its reading is a guess.


@dataclass(frozen=True)
class Rule:
    """How the losses of a batch's micro-batches add up to the loss of the whole batch.

    Attributes:
        depth: How many levels of additions separate terms. Deeper ones are a loop over the samples.
        readings: What each known term is, by its key.
        by_term: Whether each term is weighted by its own count. Otherwise the leading count weights the whole loss.
        data_count: A count to use in place of what the graph shows.
    """

    depth: float = math.inf
    readings: Mapping[Hashable, Reading] = field(default_factory=dict)
    by_term: bool = False
    data_count: DataCount | None = None

    @classmethod
    def of(cls, depth: float, observations: Iterable[Observation], is_separable: bool) -> "Rule":
        """Merges what all ranks have observed. `is_separable` says that the value of each term can be had by itself."""

        def fullest_first(observation: Observation) -> tuple[int, int]:
            measured = sum(reading.is_measured for reading in observation.values())
            return -len(observation), -measured

        readings: dict[Hashable, Reading] = {}
        has_several_counts = False
        # The first observation of a term decides its group, so the one with the most terms has to number them.
        for observation in sorted(observations, key=fullest_first):
            for key, reading in observation.items():
                known = readings.setdefault(key, reading)
                readings[key] = replace(known, by_rows=known.by_rows and reading.by_rows)
            weightings = {(readings[key].kind, readings[key].group) for key in observation}
            if ("mean", 0) in weightings:  # An uncounted term can go with the leading mean.
                weightings.discard(("uncounted", 0))
            has_several_counts |= len(weightings) > 1
        return cls(depth, readings, by_term=has_several_counts and is_separable)

    @functools.cached_property
    def mean_groups(self) -> int:
        """The number of slots for means, which is at least one."""
        return 1 + max((reading.group for reading in self.readings.values()), default=0)

    @property
    def uncounted_slot(self) -> int:
        """The slot of the uncounted terms."""
        return self.mean_groups

    @property
    def sum_slot(self) -> int:
        """The slot of the sums, which is the last."""
        return self.mean_groups + 1

    def slot_of(self, reading: Reading) -> int:
        """Returns the slot of a term."""
        return {"mean": reading.group, "uncounted": self.uncounted_slot, "sum": self.sum_slot}[reading.kind]

    def read(self, scored: GraphScored, rows: int) -> ReadLoss:
        """Reads the terms and counts of the loss of a micro-batch of `rows` samples."""
        terms = []
        has_new_term = False
        for key, term in keyed(terms_in(scored, self.depth)).items():
            reading = self.readings.get(key)
            if reading is None:
                if term.is_nothing:
                    continue
                has_new_term = True
                reading = guess(term, rows)
            for index in reading.reciprocals:  # A product with 1 / n has to be guarded like a division by n.
                factor = term.factors[index]
                divisor = 1 / factor.value
                term.divisors.append(divisor)
                term.divisions.append(Division(factor.node, divisor))
            count = count_of(term, reading, rows) if reading.kind == "mean" else None
            terms.append(CountedTerm(term, reading, count))
        return ReadLoss(terms, has_new_term)

    def counts_by_slot(self, terms: Sequence[CountedTerm], rows: int) -> dict[int, Count | None]:
        """Returns the count of each slot that has one of these terms."""
        counts: dict[int, Count | None] = {}
        for counted in terms:
            count = rows if counted.reading.kind == "uncounted" else counted.count
            counts.setdefault(self.slot_of(counted.reading), count)
        return counts

    def shares(
        self, scored: GraphScored, terms: Sequence[CountedTerm], micro_batch: MicroBatch, splitter: Splitter
    ) -> list[Share]:
        """Returns a share for each slot, and guards the gradients of terms with no items. `terms` come from `read`."""
        if self.by_term:
            guard(counted.term for counted in terms)
            return self._shares_by_term(scored, terms, micro_batch.rows)
        return [self._single_share(scored, terms, micro_batch, splitter)]

    def describe(self) -> str:
        """Returns the words for `applied["loss_rule"]`."""
        if self.by_term:
            return "each term by its own count"
        if self.data_count is not None:
            return self.data_count.describe()
        kinds = {reading.kind for reading in self.readings.values()}
        if "mean" in kinds and (self.mean_groups > 1 or "sum" in kinds):
            return "mean, by the count of the leading term"
        if "mean" in kinds:
            return "mean, by the count that the loss divides by"
        if "sum" in kinds:
            return "sum"
        return _BY_LABELS.describe()

    def _single_share(
        self, scored: GraphScored, terms: Sequence[CountedTerm], micro_batch: MicroBatch, splitter: Splitter
    ) -> Share:
        """The whole loss, with the count of its leading mean."""
        of_batch = [each for each in terms if each.term.reduction != "weights" and not each.term.is_nothing]
        means = [each for each in of_batch if each.count is not None]
        means.sort(key=lambda each: each.reading.group)
        graph_was_read = bool(terms or (self.readings and scored.outputs))
        is_sum = splitter.sums_loss() or any(each.reading.kind == "sum" for each in of_batch)

        count: Count | None
        hidden_count = None
        if graph_was_read and not of_batch:  # The loss function found nothing to learn from.
            count = 0
        elif means and self.data_count is None:
            count = means[0].count
        elif is_sum and self.data_count is None:
            count = None
        else:
            data_count = self.data_count or _BY_LABELS
            hidden_count = data_count.of(micro_batch, splitter) * any_items(each.term for each in of_batch)
            count = hidden_count
        guard((each.term for each in terms), hidden_count)

        reported = None
        if len({each.reading.group for each in means}) > 1:
            # Another mean may have no items, and make the loss NaN, where the leading one has some.
            all_have_items = all_of(any_items([each.term]) for each in means)
            reported = or_zero(all_have_items, scored.loss.detach())
        return Share(scored.loss, count, reported)

    def _shares_by_term(self, scored: GraphScored, terms: Sequence[CountedTerm], rows: int) -> list[Share]:
        zero = torch.zeros((), device=scored.loss.device)
        values = [zero] * (self.sum_slot + 1)
        for counted in terms:
            value = value_of(counted.term, scored)
            if value is None:
                raise RecipeError(f"The loss has terms with different counts that cannot be told apart. {STATE_TERMS}")
            slot = self.slot_of(counted.reading)
            values[slot] = values[slot] + value

        # Whatever has no gradient is in no term. It shows in the reported loss, as a part of the leading mean.
        constant = (scored.loss - torch.stack(values).sum()).detach()
        values[0] = values[0] + constant.nan_to_num(0.0, 0.0, 0.0)

        counts = self.counts_by_slot(terms, rows)
        counts[self.sum_slot] = None
        return [Share(value, counts.get(slot, 0)) for slot, value in enumerate(values)]
