"""The first updates and evaluations: the ranks find one rule for the loss, check it, and warn if it does not hold."""

import math
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

from optforge.runtime.world import World
from optforge.training.loss_counts import LossCounts
from optforge.training.loss_rule import STATE_TERMS, Rule, Shares, terms_in, value_of
from optforge.training.micro_batches import MicroBatch, Splitter
from optforge.training.probe import Finding, Probe, guessed, variants_of
from optforge.training.scoring import Scored
from optforge.training.stand_ins import Part, can_join

_ELEMENTS = 2**22  # of the outputs that a check copies, unless two rows have more
_LARGEST_ROW = 2**25
_MOST_PARTS = 8
_WHOLE_BATCH = "micro_batch=null on one rank"

Counts = dict[int, float | None]  # by slot; None for a sum


class LossChecks:
    """Every rank makes the same calls. These read tensors and exchange objects, so a steady step makes none."""

    def __init__(self, world: World, split: Splitter, tolerance: float) -> None:
        self.world, self.split, self.tolerance = world, split, tolerance
        self.difference: float | None = None  # the largest that was measured
        self.warning: str | None = None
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
        reports = self.world.gather((self._measured, self._weighted, self._has_function))
        self._measured, self._weighted, self._kept = None, [], [] if is_last else self._kept
        micro_batches = [micro_batch for report in reports for micro_batch in report[1]]
        if len(micro_batches) < 2:
            return
        if measured := [report[0] for report in reports if report[0]]:
            difference, rows, parts = max(measured)
            self.difference = max(difference, self.difference or 0)
            if difference > self.tolerance:
                self.warn(
                    f"The loss is no sum or mean over items, so micro-batches and ranks change it: on {rows} samples "
                    f"in {parts} parts its gradient is {difference:.1%} off that of the whole. Each part trains on "
                    f"its own loss. For the update of one big batch use {_WHOLE_BATCH}, or make the loss a mean over "
                    "items. If it is one already, pass count_fn."
                )
        if loss_counts.training and (rule.apart or not self._probed):
            self._compare_weights(rule, loss_counts, micro_batches)
        if not self._probed and any(report[2] for report in reports):
            self.warn(
                "The loss takes a function of a mean, such as its root, so micro-batches and ranks change it. Each "
                f"part trains on its own loss. For the update of one big batch use {_WHOLE_BATCH}, or the mean itself."
            )

    def warn(self, message: str) -> None:
        if self.warning is None:
            self.warning = message
            warnings.warn(message, stacklevel=2)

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
            self.warn(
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
