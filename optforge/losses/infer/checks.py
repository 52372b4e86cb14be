"""The first updates and evaluations: the ranks find one rule for the loss, and check that its parts add up."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from optforge.batches.micro_batches import MicroBatch, Splitter
from optforge.batches.parts import Part, can_join
from optforge.losses.counts import LossCounts
from optforge.losses.infer.probe import Finding, Probe, guessed, variants_of
from optforge.losses.rule import STATE_TERMS, Rule, Shares, terms_in, value_of
from optforge.losses.scoring import Scored
from optforge.runtime.world import World

_ELEMENTS = 2**22  # of the outputs that a check copies, unless two rows have more
_LARGEST_ROW = 2**25
_MOST_PARTS = 8

Counts = dict[int, float | None]  # by slot; None for a sum


class _Report(NamedTuple):
    """One rank's, on one update."""

    measured: tuple[float, int, int] | None  # the difference, on how many samples, in how many parts
    weighted: list[tuple[Counts, Counts]]
    has_function: bool
    coupling: float | None
    has_kept_rows: bool


class LossChecks:
    """Every rank makes the same calls. These read tensors and exchange objects, so a steady step makes none."""

    def __init__(self, world: World, split: Splitter, tolerance: float) -> None:
        self.world, self.split, self.tolerance = world, split, tolerance
        self.difference: float | None = None  # the largest that was measured
        self.mismatch: str | None = None  # why the parts do not give the whole batch's gradient, once that is known
        self.coupling: float | None = None  # that a replay of the user's own loss has shown
        self._probe = Probe(split.loss_fn, split, world.device)
        self._findings: list[Finding] = []
        self._refuted: set[Hashable] = set()
        self._probed = False
        self._kept: list[Part] = []
        self._measured: tuple[float, int, int] | None = None
        self._weighted: list[tuple[Counts, Counts]] = []  # each micro-batch's counts, as used and as they truly are
        self._has_function = False

    def learn(self, scored: Scored, micro_batch: MicroBatch, part: Part | None, later: Sequence[MicroBatch]) -> Rule:
        """`part` is None if the loss cannot be called again. `later` are this rank's other micro-batches."""
        self._weighted = []
        terms = terms_in(scored)
        separable = part is not None and all(value_of(term, scored) is not None for term in terms)
        plain = bool(terms) and all(term.plain or term.reduction in ("output", "weights") for term in terms)
        parts = [] if part is None or plain else _stand_ins(part, later)
        finding = self._probe.find(scored, micro_batch.rows, parts, separable) if parts else None
        findings = self.world.gather(finding or guessed(scored, micro_batch.rows, separable))
        probed = [each for each in findings if each.probed]
        depth = min(each.depth for each in probed or findings)
        self._findings = [each for each in (*findings, *self._findings) if each.depth == depth]
        separable = all(each.separable for each in findings)
        rule = Rule.of(depth, (seen for each in self._findings for seen in each.observations), separable)
        self._probed = bool(probed)
        if not probed:
            return rule
        variants = variants_of(rule, min(each.targets for each in probed), separable)
        return self._best_of(variants, _at_least_two(parts) if finding else [])

    def watch(self, rule: Rule, micro_batch: MicroBatch, part: Part | None, shares: Shares, last: bool) -> None:
        if not micro_batch.padding:
            used = {slot: _number(share.count) for slot, share in enumerate(shares.slots)}
            true = {slot: _number(count) for slot, count in rule.counts(shares.terms, micro_batch.rows).items()}
            self._weighted.append((used, true))
            self._has_function |= any(each.term.reduction == "function" for each in shares.terms)
        if part is None or not self._probed or self._measured:
            return
        has_room = len(self._kept) < 2 or sum(each.elements for each in self._kept) < _ELEMENTS
        if not micro_batch.padding and has_room and len(self._kept) < _MOST_PARTS and (rows := _rows_to_copy(part)):
            copy = part.cut(0, rows)
            self._kept = [*(each for each in self._kept if can_join(each, copy)), copy]
        if last and sum(each.rows for each in self._kept) > 1:  # a single sample waits for the next batch
            parts, self._kept = _at_least_two(self._kept), []
            if (difference := self._probe.difference(rule, parts)) is not None:
                self._measured = difference, sum(each.rows for each in parts), len(parts)

    def conclude(self, rule: Rule, loss_counts: LossCounts, is_last: bool) -> None:
        has_balancing_loss = "balancing_loss" in loss_counts.metric_names  # it is a micro-batch's own, as everywhere
        reports = self.world.gather(
            _Report(self._measured, self._weighted, self._has_function, self.coupling, bool(self._kept))
        )
        measured = [report.measured for report in reports if report.measured]
        if not measured and sum(report.has_kept_rows for report in reports) > 1:
            measured = self._measure_over_ranks(rule)
        self._measured = None
        self._weighted = []
        self._kept = [] if is_last else self._kept
        micro_batches = [micro_batch for report in reports for micro_batch in report.weighted]
        if len(micro_batches) < 2:
            return
        if measured:
            difference, rows, parts = max(measured)
            self.difference = max(difference, self.difference or 0)
            if difference > self.tolerance:
                self.note_mismatch(
                    f"The loss is no sum or mean over items: on {rows} samples in {parts} parts, its gradient is "
                    f"{difference:.1%} off that of the whole."
                )
        if loss_counts.training and (rule.apart or not self._probed) and not has_balancing_loss:
            self._compare_weights(rule, loss_counts, micro_batches)
        if not self._probed and any(report.has_function for report in reports):
            self.note_mismatch("The loss takes a function of a mean, such as its root.")
        if any((report.coupling or 0) > self.tolerance for report in reports):
            self.note_mismatch("The loss couples its samples: the gradient for one depends on the others.")

    def note_mismatch(self, reason: str) -> None:
        self.mismatch = self.mismatch or reason

    def _measure_over_ranks(self, rule: Rule) -> list[tuple[float, int, int]]:
        """For ranks that have one sample each, so that none could try a split by itself."""
        parts = [part for own in self.world.gather([each.portable() for each in self._kept]) for part in own]
        parts = [part for part in parts if can_join(parts[0], part)][:_MOST_PARTS]
        difference = self.world.broadcast(self._probe.difference(rule, parts) if len(parts) > 1 else None)
        return [] if difference is None else [(difference, sum(part.rows for part in parts), len(parts))]

    def _best_of(self, variants: Sequence[Rule], parts: Sequence[Part]) -> Rule:
        """A batch with no padding cannot tell the variants apart, so they are tried on a padded copy too."""
        batches = [parts, [*parts[:-1], parts[-1].padded_with_zeros()]] if parts else []
        fitting = []
        for variant in variants:
            name = variant.describe(), frozenset(variant.readings)
            if name in self._refuted:
                continue
            rows = self.world.gather([self._probe.difference(variant, batch) for batch in batches] or [None, None])
            real, padded = ([each for each in column if each is not None] for column in zip(*rows, strict=True))
            if max(real, default=0) > self.tolerance:
                self._refuted.add(name)
            elif real or variant is variants[0]:
                if max(padded, default=0) <= self.tolerance:
                    return variant
                fitting.append(variant)
        return (fitting or variants)[0]

    def _compare_weights(self, rule: Rule, loss_counts: LossCounts, micro_batches: list[tuple[Counts, Counts]]) -> None:
        """The weight that each term of each micro-batch got, against the one that its own count would have given it."""
        foreseen = None if loss_counts.foreseen is None else loss_counts.foreseen.tolist()
        leading = sum(used[0] or 0 for used, _ in micro_batches)
        worst = 0.0
        for slot in {slot for _, true in micro_batches for slot in true}:
            # A penalty may take any weights of sum one.
            if slot == rule.slots - 2 and not (rule.apart or loss_counts.sums):
                continue
            total = sum(true.get(slot) or 0 for _, true in micro_batches)
            pairs = [(used, true[slot]) for used, true in micro_batches if true.get(slot, 0) != 0]
            due = [1.0 if count is None else count / total for _, count in pairs]
            if foreseen is None:
                given = [1.0 if loss_counts.sums else (used[0] or 0) / (leading or 1) for used, _ in pairs]
            else:
                correction = foreseen[0] / leading if foreseen[0] and leading else 1
                given = [correction * (count or 1) / (foreseen[slot] or 1) for _, count in pairs]
            worst = max(worst, math.dist(due, given) / (math.hypot(*due) or 1))
        if worst > self.tolerance:
            self.difference = max(worst, self.difference or 0)
            self.note_mismatch(
                "The terms of the loss have different counts, which are not known before the model has run, so a "
                f"term's weight in a micro-batch or rank is {worst:.1%} off that in one big batch. {STATE_TERMS}"
            )


def _stand_ins(part: Part, later: Sequence[MicroBatch]) -> list[Part]:
    """The first micro-batch's outputs with each one's targets: the rule is needed before the others have run."""
    rows = _rows_to_copy(part)
    if not rows:
        return []
    first = part.cut(0, rows)
    count = min(_MOST_PARTS, max(2, _ELEMENTS // max(1, first.elements)))
    others = [Part(None, each, ()).cut(0, min(rows, each.rows)).micro_batch for each in later[: count - 1]]
    return [first, *(each for each in map(first.standing_in, others) if can_join(first, each))]


def _rows_to_copy(part: Part) -> int:
    row = max(1, part.elements // part.rows)
    return 0 if row > _LARGEST_ROW or not part.micro_batch.in_rows else min(part.rows, max(1, _ELEMENTS // 2 // row))


def _at_least_two(parts: Sequence[Part]) -> Sequence[Part]:
    """Unequal, since equal parts have equal weights under any rule."""
    if len(parts) > 1:
        return parts
    rows, cut = parts[0].rows, max(1, parts[0].rows // 3)
    return [parts[0].cut(0, cut), parts[0].cut(cut, rows)] if rows > 1 else [*parts, *parts]


def _number(count: Any) -> float | None:
    return None if count is None else float(count)
