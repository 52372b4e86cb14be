"""The rule by which the losses of a batch's micro-batches add up to the loss of the whole batch.

A loss is a sum of terms. A term that is a mean weighs as much as the number that it was divided by, which is read from
the graph for each micro-batch, so the rule holds however a later batch is masked. A sum is added as it is.
"""

import functools
import math
import operator
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from optforge.batches.micro_batches import Count, MicroBatch, Splitter
from optforge.errors import RecipeError
from optforge.losses.infer.private_autograd import Factor, Node, Term, leaf_of, terms_of
from optforge.losses.scoring import Scored
from optforge.runtime.trees import tensors_in

STATE_TERMS = "To state the terms, make the loss {name: term}, and have count_fn return {name: count}."

Kind = Literal["mean", "sum", "uncounted"]  # the last: a mean whose count the graph does not show, or a penalty
Counting = Literal["labels", "samples"] | tuple[Literal["nonzero", "total"], int]  # the last two, of a target's tensor


@dataclass(frozen=True)
class Reading:
    kind: Kind
    reciprocals: tuple[int, ...] = ()  # the factors that multiply by one over a count
    by_rows: bool = False  # it divides by the samples, so a count of one is no clamped zero
    is_sure: bool = False  # measured, and not guessed
    group: int = 0  # means with the same count on every batch share one


Observation = dict[Hashable, Reading]  # of the terms of one call


@dataclass(frozen=True)
class Share:
    """What one micro-batch has of a slot: a mean with its count, or a sum with None."""

    value: Tensor
    count: Count | None
    shown: Tensor | None = None  # reported in place of the value


@dataclass(frozen=True)
class Counted:
    term: Term
    reading: Reading
    count: Count | None  # of a mean


@dataclass(frozen=True)
class Shares:
    slots: list[Share]
    terms: Sequence[Counted] = ()
    knew: bool = True  # whether the rule had seen every term before


@dataclass(frozen=True)
class Rule:
    depth: float = math.inf
    readings: Mapping[Hashable, Reading] = field(default_factory=dict)
    apart: bool = False  # each count weights its own terms. Otherwise the leading count weights the whole loss
    counting: Counting | None = None  # in place of what the graph shows

    @classmethod
    def of(cls, depth: float, observations: Iterable[Observation], separable: bool) -> "Rule":
        readings: dict[Hashable, Reading] = {}
        mixed = False
        # The fullest numbers the groups.
        for observation in sorted(observations, key=lambda seen: (-len(seen), -sum(r.is_sure for r in seen.values()))):
            for key, reading in observation.items():
                known = readings.setdefault(key, reading)
                readings[key] = replace(known, by_rows=known.by_rows and reading.by_rows)
            kinds = {(readings[key].kind, readings[key].group) for key in observation}
            mixed |= len(kinds - {("uncounted", 0)} if ("mean", 0) in kinds else kinds) > 1
        return cls(depth, readings, apart=mixed and separable)

    @functools.cached_property
    def slots(self) -> int:
        """One for each group of means, one for the uncounted terms, and one for the sums."""
        return max((reading.group for reading in self.readings.values()), default=0) + 3

    def slot_of(self, reading: Reading) -> int:
        return {"mean": reading.group, "uncounted": self.slots - 2, "sum": self.slots - 1}[reading.kind]

    def read(self, scored: Scored, rows: int) -> tuple[list[Counted], bool]:
        """The terms of a micro-batch's loss, and whether this rule knew them all."""
        found, knew = [], True
        for key, term in keyed(terms_in(scored, self.depth)).items():
            reading = self.readings.get(key)
            if reading is None and is_nothing(term):
                continue
            knew &= reading is not None
            reading = reading or guess(term, rows)
            for factor in (term.factors[place] for place in reading.reciprocals):
                term.divisors.append(1 / factor.value)
                term.divisions.append((factor.node, term.divisors[-1]))
            found.append(Counted(term, reading, count_of(term, reading, rows) if reading.kind == "mean" else None))
        return found, knew

    def counts(self, terms: Sequence[Counted], rows: int) -> dict[int, Count | None]:
        """For each slot that the micro-batch has a term in."""
        counts: dict[int, Count | None] = {}
        for each in terms:
            counts.setdefault(self.slot_of(each.reading), rows if each.reading.kind == "uncounted" else each.count)
        return counts

    def shares(self, scored: Scored, micro_batch: MicroBatch, split: Splitter) -> Shares:
        """Also keeps a term with no items from making the gradients NaN."""
        terms, knew = self.read(scored, micro_batch.rows)
        if self.apart:
            guard(each.term for each in terms)
            return Shares(self._apart(scored, terms, micro_batch.rows), terms, knew)
        live = [each for each in terms if each.term.reduction != "weights" and not is_nothing(each.term)]
        means = sorted((each for each in live if each.count is not None), key=lambda each: each.reading.group)
        count: Count | None = None
        hidden = shown = None
        if not live and (terms or (self.readings and scored.outputs)):
            count = 0
        elif means and self.counting is None:
            count = means[0].count
        elif self.counting or not (split.sums_loss() or any(each.reading.kind == "sum" for each in live)):
            count = hidden = self._counted(micro_batch, split) * any_items(each.term for each in live)
        guard((each.term for each in terms), hidden)
        if len({each.reading.group for each in means}) > 1:  # another term may have no items where the first has some
            complete = functools.reduce(operator.and_, (any_items([each.term]) for each in means))
            shown = or_zero(complete, scored.loss.detach())
        return Shares([Share(scored.loss, count, shown)], terms, knew)

    def _apart(self, scored: Scored, terms: Sequence[Counted], rows: int) -> list[Share]:
        values = [torch.zeros((), device=scored.loss.device)] * self.slots
        for each in terms:
            value = value_of(each.term, scored)
            if value is None:
                raise RecipeError(f"The loss has terms with different counts that cannot be told apart. {STATE_TERMS}")
            values[self.slot_of(each.reading)] = values[self.slot_of(each.reading)] + value
        # Whatever has no gradient is in no term. It shows in the reported loss, as a part of the leading mean.
        values[0] = values[0] + (scored.loss - torch.stack(values).sum()).detach().nan_to_num(0.0, 0.0, 0.0)
        counts = self.counts(terms, rows) | {self.slots - 1: None}
        return [Share(value, counts.get(slot, 0)) for slot, value in enumerate(values)]

    def _counted(self, micro_batch: MicroBatch, split: Splitter) -> Count:
        if not isinstance(self.counting, tuple):
            return micro_batch.rows if self.counting == "samples" else split.count_labels(micro_batch)
        tensor = tensors_in(micro_batch.target)[self.counting[1]]
        return tensor.count_nonzero() if self.counting[0] == "nonzero" else tensor.sum(dtype=torch.float32)

    def describe(self) -> str:
        kinds = {reading.kind for reading in self.readings.values()}
        if self.apart:
            return "each term by its own count"
        if self.counting is None and "mean" in kinds and (self.slots > 3 or "sum" in kinds):
            return "mean, by the count of the leading term"
        if self.counting is None and "mean" in kinds:
            return "mean, by the count that the loss divides by"
        if self.counting is None and "sum" in kinds:
            return "sum"
        if isinstance(self.counting, tuple):
            what = "nonzero entries" if self.counting[0] == "nonzero" else "total"
            return f"mean, by the {what} of the target's tensor {self.counting[1]}"
        return "mean, by samples" if self.counting == "samples" else "mean, by labels, or else by samples"


def terms_in(scored: Scored, depth: float = math.inf) -> list[Term]:
    """If the loss function only hands on what the model computed, the terms are looked for in the model."""
    terms = terms_of(scored.loss.grad_fn, scored.outputs, depth)
    return terms_of(scored.loss.grad_fn, (), depth) if is_in_model(terms) else terms


def is_in_model(terms: Sequence[Term]) -> bool:
    return {term.reduction for term in terms} - {"weights"} == {"output"}


def keyed(terms: Iterable[Term]) -> dict[Hashable, Term]:
    """By a key that is the same for a term on every batch."""
    seen: Counter[Hashable] = Counter()
    found: dict[Hashable, Term] = {}
    for term in terms:
        form = term.reduction, *(factor.divides for factor in term.factors)
        found[form, seen[form]] = term
        seen[form] += 1
    return found


def is_nothing(term: Term) -> bool:
    """What a loss returns for a batch with no labels: `output.sum() * 0`, or a zero that requires a gradient."""
    zeros = (_is_number(factor) and not factor.divides and not factor.value for factor in term.factors)
    return term.reduction == "constant" or any(zeros)


def guess(term: Term, rows: int) -> Reading:
    """From the graph alone, for a loss that cannot be called again."""
    divisors = [factor for factor in term.factors if factor.divides and not factor.is_learned]
    by_rows = any(_is_number(factor) and factor.value == rows for factor in divisors)
    if term.reduction == "output":
        inner = terms_of(term.output)
        sums = all(guess(each, rows).kind == "sum" and each.shape[:1] == (rows,) for each in inner)
        return Reading("sum" if sums and not divisors else "uncounted")
    if term.reduction not in ("cross_entropy", "mean", "sum"):
        return Reading("uncounted")
    if term.reduction != "sum" or any(_may_be_count(factor, term, rows) for factor in divisors):
        return Reading("mean", by_rows=by_rows)
    # Items that were divided before they were summed may have been averaged. Halving is too common for that.
    divided = term.divisors or any(f.place == "beneath" and f.value > 2 and f.value % 1 == 0 for f in divisors)
    return Reading("uncounted" if divided else "sum")


def grouped(terms: Mapping[Hashable, Term], readings: Observation, numbers_vary: bool) -> Observation:
    """Numbers the counts, a cross-entropy's first. Those that follow from the shapes alone are in proportion."""
    groups: dict[Hashable, int] = {}
    numbered = dict(readings)
    for key in sorted(readings, key=lambda key: terms[key].reduction != "cross_entropy"):
        term, reading = terms[key], readings[key]
        if reading.kind == "mean":
            factors = [factor for factor in _counting_factors(term, reading) if not _is_number(factor)]
            if numbers_vary or term.selects:
                factors = _counting_factors(term, reading)
            numbered[key] = replace(reading, group=groups.setdefault(tuple(f.source for f in factors), len(groups)))
    return numbered


def divided_by(term: Term, reading: Reading) -> Count:
    count: Any = 1
    for factor in _counting_factors(term, reading):
        value = _widened(factor.value)
        count = count * value if factor.divides else count / value
    return abs(count)


def count_of(term: Term, reading: Reading, rows: int) -> Count:
    """`mask.sum().clamp(min=1)` is one for a micro-batch that has nothing, so there the masks decide."""
    count = divided_by(term, reading)
    for factor in _counting_factors(term, reading):
        if factor.place == "own" or (_is_number(factor) and (factor.value != 1 or (reading.by_rows and rows == 1))):
            continue
        if term.selects and not math.prod(term.shape):
            return 0
        for mask in term.masks:
            count = count * (mask().any() | (_widened(factor.value) != 1))
    by_row = [divisor for divisor in term.divisors if isinstance(divisor, Tensor) and divisor.numel() > 1]
    return functools.reduce(lambda total, divisor: total * divisor.any(), by_row, count)


def value_of(term: Term, scored: Scored) -> Tensor | None:
    """What the term adds to the loss: zero, and not NaN, if it has no items."""
    value = scored.values.get(term.top, leaf_of(term.top))
    if value is None:
        return None
    value = or_zero(any_items([term]), value.reshape(()).float())
    for factor in term.factors:
        if factor.place == "shared":  # one over a count of zero must not undo that
            scale = _widened(factor.value)
            if factor.divides:
                scale = 1 / (scale + (scale == 0))
            value = value * (scale if _is_number(factor) else scale.nan_to_num(posinf=0.0))
    return value * term.scale if term.scale != 1 else value


def any_items(terms: Iterable[Term]) -> Any:
    """Whether any of these terms was divided by no zero: a bool if the host knows, and else a tensor."""
    flags = [[d.any() if isinstance(d, Tensor) else bool(d) for d in term.divisors] for term in terms]
    flags = [[flag for flag in each if flag is not True] for each in flags]
    if not flags or not all(flags):
        return True
    return functools.reduce(operator.or_, (functools.reduce(operator.and_, each) for each in flags))


def or_zero(keep: Tensor | bool, value: Tensor) -> Tensor:
    return torch.where(keep, value, 0) if isinstance(keep, Tensor) else value if keep else torch.zeros_like(value)


def guard(terms: Iterable[Term], count: Count | None = None) -> None:
    """Keeps the 0/0 of a term with no items out of the gradients. Pass the `count` if the graph does not show it."""
    for term in terms:
        for node, divisor in term.divisions:
            _silence(node, divisor)
        for node in term.learned_products:
            _silence(node, any_items([term]))
        for node in term.unknowns:
            if count is not None:
                _silence(node, count, only_nan=True)  # another term may pass through it too


def _silence(node: Node, unless: Tensor | float, only_nan: bool = False) -> None:
    def hook(gradients: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
        return tuple(None if gradient is None else kept(gradient) for gradient in gradients)

    def kept(gradient: Tensor) -> Tensor:
        silent = gradient.nan_to_num(0.0, 0.0, 0.0) if only_nan else torch.zeros((), device=gradient.device)
        if not isinstance(unless, Tensor):
            return silent.to(gradient.dtype).expand_as(gradient)
        # The gradient of a broadcast operand has been summed to the operand's shape.
        fits = torch.broadcast_shapes(unless.shape, gradient.shape) == gradient.shape
        return torch.where(unless != 0 if fits else unless.any(), gradient, silent)

    if isinstance(unless, Tensor) or not unless:
        node.register_hook(hook)


def _counting_factors(term: Term, reading: Reading) -> list[Factor]:
    """Constants among them scale every micro-batch's count alike, so they do no harm."""
    dividing = (f for place, f in enumerate(term.factors) if f.divides or place in reading.reciprocals)
    return [factor for factor in dividing if not factor.is_learned]


def _may_be_count(factor: Factor, term: Term, rows: int) -> bool:
    if isinstance(factor.value, Tensor) or factor.place == "own" or not factor.value:
        return True
    if factor.place == "beneath" or factor.value % 1:
        return False
    elements = math.prod(term.shape) if term.shape else 0
    return bool(term.masks) or term.selects or not factor.value % rows or not elements % factor.value


def _is_number(factor: Factor) -> bool:
    return not isinstance(factor.value, Tensor)


def _widened(value: Tensor | float) -> Any:
    return value.float().reshape(()) if isinstance(value, Tensor) else value
