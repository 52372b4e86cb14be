"""Measures what a loss is, by calling it on a few rows of detached outputs.

To read a term, the loss is called on some rows, and on the same rows twice over. If what the term is divided by
doubles, it is a mean. If its value doubles, it is a sum. For example, with 6 valid tokens:

    errors.sum() / mask.sum()     the divisor goes from 6 to 12     a mean
    errors.sum() / 6              the value doubles                 a sum

To test a rule, the gradient of the loss on all rows is compared with the weighted gradients of its parts.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from optforge.batches.micro_batches import Splitter
from optforge.batches.parts import Part, joined
from optforge.losses.infer.graph_scoring import GraphScored, score_with_graph
from optforge.losses.infer.readings import Observation, Reading, grouped, guess, keyed, terms_in
from optforge.losses.infer.rule import DataCount, Rule
from optforge.losses.infer.sandbox import Sandbox
from optforge.losses.infer.term_counts import divided_by, value_of
from optforge.losses.infer.terms import Term
from optforge.runtime.trees import tensors_in, with_tensors

# The depths that are tried, in this order (see `terms_of`). A loop over the samples adds a term for each, so the right
# depth is the first at which the terms do not depend on the number of samples.
_DEPTHS = (math.inf, 2, 1, 0, -1)


@dataclass(frozen=True)
class Finding:
    """What one rank has found out from one batch.

    Attributes:
        depth: How many levels of additions separate the terms.
        observations: The readings, for each part that the loss was called on.
        is_probed: Whether they were measured. Otherwise they are guesses from the graph.
        is_separable: Whether the value of each term can be had by itself, and the loss may be called on stand-ins.
        target_tensors: The number of tensors in the target.
    """

    depth: float = math.inf
    observations: list[Observation] = field(default_factory=list)
    is_probed: bool = False
    is_separable: bool = True
    target_tensors: int = 0


class _Call(NamedTuple):
    """One call of the loss in the sandbox."""

    scored: GraphScored
    leaves: list[Tensor]  # The learned outputs, for which gradients are taken.


class _Doubling(NamedTuple):
    """The loss of one part, and of that part twice over."""

    rows: int
    once: GraphScored
    twice: GraphScored


class Probe:
    """Calls the loss in a sandbox. Whatever it raises on joined rows only means that it cannot be probed."""

    def __init__(self, splitter: Splitter, device: torch.device) -> None:
        self.loss_fn = splitter.loss_fn
        self.splitter = splitter
        self.device = device
        self.sandbox = Sandbox(checks_labels=True)
        self.is_random = False  # Whether the loss draws random numbers, so that two calls cannot be compared.

    def find(self, real: GraphScored, rows: int, parts: Sequence[Part], is_separable: bool) -> Finding | None:
        """Measures the readings of the terms, or returns None if the loss cannot be probed.

        Args:
            real: The loss of the micro-batch that is being trained on.
            rows: That micro-batch's number of samples.
            parts: Rows of detached outputs, with the targets of different micro-batches.
            is_separable: It is passed on in the finding.
        """
        doublings = []
        try:
            with self._undisturbed():
                for part in parts:
                    once = self._call(part).scored
                    twice = self._call(joined([part, part])).scored
                    doublings.append(_Doubling(part.rows, once, twice))
        except Exception:
            return None
        depth = _depth_of(real, doublings)

        # A part in which a term has no items cannot decide it, and takes the reading of the first part that can.
        measured = [_measure(doubling, depth) for doubling in doublings]
        decided: Observation = {}
        for readings in reversed(measured):
            decided.update(readings)
        for key, term in _live_terms(real, depth).items():
            if term.reduction == "output":  # Only the real graph goes on into the model.
                decided[key] = guess(term, rows)

        observations = []
        for doubling, own_readings in zip(doublings, measured, strict=True):
            terms = _live_terms(doubling.once, depth)
            readings = {key: decided.get(key) or guess(term, doubling.rows) for key, term in terms.items()}
            observations.append(grouped(terms, readings | own_readings, self.sandbox.saw_values))
        target_tensors = len(tensors_in(parts[0].micro_batch.target))
        return Finding(depth, observations, is_probed=True, is_separable=is_separable, target_tensors=target_tensors)

    def difference(self, rule: Rule, parts: Sequence[Part]) -> float | None:
        """Returns how far the parts' gradients under `rule` are from those of all rows, as a share of the latter.

        The result is None if that cannot be measured.
        """
        try:
            with self._undisturbed():
                all_rows = joined(parts)
                call = self._call(all_rows)
                expected = torch.autograd.grad(call.scored.loss, call.leaves, materialize_grads=True)
                by_part = self._gradients_in_parts(rule, parts)
        except Exception:
            return None

        sizes = []
        errors = []
        for gradient, *of_each_part in zip(expected, *by_part, strict=True):
            if all_rows.has_rows(gradient):
                sizes.append(float(gradient.norm()))
                errors.append(float((gradient - torch.cat(of_each_part)).norm()))
        size = math.hypot(*sizes)
        if self.is_random or not 0 < size < math.inf:
            return None
        error = math.hypot(*errors) / size
        return math.inf if math.isnan(error) else error

    def _gradients_in_parts(self, rule: Rule, parts: Sequence[Part]) -> list[list[Tensor]]:
        """Weights the parts as an update would, and returns the gradients of each part's learned outputs."""
        calls = [self._call(part) for part in parts]
        shares_by_part = []
        for call, part in zip(calls, parts, strict=True):
            terms = rule.read(call.scored, part.rows).terms
            shares_by_part.append(rule.shares(call.scored, terms, part.micro_batch, self.splitter))

        loss = torch.zeros((), device=self.device, requires_grad=True)
        for shares_of_slot in zip(*shares_by_part, strict=True):
            total_count = sum(float(share.count or 0) for share in shares_of_slot) or 1
            for share in shares_of_slot:
                weight = 1 if share.count is None else float(share.count) / total_count
                loss = loss + share.value * weight

        all_leaves = [leaf for call in calls for leaf in call.leaves]
        gradients = iter(torch.autograd.grad(loss, all_leaves, materialize_grads=True))
        return [[next(gradients) for _ in call.leaves] for call in calls]

    def _call(self, part: Part) -> _Call:
        """Calls the loss on copies of the outputs in fp32, so that rounding does not pass for a difference."""
        tensors = []
        leaves = []
        for tensor, is_learned in zip(tensors_in(part.output), part.learned, strict=True):
            if is_learned:
                dtype = torch.promote_types(tensor.dtype, torch.float32)
                leaf = tensor.detach().to(dtype).requires_grad_()
                leaves.append(leaf)
                tensor = leaf.clone()  # The loss may change it in place.
            tensors.append(tensor)
        output = with_tensors(part.output, tensors)
        with self.sandbox.around(self.loss_fn):
            scored = score_with_graph(output, part.micro_batch.target, self.loss_fn, keeps_values=True)
        return _Call(scored, leaves)

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """In this context gradients are on, nothing is compiled, and the training's random state stays as it is."""
        gpus = [self.device] if self.device.type == "cuda" else []

        def random_states() -> list[Tensor]:
            return [torch.get_rng_state(), *(torch.cuda.get_rng_state(gpu) for gpu in gpus)]

        with torch.random.fork_rng(gpus), torch.enable_grad(), torch.compiler.set_stance("force_eager"):
            before = random_states()
            yield
            self.is_random |= not all(map(torch.equal, before, random_states()))


def guessed_finding(scored: GraphScored, rows: int, is_separable: bool) -> Finding:
    """Returns the finding for a loss that cannot be called again. It reads the values of masks on the host."""
    for depth in _DEPTHS:
        terms = keyed(terms_in(scored, depth))
        # A loop over the samples shows in terms that each look at one of them.
        if sum(term.one_of == rows for term in terms.values()) < rows:
            break
    readings = {key: _guess_with_values(term, rows) for key, term in terms.items() if not term.is_nothing}
    return Finding(depth, [grouped(terms, readings, numbers_vary=False)], is_separable=is_separable)


def variants_of(rule: Rule, target_tensors: int, is_separable: bool) -> list[Rule]:
    """Returns the rule itself, and then what else to try if the graph hides a count, the likeliest first."""
    variants = [rule]
    kinds = {reading.kind for reading in rule.readings.values()}
    if "uncounted" in kinds and len(kinds) > 1 and is_separable and not rule.by_term:
        variants.append(replace(rule, by_term=True))

    data_counts = [DataCount("labels"), DataCount("samples")]
    for index in range(target_tensors):
        data_counts += [DataCount("nonzero", index), DataCount("total", index)]
    for data_count in data_counts:
        variants.append(replace(rule, by_term=False, data_count=data_count))
    return variants


def _guess_with_values(term: Term, rows: int) -> Reading:
    """A sum may be a mean after all, if it is multiplied by one over its count or by weights that add up to one."""
    reading = guess(term, rows)
    if reading.kind != "sum" or term.reduction != "sum":
        return reading
    mask_totals = [float(mask().sum()) for mask in term.masks]
    # A factor of 1 or 1/2 is too common to be taken for one over a count.
    possible_counts = [count for count in (rows, math.prod(term.shape), *mask_totals) if count > 2]
    for index, factor in enumerate(term.factors):
        if factor.divides or factor.is_learned:
            continue
        if any(_is_near(factor.value * count, 1) for count in possible_counts):
            return Reading("mean", reciprocals=(index,))
    for mask, total in zip(term.masks, mask_totals, strict=True):
        if _is_near(total, 1) and mask().count_nonzero() > 1:
            return Reading("uncounted")
    return reading


def _depth_of(real: GraphScored, doublings: Sequence[_Doubling]) -> float:
    """Returns the first depth at which doubling the rows adds no term, and the parts show every real term."""
    for depth in _DEPTHS:
        seen: set[Hashable] = set()
        is_stable = True
        for doubling in doublings:
            keys = _live_terms(doubling.once, depth).keys()
            is_stable &= keys == _live_terms(doubling.twice, depth).keys()
            seen.update(keys)
        if is_stable and _live_terms(real, depth).keys() <= seen:
            return depth
    return _DEPTHS[-1]


def _measure(doubling: _Doubling, depth: float) -> Observation:
    """Returns the readings of the terms that this part decides. A term with no items decides nothing."""
    doubled_terms = _live_terms(doubling.twice, depth)
    readings: Observation = {}
    for key, term in _live_terms(doubling.once, depth).items():
        if term.reduction == "output" or key not in doubled_terms:
            continue
        doubled = doubled_terms[key]

        reciprocals = []
        for index, (factor, doubled_factor) in enumerate(zip(term.factors, doubled.factors, strict=True)):
            is_multiplier = not (factor.divides or factor.is_learned)
            if is_multiplier and _is_about_two(_ratio(factor.value, doubled_factor.value)):
                reciprocals.append(index)
        as_mean = Reading("mean", tuple(reciprocals), guess(term, doubling.rows).by_rows, is_measured=True)

        count_growth = _ratio(divided_by(doubled, as_mean), divided_by(term, as_mean))
        value_growth = _ratio(value_of(doubled, doubling.twice), value_of(term, doubling.once))
        if _is_about_two(count_growth):
            readings[key] = as_mean
        elif math.isfinite(value_growth):
            is_sum = _is_near(count_growth, 1) and 1.6 < value_growth < 2.5
            readings[key] = Reading("sum" if is_sum else "uncounted", is_measured=True)
    return readings


def _live_terms(scored: GraphScored, depth: float) -> dict[Hashable, Term]:
    """Returns the terms by key, or none if the loss function found nothing to learn from."""
    terms = keyed(terms_in(scored, depth))
    return {} if all(term.is_nothing for term in terms.values()) else terms


def _ratio(numerator: Tensor | float | None, denominator: Tensor | float | None) -> float:
    """Returns NaN if either is missing or the denominator is zero."""
    if numerator is None or denominator is None or _as_number(denominator) == 0:
        return math.nan
    return _as_number(numerator) / _as_number(denominator)


def _as_number(value: Tensor | float) -> float:
    return float(value.detach() if isinstance(value, Tensor) else value)


def _is_about_two(ratio: float) -> bool:
    """The range is wide, because a count may have a constant added to it, as in `mask.sum() + 1`."""
    return 1.4 < ratio < 2.5


def _is_near(value: Tensor | float, expected: float) -> bool:
    return abs(float(value) - expected) < 1e-3
