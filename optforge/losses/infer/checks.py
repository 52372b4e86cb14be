"""The first updates and evaluations, in which the ranks agree on one rule for the loss and check it.

1. `learn`, at the first micro-batch: each rank probes the loss, and all merge their findings into one rule.
2. `watch`, at every micro-batch: it notes the counts that were used, and keeps a few rows of the outputs. At the last
   one it measures whether those parts add up to their whole.
3. `conclude`: the ranks exchange what they saw. If a split changes the gradient, the report gets a mismatch, and
   training/exactness.py decides what follows from it.

These calls read tensors and exchange objects, so a steady step makes none of them. Every rank makes the same ones.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from optforge.batches.counts import Count
from optforge.batches.micro_batches import MicroBatch, Splitter
from optforge.batches.parts import Part, can_join
from optforge.losses.counts import LossCounts, Share
from optforge.losses.infer.graph_scoring import GraphScored
from optforge.losses.infer.probe import Finding, Probe, guessed_finding, variants_of
from optforge.losses.infer.readings import terms_in
from optforge.losses.infer.rule import CountedTerm, Rule
from optforge.losses.infer.term_counts import value_of
from optforge.losses.interface import STATE_TERMS, LossReport, MicroBatchContext
from optforge.runtime.world import World

_COPIED_ELEMENTS = 2**22  # A check copies about this many values of the outputs, unless two rows have more.
_LARGEST_ROW = 2**25  # Outputs with more values for one sample are not probed.
_MOST_PARTS = 8


class _Measurement(NamedTuple):
    """How far the gradient of some rows in parts is from that of the same rows in one piece."""

    difference: float
    rows: int
    parts: int


class _SlotCounts(NamedTuple):
    """One micro-batch's counts, by slot. None stands for a sum."""

    used: dict[int, float | None]  # Those that weighted it.
    true: dict[int, float | None]  # Those that its terms have.


class _RankReport(NamedTuple):
    """What one rank saw in one update."""

    measurement: _Measurement | None
    counts: list[_SlotCounts]
    has_function_of_mean: bool
    coupling: float | None
    has_kept_rows: bool


class LossChecks:
    """Finds the rule, and writes into `report` whether it gives the gradient of one big batch.

    Args:
        world: The data-parallel ranks.
        splitter: It has the loss function.
        report: Where differences and mismatches go.
        tolerance: The relative difference of gradients that still counts as rounding.
    """

    def __init__(self, world: World, splitter: Splitter, report: LossReport, tolerance: float) -> None:
        self.world = world
        self.report = report
        self.tolerance = tolerance
        self._probe = Probe(splitter, world.device)
        self._findings: list[Finding] = []  # Of all ranks and all checks so far.
        self._refuted: set[Hashable] = set()  # The variants of the rule that have failed on real data.
        self._is_probed = False  # Whether any rank could probe the loss in this check.
        self._kept: list[Part] = []
        self._measurement: _Measurement | None = None
        self._counts: list[_SlotCounts] = []
        self._has_function_of_mean = False

    def learn(self, scored: GraphScored, micro_batch: MicroBatch, later: Sequence[MicroBatch]) -> Rule:
        """Returns the rule, which is the same on all ranks. `later` are this rank's other micro-batches."""
        self._counts = []
        terms = terms_in(scored)
        is_separable = scored.part is not None and all(value_of(term, scored) is not None for term in terms)
        is_plain = bool(terms) and all(term.is_plain or term.reduction in ("output", "weights") for term in terms)

        parts = [] if scored.part is None or is_plain else _parts_to_probe(scored.part, later)
        measured = self._probe.find(scored, micro_batch.rows, parts, is_separable) if parts else None
        findings: list[Finding] = self.world.gather(measured or guessed_finding(scored, micro_batch.rows, is_separable))

        probed = [finding for finding in findings if finding.is_probed]
        depth = min(finding.depth for finding in probed or findings)
        self._findings = [finding for finding in (*findings, *self._findings) if finding.depth == depth]
        observations = [observation for finding in self._findings for observation in finding.observations]
        is_separable_everywhere = all(finding.is_separable for finding in findings)
        rule = Rule.of(depth, observations, is_separable_everywhere)
        self._is_probed = bool(probed)
        if not probed:
            return rule

        target_tensors = min(finding.target_tensors for finding in probed)
        variants = variants_of(rule, target_tensors, is_separable_everywhere)
        return self._best_of(variants, _at_least_two(parts) if measured else [])

    def watch(
        self,
        rule: Rule,
        context: MicroBatchContext,
        part: Part | None,
        terms: Sequence[CountedTerm],
        shares: Sequence[Share],
    ) -> None:
        """Notes how one micro-batch was weighted. `part` is None if the loss cannot be called again."""
        micro_batch = context.micro_batch
        if not micro_batch.is_padding:
            used = {slot: _as_number(share.count) for slot, share in enumerate(shares)}
            true = {slot: _as_number(count) for slot, count in rule.counts_by_slot(terms, micro_batch.rows).items()}
            self._counts.append(_SlotCounts(used, true))
            self._has_function_of_mean |= any(counted.term.reduction == "function" for counted in terms)

        if part is None or not self._is_probed or self._measurement:
            return
        if not micro_batch.is_padding:
            self._keep_rows_of(part)
        # A single sample cannot be split, so it waits for the next batch.
        if context.is_last and sum(kept.rows for kept in self._kept) > 1:
            parts = _at_least_two(self._kept)
            self._kept = []
            self._measurement = _measurement_of(self._probe.difference(rule, parts), parts)

    def conclude(self, rule: Rule, loss_counts: LossCounts, is_last_check: bool) -> None:
        """Exchanges what the ranks saw, and notes any mismatch. All ranks come to the same result."""
        own = _RankReport(
            self._measurement, self._counts, self._has_function_of_mean, self.report.coupling, bool(self._kept)
        )
        reports: list[_RankReport] = self.world.gather(own)
        measurement = max((report.measurement for report in reports if report.measurement), default=None)
        if measurement is None and sum(report.has_kept_rows for report in reports) > 1:
            measurement = self._measure_over_ranks(rule)
        self._measurement = None
        self._counts = []
        if is_last_check:
            self._kept = []

        all_counts = [counts for report in reports for counts in report.counts]
        if len(all_counts) < 2:  # Nothing was split.
            return
        if measurement is not None:
            self.report.note_difference(measurement.difference)
            if measurement.difference > self.tolerance:
                self.report.note_mismatch(
                    f"The loss is no sum or mean over items: on {measurement.rows} samples in {measurement.parts} "
                    f"parts, its gradient is {measurement.difference:.1%} off that of the whole."
                )
        # The balancing loss of a mixture of experts is each micro-batch's own, as in every other trainer.
        has_balancing_loss = "balancing_loss" in loss_counts.metric_names
        if loss_counts.training and (rule.by_term or not self._is_probed) and not has_balancing_loss:
            self._compare_weights(rule, loss_counts, all_counts)
        if not self._is_probed and any(report.has_function_of_mean for report in reports):
            self.report.note_mismatch("The loss takes a function of a mean, such as its root.")
        if any((report.coupling or 0) > self.tolerance for report in reports):
            self.report.note_mismatch("The loss couples its samples: the gradient for one depends on the others.")

    def _keep_rows_of(self, part: Part) -> None:
        has_room = len(self._kept) < 2 or sum(kept.elements for kept in self._kept) < _COPIED_ELEMENTS
        rows = _rows_to_copy(part)
        if has_room and len(self._kept) < _MOST_PARTS and rows:
            copy = part.cut(0, rows)
            self._kept = [kept for kept in self._kept if can_join(kept, copy)]
            self._kept.append(copy)

    def _measure_over_ranks(self, rule: Rule) -> _Measurement | None:
        """For ranks that have one sample each, so that none could try a split by itself."""
        by_rank = self.world.gather([kept.portable() for kept in self._kept])
        parts = [part for own in by_rank for part in own]
        parts = [part for part in parts if can_join(parts[0], part)][:_MOST_PARTS]
        difference = self._probe.difference(rule, parts) if len(parts) > 1 else None
        return _measurement_of(self.world.broadcast(difference), parts)

    def _best_of(self, variants: Sequence[Rule], parts: Sequence[Part]) -> Rule:
        """Returns the first variant under which the parts add up, on all ranks. This rank may have no `parts`.

        A batch with no padding cannot tell the variants apart, so they are tried on a padded copy too. That copy may
        make no sense to the loss, so a variant that fails only there is still better than none.
        """
        padded_parts = [*parts[:-1], parts[-1].padded_with_zeros()] if parts else []
        fit_real_data = []
        for variant in variants:
            name = variant.describe(), frozenset(variant.readings)
            if name in self._refuted:
                continue
            own_real = self._probe.difference(variant, parts) if parts else None
            own_padded = self._probe.difference(variant, padded_parts) if parts else None
            by_rank = self.world.gather((own_real, own_padded))
            on_real = [real for real, _ in by_rank if real is not None]
            on_padded = [padded for _, padded in by_rank if padded is not None]

            if max(on_real, default=0) > self.tolerance:
                self._refuted.add(name)
            elif on_real or variant is variants[0]:  # Only the graph's own rule is taken with no measurement.
                if max(on_padded, default=0) <= self.tolerance:
                    return variant
                fit_real_data.append(variant)
        return fit_real_data[0] if fit_real_data else variants[0]

    def _compare_weights(self, rule: Rule, loss_counts: LossCounts, all_counts: list[_SlotCounts]) -> None:
        """Compares the weight that each term of each micro-batch got with the one that its own count asks for."""
        worst = 0.0
        for slot in {slot for counts in all_counts for slot in counts.true}:
            # A penalty is the same in every micro-batch, so any weights that add up to one are right for it.
            if slot == rule.uncounted_slot and not (rule.by_term or loss_counts.has_sum):
                continue
            due, given = _weights_of_slot(slot, loss_counts, all_counts)
            worst = max(worst, math.dist(due, given) / (math.hypot(*due) or 1))
        if worst > self.tolerance:
            self.report.note_difference(worst)
            self.report.note_mismatch(
                "The terms of the loss have different counts, which are not known before the model has run, so a "
                f"term's weight in a micro-batch or rank is {worst:.1%} off that in one big batch. {STATE_TERMS}"
            )


def _weights_of_slot(
    slot: int, loss_counts: LossCounts, all_counts: list[_SlotCounts]
) -> tuple[list[float], list[float]]:
    """Returns the weights that were due and those that were given, for the micro-batches with items in this slot."""
    global_counts = None if loss_counts.global_counts is None else loss_counts.global_counts.tolist()
    leading_total = sum(counts.used[0] or 0 for counts in all_counts)
    true_total = sum(counts.true.get(slot) or 0 for counts in all_counts)
    due = []
    given = []
    for counts in all_counts:
        count = counts.true.get(slot, 0)
        if count == 0:
            continue
        due.append(1.0 if count is None else count / true_total)
        if global_counts is not None:
            correction = global_counts[0] / leading_total if global_counts[0] and leading_total else 1
            given.append(correction * (count or 1) / (global_counts[slot] or 1))
        elif loss_counts.has_sum:
            given.append(1.0)
        else:
            given.append((counts.used[0] or 0) / (leading_total or 1))
    return due, given


def _measurement_of(difference: float | None, parts: Sequence[Part]) -> _Measurement | None:
    if difference is None:
        return None
    return _Measurement(difference, sum(part.rows for part in parts), len(parts))


def _parts_to_probe(part: Part, later: Sequence[MicroBatch]) -> list[Part]:
    """Pairs the first micro-batch's outputs with each one's targets, since the rule is needed before the others run."""
    rows = _rows_to_copy(part)
    if not rows:
        return []
    first = part.cut(0, rows)
    most_parts = min(_MOST_PARTS, max(2, _COPIED_ELEMENTS // max(1, first.elements)))
    parts = [first]
    for micro_batch in later[: most_parts - 1]:
        few_rows = Part(None, micro_batch, ()).cut(0, min(rows, micro_batch.rows)).micro_batch
        stand_in = first.standing_in(few_rows)
        if can_join(first, stand_in):
            parts.append(stand_in)
    return parts


def _rows_to_copy(part: Part) -> int:
    """Returns zero if the part cannot be cut by rows, or if even one row is too large."""
    row_elements = max(1, part.elements // part.rows)
    if row_elements > _LARGEST_ROW or not part.micro_batch.in_rows:
        return 0
    return min(part.rows, max(1, _COPIED_ELEMENTS // 2 // row_elements))


def _at_least_two(parts: Sequence[Part]) -> Sequence[Part]:
    """Cuts a single part in two. They are unequal, since equal parts have equal weights under any rule."""
    if len(parts) > 1:
        return parts
    (part,) = parts
    if part.rows == 1:
        return [part, part]
    boundary = max(1, part.rows // 3)
    return [part.cut(0, boundary), part.cut(boundary, part.rows)]


def _as_number(count: Count | None) -> float | None:
    return None if count is None else float(count)
