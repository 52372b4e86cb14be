"""Says what each term of a loss is: a mean over items, a sum, or neither.

The graph shows that a term is `errors.sum() / 12`, but not whether that 12 counts the items or is a constant. A
`Reading` settles that. probe.py measures it where the loss can be called again, and `guess` is for where it cannot.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from optforge.losses.infer.graph_scoring import GraphScored
from optforge.losses.infer.private_autograd import terms_of
from optforge.losses.infer.terms import Factor, Term

# "uncounted" is a mean whose count the graph does not show, or a penalty on the weights.
Kind = Literal["mean", "sum", "uncounted"]


@dataclass(frozen=True)
class Reading:
    """How one term behaves when a batch is split.

    Attributes:
        kind: Whether it is a mean, a sum or neither.
        reciprocals: The indices of the factors that multiply it by one over a count, as in `sum * (1 / n)`.
        by_rows: Whether it is divided by the number of samples, so that a count of one is no clamped zero.
        is_measured: Whether a probe has measured this, so that it is no guess.
        group: Means that have the same count on every batch share a number. The leading mean has 0.
    """

    kind: Kind
    reciprocals: tuple[int, ...] = ()
    by_rows: bool = False
    is_measured: bool = False
    group: int = 0


Observation = dict[Hashable, Reading]  # The readings of one call of the loss, by the keys that `keyed` gives.


def terms_in(scored: GraphScored, depth: float = math.inf) -> list[Term]:
    """Returns the loss's terms. If the loss function only hands on a loss of the model's, it reads the model's."""
    terms = terms_of(scored.loss.grad_fn, scored.outputs, depth)
    if is_in_model(terms):
        return terms_of(scored.loss.grad_fn, (), depth)
    return terms


def is_in_model(terms: Sequence[Term]) -> bool:
    """Returns whether every term that depends on the batch is a number that the model has computed."""
    return {term.reduction for term in terms} - {"weights"} == {"output"}


def keyed(terms: Iterable[Term]) -> dict[Hashable, Term]:
    """Returns the terms by keys that are the same on every batch: a term's form, and its turn among equal ones."""
    seen: Counter[Hashable] = Counter()
    by_key: dict[Hashable, Term] = {}
    for term in terms:
        form = term.reduction, *(factor.divides for factor in term.factors)
        by_key[form, seen[form]] = term
        seen[form] += 1
    return by_key


def guess(term: Term, rows: int) -> Reading:
    """Reads a term from the graph alone, with no value of a tensor. `rows` is the micro-batch's number of samples."""
    divisors = [factor for factor in term.factors if factor.divides and not factor.is_learned]
    if term.reduction == "output":
        inner_terms = terms_of(term.output)
        sums_over_samples = all(
            guess(inner, rows).kind == "sum" and inner.shape[:1] == (rows,) for inner in inner_terms
        )
        return Reading("sum" if sums_over_samples and not divisors else "uncounted")
    if term.reduction not in ("cross_entropy", "mean", "sum"):
        return Reading("uncounted")
    if term.reduction != "sum" or any(_may_be_count(factor, term, rows) for factor in divisors):
        by_rows = any(factor.is_number and factor.value == rows for factor in divisors)
        return Reading("mean", by_rows=by_rows)
    # Items that were divided before they were summed may have been averaged. Halving is too common to mean that.
    if term.divisors:
        return Reading("uncounted")
    for factor in divisors:
        if factor.place == "beneath" and factor.value > 2 and factor.value % 1 == 0:
            return Reading("uncounted")
    return Reading("sum")


def grouped(terms: Mapping[Hashable, Term], readings: Observation, numbers_vary: bool) -> Observation:
    """Returns the readings with their groups numbered, a cross-entropy's first.

    Counts that follow from the shapes alone are in proportion to each other, so their means are one group.

    Args:
        terms: The terms, by key.
        readings: Their readings, by the same keys.
        numbers_vary: Whether the loss reads values on the host, so that even a Python number may follow a mask.
    """
    groups: dict[Hashable, int] = {}
    numbered = dict(readings)
    for key in sorted(readings, key=lambda key: terms[key].reduction != "cross_entropy"):
        term = terms[key]
        reading = readings[key]
        if reading.kind != "mean":
            continue
        factors = counting_factors(term, reading)
        if not (numbers_vary or term.selects):
            factors = [factor for factor in factors if not factor.is_number]
        sources = tuple(factor.source for factor in factors)
        numbered[key] = replace(reading, group=groups.setdefault(sources, len(groups)))
    return numbered


def counting_factors(term: Term, reading: Reading) -> list[Factor]:
    """Returns the factors that make up a mean's count. A constant among them only scales all counts alike."""
    factors = []
    for index, factor in enumerate(term.factors):
        if (factor.divides or index in reading.reciprocals) and not factor.is_learned:
            factors.append(factor)
    return factors


def _may_be_count(divisor: Factor, term: Term, rows: int) -> bool:
    """Returns whether a sum that is divided by `divisor` looks like a mean."""
    if not divisor.is_number or divisor.place == "own" or divisor.value == 0:
        return True
    if divisor.place == "beneath" or divisor.value % 1 != 0:
        return False
    if term.masks or term.selects:
        return True
    elements = math.prod(term.shape) if term.shape else 0
    return bool(divisor.value % rows == 0 or elements % divisor.value == 0)
