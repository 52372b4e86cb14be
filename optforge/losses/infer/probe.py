"""Finds the rule by calling the loss on detached outputs, and measures how well its parts add up under that rule."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from optforge.batches.micro_batches import Splitter
from optforge.batches.parts import Part, joined
from optforge.losses.infer.private_autograd import Term
from optforge.losses.infer.sandbox import Sandbox
from optforge.losses.rule import (
    Observation,
    Reading,
    Rule,
    divided_by,
    grouped,
    guess,
    is_nothing,
    keyed,
    terms_in,
    value_of,
)
from optforge.losses.scoring import Scored, score
from optforge.runtime.trees import tensors_in, with_tensors

DEPTHS = (math.inf, 2, 1, 0, -1)


@dataclass(frozen=True)
class Finding:
    """One rank's, on one batch."""

    depth: float = math.inf
    observations: list[Observation] = field(default_factory=list)
    probed: bool = False
    separable: bool = True  # the loss may be called on stand-ins
    targets: int = 0  # tensors in the target


def guessed(scored: Scored, rows: int, separable: bool) -> Finding:
    """Without calling the loss. A loop over the samples shows in terms that each look at one of them."""
    for depth in DEPTHS:
        terms = keyed(terms_in(scored, depth))
        if sum(term.one_of == rows for term in terms.values()) < rows:
            break
    readings = {key: _with_values(term, rows) for key, term in terms.items() if not is_nothing(term)}
    return Finding(depth, [grouped(terms, readings, numbers_vary=False)], separable=separable)


def _with_values(term: Term, rows: int) -> Reading:
    """A sum may be a mean after all, if it is multiplied by one over its count or by weights that add up to one."""
    reading = guess(term, rows)
    if reading.kind != "sum" or term.reduction != "sum":
        return reading
    totals = [float(mask().sum()) for mask in term.masks]
    counts = [count for count in (rows, math.prod(term.shape), *totals) if count > 2]
    for place, factor in enumerate(term.factors):
        if not factor.divides and not factor.is_learned and any(_near(factor.value * count, 1) for count in counts):
            return Reading("mean", (place,))
    fractions = (mask for mask, total in zip(term.masks, totals, strict=True) if _near(total, 1))
    return Reading("uncounted") if any(mask().count_nonzero() > 1 for mask in fractions) else reading


class Probe:
    """Whatever the loss raises on joined rows only means that it cannot be checked in this way."""

    def __init__(self, loss_fn: Any, split: Splitter, device: torch.device) -> None:
        self.loss_fn, self.split, self.device = loss_fn, split, device
        self.sandbox = Sandbox(checks_labels=True)
        self.is_random = False

    def find(self, real: Scored, rows: int, parts: Sequence[Part], separable: bool) -> Finding | None:
        """Calls the loss on each part, and on that part twice over: a count doubles, and so does a sum."""
        try:
            with self._undisturbed():
                pairs = [(self._call(part)[0], self._call(joined([part, part]))[0]) for part in parts]
        except Exception:
            return None
        for depth in DEPTHS:
            forms = [[_live(scored, depth).keys() for scored in pair] for pair in pairs]
            own = _live(real, depth)
            if all(once == twice for once, twice in forms) and own.keys() <= set().union(*(f[0] for f in forms)):
                break
        compared = [self._compare(*pair, part.rows, depth) for pair, part in zip(pairs, parts, strict=True)]
        decided = {key: reading for each in reversed(compared) for key, reading in each[1].items()}
        decided |= {key: guess(term, rows) for key, term in own.items() if term.reduction == "output"}
        observations = []
        for (terms, readings), part in zip(compared, parts, strict=True):
            readings = {key: decided.get(key) or guess(term, part.rows) for key, term in terms.items()} | readings
            observations.append(grouped(terms, readings, self.sandbox.saw_values))
        return Finding(depth, observations, True, separable, len(tensors_in(parts[0].micro_batch.target)))

    def difference(self, rule: Rule, parts: Sequence[Part]) -> float | None:
        """How far the parts' gradients under `rule` are from those of the whole, as a share of the latter."""
        try:
            with self._undisturbed():
                whole, (scored, leaves) = (both := joined(parts)), self._call(both)
                expected = torch.autograd.grad(scored.loss, leaves, materialize_grads=True)
                found = self._gradients_in_parts(rule, parts)
        except Exception:
            return None
        pairs = [(a, torch.cat(b)) for a, *b in zip(expected, *found, strict=True) if whole.has_rows(a)]
        size = math.hypot(*(float(a.norm()) for a, _ in pairs))
        if self.is_random or not 0 < size < math.inf:
            return None
        error = math.hypot(*(float((a - b).norm()) for a, b in pairs)) / size
        return math.inf if math.isnan(error) else error

    def _gradients_in_parts(self, rule: Rule, parts: Sequence[Part]) -> list[Sequence[Tensor]]:
        calls = [self._call(part) for part in parts]
        scores = (scored for scored, _ in calls)
        shares = [rule.shares(s, part.micro_batch, self.split).slots for s, part in zip(scores, parts, strict=True)]
        total = torch.zeros((), device=self.device, requires_grad=True)
        for slot in zip(*shares, strict=True):
            count = sum(float(share.count or 0) for share in slot) or 1
            total = total + sum(s.value * (1 if s.count is None else float(s.count) / count) for s in slot)
        gradients = iter(torch.autograd.grad(total, [t for _, each in calls for t in each], materialize_grads=True))
        return [[next(gradients) for _ in leaves] for _, leaves in calls]

    def _call(self, part: Part) -> tuple[Scored, list[Tensor]]:
        """In fp32, so that rounding does not pass for a difference."""
        tensors, leaves = tensors_in(part.output), []
        for place, (tensor, learned) in enumerate(zip(tensors, part.learned, strict=True)):
            if learned:
                leaves.append(tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32)).requires_grad_())
                tensors[place] = leaves[-1].clone()
        with self.sandbox.around(self.loss_fn):
            return score(with_tensors(part.output, tensors), part.micro_batch.target, self.loss_fn, True), leaves

    def _compare(self, once: Scored, twice: Scored, rows: int, depth: float) -> tuple[dict[Any, Term], Observation]:
        """The terms, and the readings of those that this part decides. One with no items decides nothing."""
        terms, doubled, readings = _live(once, depth), _live(twice, depth), {}
        for key, term in terms.items():
            if term.reduction == "output" or key not in doubled:
                continue
            factors = enumerate(zip(term.factors, doubled[key].factors, strict=True))
            halved = [
                n for n, (a, b) in factors if not (a.divides or a.is_learned) and 1.4 < _ratio(a.value, b.value) < 2.5
            ]
            mean = Reading("mean", tuple(halved), guess(term, rows).by_rows, is_sure=True)
            counts = _ratio(divided_by(doubled[key], mean), divided_by(term, mean))
            values = _ratio(value_of(doubled[key], twice), value_of(term, once))
            if 1.4 < counts < 2.5:
                readings[key] = mean
            elif math.isfinite(values):
                readings[key] = Reading("sum" if _near(counts, 1) and 1.6 < values < 2.5 else "uncounted", is_sure=True)
        return terms, readings

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        def states() -> list[Tensor]:
            return [torch.get_rng_state(), *(torch.cuda.get_rng_state(gpu) for gpu in gpus)]

        gpus = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus), torch.enable_grad(), torch.compiler.set_stance("force_eager"):
            before = states()
            yield
            self.is_random |= not all(map(torch.equal, before, states()))


def variants_of(rule: Rule, targets: int, separable: bool) -> list[Rule]:
    """The rule itself, and what else to try where the graph hides a count."""
    kinds = {reading.kind for reading in rule.readings.values()}
    may_part = "uncounted" in kinds and len(kinds) > 1 and separable and not rule.apart
    apart = [replace(rule, apart=True)] if may_part else []
    countings: list[Any] = ["labels", "samples"]
    countings += [(how, place) for place in range(targets) for how in ("nonzero", "total")]
    return [rule, *apart, *(replace(rule, apart=False, counting=counting) for counting in countings)]


def _live(scored: Scored, depth: float) -> dict[Any, Term]:
    terms = keyed(terms_in(scored, depth))
    return {} if all(map(is_nothing, terms.values())) else terms


def _ratio(first: Any, second: Any) -> float:
    first, second = (
        math.nan if x is None else float(x.detach() if isinstance(x, Tensor) else x) for x in (first, second)
    )
    return first / second if second else math.nan


def _near(value: Any, expected: float) -> bool:
    return abs(float(value) - expected) < 1e-3
