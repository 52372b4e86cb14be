"""The inference of a count, as the normalizer calls it for each micro-batch of a loss that states none."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from optforge.batches.counts import Count
from optforge.batches.micro_batches import MicroBatch, Splitter
from optforge.batches.parts import Part
from optforge.losses.counts import LossCounts, Share
from optforge.losses.infer.checks import LossChecks
from optforge.losses.infer.graph_scoring import GraphScored, marked, score_in_evaluation, score_with_graph
from optforge.losses.infer.private_autograd import terms_of
from optforge.losses.infer.private_nodes import collectives_so_far
from optforge.losses.infer.readings import is_in_model
from optforge.losses.infer.rule import Rule
from optforge.losses.infer.sandbox import Sandbox
from optforge.losses.infer.term_counts import any_items, guard
from optforge.losses.interface import WHOLE_BATCH, InferredShares, LossReport, MicroBatchContext
from optforge.losses.scoring import Scored
from optforge.runtime.trees import tensors_in, with_tensors
from optforge.runtime.world import World

# The relative difference of gradients that still counts as rounding.
_TOLERANCE = 1e-3
_TOLERANCE_IN_HALF = 2e-2


class GraphInference:
    """Reads each micro-batch's counts from the loss's graph. It implements `CountInference`.

    Args:
        world: The data-parallel ranks.
        splitter: It has the loss function.
        in_half: Whether the model computes in bf16 or fp16, so that the checks allow for more rounding.
        report: Where the findings go.
    """

    def __init__(self, world: World, splitter: Splitter, in_half: bool, report: LossReport) -> None:
        self.world = world
        self.splitter = splitter
        self.loss_fn = splitter.loss_fn
        self.report = report
        self.rule = Rule()
        self._checks = LossChecks(world, splitter, report, _TOLERANCE_IN_HALF if in_half else _TOLERANCE)
        self._sandbox = Sandbox(checks_labels=False)
        self._learned_in_training: list[bool] = []

    def score(self, context: MicroBatchContext, output: Any) -> GraphScored:
        """Calls the loss function in such a way that its graph can be read, even in an evaluation."""
        micro_batch = context.micro_batch
        training = context.loss_counts.training
        learns_rule = context.is_checking and context.is_first
        keeps_values = learns_rule or (self.rule.by_term and not context.loss_counts.is_whole_batch)
        collectives_before = collectives_so_far() if learns_rule else 0
        learned = self._which_are_learned(output, micro_batch, training)

        if training or self.report.is_in_model:
            scored = score_with_graph(output, micro_batch.target, self.loss_fn, keeps_values)
        else:
            scored = score_in_evaluation(output, micro_batch.target, self.loss_fn, learned, keeps_values)

        if learns_rule and training and self.loss_fn is not None:
            self.report.is_in_model = is_in_model(terms_of(scored.loss.grad_fn, scored.outputs))
        # A further call, which the other ranks do not make, would leave such a loss waiting for them.
        talks_to_other_ranks = learns_rule and collectives_so_far() != collectives_before
        if self.report.is_in_model or talks_to_other_ranks:
            return scored
        return replace(scored, part=Part(output, micro_batch, learned))

    def shares(self, context: MicroBatchContext, scored: Scored) -> InferredShares:
        """Reads the counts, and guards the gradients of terms with no items."""
        scored = GraphScored.of(scored)
        micro_batch = context.micro_batch
        loss_counts = context.loss_counts
        if loss_counts.is_whole_batch:
            return InferredShares([self._share_of_whole_batch(scored)], is_constant=False)

        if context.is_checking and context.is_first:
            self.rule = self._checks.learn(scored, micro_batch, self._later_micro_batches(context))
        terms, has_new_term = self.rule.read(scored, micro_batch.rows)
        shares = self.rule.shares(scored, terms, micro_batch, self.splitter)
        self.report.met_new_term |= has_new_term
        self.report.description = self.rule.describe()

        if self.rule.by_term and loss_counts.training and context.is_first:
            assert scored.part is not None
            loss_counts.set_global_counts(self._local_counts(context, scored.part, shares))
        if context.is_checking:
            self._checks.watch(self.rule, context, scored.part, terms, shares)

        graph_was_read = bool(terms or (self.rule.readings and scored.outputs))
        return InferredShares(shares, is_constant=graph_was_read and all(each.term.is_nothing for each in terms))

    def join_check(self, context: MicroBatchContext, scored: Scored) -> None:
        """Takes part in the collectives of a check, on a rank whose own count is stated while another's is not."""
        without_graph = GraphScored(scored.loss.detach())
        self.rule = self._checks.learn(without_graph, context.micro_batch, later=[])

    def finish_check(self, loss_counts: LossCounts, is_last_check: bool) -> None:
        """Ends an update or evaluation that was checked, and writes what the ranks found into the report."""
        self._checks.conclude(self.rule, loss_counts, is_last_check)

    def _share_of_whole_batch(self, scored: GraphScored) -> Share:
        """A batch that is not split needs no count. The graph only tells whether it has any items."""
        terms = terms_of(scored.loss.grad_fn, scored.outputs)
        guard(terms)
        self.report.description = self.report.description or WHOLE_BATCH
        return Share(scored.loss, any_items(terms))

    def _local_counts(self, context: MicroBatchContext, first: Part, shares: Sequence[Share]) -> list[Count]:
        """Returns this rank's total for each slot but the sums', before its later micro-batches have run.

        Their counts come from calls of the loss on blank outputs, since a count nearly always follows from the target.
        """
        first_counts: list[Any] = [0 if first.micro_batch.is_padding else share.count for share in shares[:-1]]
        totals = first_counts
        for micro_batch in self._later_micro_batches(context):
            try:
                counts = self._counts_of(first.standing_in(micro_batch, self._sandbox.blank))
            except Exception:  # The user's code may raise anything on blank outputs.
                counts = [count * micro_batch.rows / first.rows for count in first_counts]
                self.report.has_guessed_counts = True
            totals = [total + count for total, count in zip(totals, counts, strict=True)]
        return totals

    def _counts_of(self, part: Part) -> list[Any]:
        tensors = []
        for tensor, is_learned in zip(tensors_in(part.output), part.learned, strict=True):
            tensors.append(marked(tensor) if is_learned else tensor)
        output = with_tensors(part.output, tensors)
        with self._sandbox.around(self.loss_fn):
            scored = score_with_graph(output, part.micro_batch.target, self.loss_fn)
        terms = self.rule.read(scored, part.rows).terms
        counts = self.rule.counts_by_slot(terms, part.rows)
        return [counts.get(slot, 0) for slot in range(self.rule.sum_slot)]

    def _later_micro_batches(self, context: MicroBatchContext) -> list[MicroBatch]:
        """Returns the real micro-batches after the first, with only their targets on the device."""
        later = []
        for micro_batch in context.batch[1:]:
            if not micro_batch.is_padding:
                target = MicroBatch(None, micro_batch.target).to(self.world.device).target
                later.append(replace(micro_batch, target=target))
        return later

    def _which_are_learned(self, output: Any, micro_batch: MicroBatch, training: bool) -> list[bool]:
        """Returns, for each tensor of the output, whether a gradient flows back through it.

        In an evaluation nothing has a gradient, so the last update tells. Before the first update it is guessed.
        """
        tensors = tensors_in(output)
        if training:
            self._learned_in_training = [tensor.requires_grad for tensor in tensors]
        if len(self._learned_in_training) == len(tensors):
            return self._learned_in_training
        handed_on = {id(tensor) for tensor in tensors_in((micro_batch.inputs, micro_batch.target))}
        return [tensor.is_floating_point() and id(tensor) not in handed_on for tensor in tensors]
