"""Finds the count of each micro-batch's loss, and hands both to `LossCounts`, which weights them (see counts.py).

| the loss | its count | handled by |
|---|---|---|
| is built in | its own, from `@states_count` | `_stated_shares` |
| comes with a `count_fn`, or with `run.backward(count=...)` | that one | `_stated_shares` |
| is `{name: term}` | one for each term, from `count_fn` | `_named_shares` |
| states none | read from its autograd graph | a `CountInference` |

Only the last row needs losses/infer/, and the inference is not even made before it does.

The first three updates and the first three evaluations are "checking" ones. They may read tensors on the host and
exchange objects between ranks, to check an inferred count and to size the provisional divisor. Later ones do neither.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from optforge.batches.counts import Count, Counts
from optforge.batches.micro_batches import MicroBatch, Splitter
from optforge.errors import RecipeError
from optforge.losses.counts import LossCounts, Share
from optforge.losses.interface import WHOLE_BATCH, CountInference, LossReport, MicroBatchContext
from optforge.losses.scoring import Scored, score, zero_from
from optforge.losses.zero_counts import guard_zero_count
from optforge.runtime.trees import map_tensors
from optforge.runtime.world import World

_FIRST_CHECKS = 3
_MOST_LATER_CHECKS = 8  # Each follows an update whose loss had a new term.


class LossNormalizer:
    """Turns each micro-batch's output, or loss, into the weighted loss to backpropagate.

    For each update or evaluation, every rank calls `begin`, then `expect` for each batch and `weigh_output` or
    `weigh_loss` for each of its micro-batches, and then `conclude`.

    Args:
        world: The data-parallel ranks.
        splitter: It has the loss function and the count function.
        make_inference: Called once, when the first count has to be inferred.
        before_collectives: Called once for each batch, after its first loss and before any collective of this class.
    """

    def __init__(
        self,
        world: World,
        splitter: Splitter,
        make_inference: Callable[[LossReport], CountInference],
        before_collectives: Callable[[], None] | None = None,
    ) -> None:
        self.world = world
        self.splitter = splitter
        self.report = LossReport(is_in_model=splitter.loss_fn is None)
        self.is_checking = False
        self._make_inference = make_inference
        self._inference: CountInference | None = None
        self._before_collectives = before_collectives
        self._checks_inference = False  # Whether this update is a checking one in which some rank infers.
        self._update_checks_left = _FIRST_CHECKS
        self._evaluation_checks_left = _FIRST_CHECKS
        self._later_checks_left = _MOST_LATER_CHECKS
        self._items_per_token = 1.0
        self._batch: Sequence[MicroBatch] = ()
        self._weighed = 0  # How many micro-batches of `_batch` have been weighed.

    def begin(self, global_tokens: float, *, training: bool = True, is_whole_batch: bool = False) -> LossCounts:
        """Starts an update or an evaluation. The arguments are those of `LossCounts`."""
        checks_left = self._update_checks_left if training else self._evaluation_checks_left
        self.is_checking = checks_left > 0 and not is_whole_batch
        self._checks_inference = False
        self.report.met_new_term = False
        self.report.has_guessed_counts = False
        return LossCounts(self.world, global_tokens, training=training, is_whole_batch=is_whole_batch)

    def begin_batch(self, micro_batches: Sequence[MicroBatch]) -> LossCounts:
        """Starts an update of only these micro-batches, on one rank."""
        loss_counts = self.begin(sum(micro_batch.tokens for micro_batch in micro_batches))
        self.expect(micro_batches)
        return loss_counts

    def expect(self, micro_batches: Sequence[MicroBatch]) -> None:
        """Announces the micro-batches that will be weighed next, in their order."""
        self._batch = micro_batches
        self._weighed = 0

    def weigh_output(self, loss_counts: LossCounts, micro_batch: MicroBatch, output: Any) -> Tensor:
        """Calls the loss function on the model's `output`, and returns the weighted loss.

        `micro_batch` is on the device.
        """
        if micro_batch.count is None:
            return self._infer_and_weigh(loss_counts, micro_batch, output)
        scored = score(output, micro_batch.target, self.splitter.loss_fn)
        self._reach_loss()
        if _has_named_terms(micro_batch, scored):
            shares = self._named_shares(loss_counts, micro_batch, scored)
        else:
            is_users_count = self.splitter.count_fn is not None
            shares = self._stated_shares(loss_counts, micro_batch, scored, needs_guard=is_users_count)
        return self._add(loss_counts, micro_batch, scored, shares)

    def weigh_loss(self, loss_counts: LossCounts, micro_batch: MicroBatch, scored: Scored) -> Tensor:
        """Returns the weighted loss, for a loss that a loop of the user's own has computed."""
        self._reach_loss()
        if _has_named_terms(micro_batch, scored):
            shares = self._named_shares(loss_counts, micro_batch, scored)
            return self._add(loss_counts, micro_batch, scored, shares)

        if self.is_checking and loss_counts.micro_batches == 0 and self.splitter.count_fn is None:
            self._agree_whether_to_infer(loss_counts, micro_batch, scored)
        if micro_batch.count is not None:
            shares = self._stated_shares(loss_counts, micro_batch, scored, needs_guard=True)
        elif micro_batch.is_padding and self._inference is None:
            shares = [Share(scored.loss, 0)]
        else:
            shares = self._get_inference().shares(self._context(loss_counts, micro_batch), scored).shares
        return self._add(loss_counts, micro_batch, scored, shares)

    def conclude(self, loss_counts: LossCounts, any_rank_met_new_term: bool = False) -> None:
        """Ends an update or an evaluation. After an update with a new term, the next one is checked again."""
        if self.is_checking and loss_counts.training:
            self._update_checks_left -= 1
        elif self.is_checking:
            self._evaluation_checks_left -= 1
        if self._checks_inference:
            checks_left = self._update_checks_left if loss_counts.training else self._evaluation_checks_left
            self._get_inference().finish_check(loss_counts, is_last_check=checks_left == 0)
        if any_rank_met_new_term and self._later_checks_left:
            self._later_checks_left -= 1
            self._update_checks_left = max(1, self._update_checks_left)
        self.is_checking = False
        self._checks_inference = False
        self._batch = ()

    @property
    def may_find_mismatch(self) -> bool:
        """Whether the next `run.step` may turn out to be inexact, and so have to be redone."""
        is_checked = self._update_checks_left > 0 and self.report.description != WHOLE_BATCH
        return is_checked and not self.splitter.states_counts

    @property
    def may_check_again(self) -> bool:
        """Whether a new term in the loss would lead to another check."""
        return self._later_checks_left > 0

    @property
    def reads_graph_of_model(self) -> bool:
        """Whether the count is inferred from a loss that the model computes, so that evaluations need a graph."""
        return self.report.is_in_model and not self.splitter.states_counts

    def check_only_once(self) -> None:
        """Checks only the first update. A CUDA graph captures the second, which must read nothing on the host."""
        self._update_checks_left = 1
        self._later_checks_left = 0

    def _stated_shares(
        self, loss_counts: LossCounts, micro_batch: MicroBatch, scored: Scored, needs_guard: bool
    ) -> list[Share]:
        """One count for the whole loss."""
        count = micro_batch.count
        assert count is not None and not isinstance(count, Mapping)
        if needs_guard:
            guard_zero_count(scored.loss, count)
        is_sum = self.splitter.sums_loss()
        if loss_counts.is_whole_batch:
            self.report.description = self.report.description or WHOLE_BATCH
            # A count of one, unlike the true one, reports the loss with no rounding.
            return [Share(scored.loss, 1 if is_sum else count != 0)]
        if is_sum:
            self.report.description = "sum"
            return [Share(scored.loss, None)]
        self.report.description = "mean, by the stated count"
        return [Share(scored.loss, count)]

    def _named_shares(self, loss_counts: LossCounts, micro_batch: MicroBatch, scored: Scored) -> list[Share]:
        """One slot for each term that has a count, and a last one for all terms that are sums."""
        counts: Counts = micro_batch.count if isinstance(micro_batch.count, Mapping) else {}
        terms = scored.named or {}
        if not terms and micro_batch.is_padding:  # A rank that only joins the others' loop has one loss of zero.
            terms = dict.fromkeys(counts, scored.loss)
        if terms.keys() != counts.keys():
            raise RecipeError(
                f"The loss has the terms {sorted(terms)}, and count_fn counts {sorted(counts)}. Give both the same "
                "names: {name: term} and {name: count}, with None as the count of a sum."
            )
        mean_counts = {name: count for name, count in counts.items() if count is not None}
        if loss_counts.training and mean_counts and self._weighed == 1:
            self._all_reduce_named_counts(loss_counts, list(mean_counts))

        shares = []
        for name, count in mean_counts.items():
            guard_zero_count(terms[name], count)
            shares.append(Share(terms[name], count))
        sums = [term for name, term in terms.items() if name not in mean_counts]
        shares.append(Share(sum(sums, torch.zeros((), device=self.world.device)), None))
        self.report.description = "each term by its stated count"
        return shares

    def _all_reduce_named_counts(self, loss_counts: LossCounts, names: list[str]) -> None:
        if loss_counts.micro_batches:
            raise RecipeError(
                "Terms with counts of their own need the whole update's counts before its first backward pass. "
                "Pass the whole batch to one run.microbatches, and let micro_batch split it."
            )
        counts: list[Any] = [micro_batch.count for micro_batch in self._batch if not micro_batch.is_padding]
        local_counts = [sum(count[name] for count in counts) for name in names]
        on_device = map_tensors(lambda count: count.to(self.world.device, non_blocking=True), local_counts)
        loss_counts.set_global_counts(on_device)

    def _infer_and_weigh(self, loss_counts: LossCounts, micro_batch: MicroBatch, output: Any) -> Tensor:
        """`weigh_output` for a loss that states no count."""
        inference = self._get_inference()
        self._checks_inference = self.is_checking
        scored = inference.score(self._context(loss_counts, micro_batch), output)
        self._reach_loss()
        if scored.named is not None:
            shares = self._named_shares(loss_counts, micro_batch, scored)  # It refuses terms with no counts.
            return self._add(loss_counts, micro_batch, scored, shares)
        inferred = inference.shares(self._context(loss_counts, micro_batch), scored)
        weighted = self._add(loss_counts, micro_batch, scored, inferred.shares)
        if inferred.is_constant and loss_counts.training:
            # The backward pass still has to run through the model, as it does on the other ranks.
            return weighted + zero_from(output)
        return weighted

    def _agree_whether_to_infer(self, loss_counts: LossCounts, micro_batch: MicroBatch, scored: Scored) -> None:
        """A rank that joins the others' loop with no data cannot see whether they pass `count` to `run.backward`."""
        lacks_count = micro_batch.count is None and not micro_batch.is_padding
        self._checks_inference = any(self.world.gather(lacks_count))
        if self._checks_inference:
            inference = self._get_inference()
            if micro_batch.count is not None:
                inference.join_check(self._context(loss_counts, micro_batch), scored)

    def _add(self, loss_counts: LossCounts, micro_batch: MicroBatch, scored: Scored, shares: list[Share]) -> Tensor:
        """Adds the micro-batch to the totals, and returns its weighted loss."""
        count = shares[0].count
        uses_global_tokens = loss_counts.training and loss_counts.global_counts is None
        if uses_global_tokens and loss_counts.micro_batches == 0 and not loss_counts.is_whole_batch:
            if self.is_checking:
                self._agree_on_items_per_token(micro_batch, count)
            loss_counts.global_tokens *= self._items_per_token

        if loss_counts.is_whole_batch:
            metric_count: Count = 1
        elif count is not None:
            metric_count = count
        elif micro_batch.count is None:
            metric_count = self.splitter.count_labels(micro_batch)
        else:
            metric_count = micro_batch.rows
        return loss_counts.add(shares, scored.metrics, metric_count, micro_batch.is_padding)

    def _agree_on_items_per_token(self, micro_batch: MicroBatch, count: Count | None) -> None:
        """Sizes the provisional divisor for a loss whose items are not its labels, such as a mean over pixels.

        Without it the gradients would be far from their true size until the correction, and overflow or vanish in
        fp16. The factor is a power of two, so it changes no rounding.
        """
        items = float(count or 0)
        own_ratio = None
        if 0 < items < math.inf:
            # Fewer items than labels are only padding, unless the items are the samples.
            is_other_unit = items > micro_batch.tokens or items == micro_batch.rows
            own_ratio = items / micro_batch.tokens if is_other_unit else 1
        ratios = [ratio for ratio in self.world.gather(own_ratio) if ratio]
        if ratios:
            self._items_per_token = 2.0 ** round(math.log2(max(ratios)))

    def _reach_loss(self) -> None:
        self._weighed += 1
        if self._weighed == 1 and self._before_collectives:
            self._before_collectives()

    def _context(self, loss_counts: LossCounts, micro_batch: MicroBatch) -> MicroBatchContext:
        is_last = self._weighed == len(self._batch)
        return MicroBatchContext(micro_batch, loss_counts, self._batch, is_last, self._checks_inference)

    def _get_inference(self) -> CountInference:
        if self._inference is None:
            self._inference = self._make_inference(self.report)
        return self._inference


def _has_named_terms(micro_batch: MicroBatch, scored: Scored) -> bool:
    return scored.named is not None or isinstance(micro_batch.count, Mapping)
