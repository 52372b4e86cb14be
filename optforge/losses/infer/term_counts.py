"""Computes a term's count and its value, and keeps a term with no items from making the gradients NaN.

A count may be a tensor on the GPU, and nothing here reads one. So "if the term has no items" is written as
`torch.where`, and a truth value is a `Flag`: a bool where the host knows it, and else a tensor.
"""

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from optforge.batches.counts import Count
from optforge.losses.infer.graph_scoring import GraphScored
from optforge.losses.infer.private_nodes import leaf_of
from optforge.losses.infer.readings import Reading, counting_factors
from optforge.losses.infer.terms import Factor, Node, Term

Flag = Tensor | bool


def divided_by(term: Term, reading: Reading) -> Count:
    """Returns the product of all that a mean was divided by."""
    count: Any = 1
    for factor in counting_factors(term, reading):
        value = _as_float(factor.value)
        count = count * value if factor.divides else count / value
    return abs(count)


def count_of(term: Term, reading: Reading, rows: int) -> Count:
    """Returns the number of items of a mean: what it was divided by, or zero if it has none.

    The two differ for `mask.sum().clamp(min=1)`, which is one for a micro-batch that has nothing. So where a divisor is
    one, the term's masks decide.
    """
    count = divided_by(term, reading)
    for factor in counting_factors(term, reading):
        if not _may_be_clamped_zero(factor, reading, rows):
            continue
        if term.selects and math.prod(term.shape) == 0:
            return 0
        for mask in term.masks:
            has_items = mask().any() | (_as_float(factor.value) != 1)
            count = count * has_items
    for divisor in term.divisors:
        if isinstance(divisor, Tensor) and divisor.numel() > 1:  # Each row was divided by its own length.
            count = count * divisor.any()
    return count


def value_of(term: Term, scored: GraphScored) -> Tensor | None:
    """Returns what the term adds to the loss: zero, and not NaN, if it has no items. None if that was not kept."""
    value = scored.values.get(term.top, leaf_of(term.top))
    if value is None:
        return None
    value = or_zero(any_items([term]), value.reshape(()).float())
    for factor in term.factors:
        if factor.place != "shared":
            continue
        # A shared division by a count of zero must not turn that zero into NaN again.
        scale = _as_float(factor.value)
        if factor.divides:
            scale = 1 / (scale + (scale == 0))
        if not factor.is_number:
            scale = scale.nan_to_num(posinf=0.0)
        value = value * scale
    return value * term.scale if term.scale != 1 else value


def any_items(terms: Iterable[Term]) -> Flag:
    """Returns whether any of these terms has items, which it has if it was divided by no zero. No terms give True."""
    flags_by_term = []
    for term in terms:
        flags: list[Flag] = []
        for divisor in term.divisors:
            if isinstance(divisor, Tensor):
                flags.append(divisor.any())
            elif not divisor:
                flags.append(False)
        if not flags:
            return True
        flags_by_term.append(flags)
    if not flags_by_term:
        return True
    return functools.reduce(operator.or_, [all_of(flags) for flags in flags_by_term])


def all_of(flags: Iterable[Flag]) -> Flag:
    """Returns whether all flags hold. There has to be at least one."""
    return functools.reduce(operator.and_, flags)


def or_zero(keep: Flag, value: Tensor) -> Tensor:
    """Returns `value` if `keep` holds, and else zero."""
    if isinstance(keep, Tensor):
        return torch.where(keep, value, 0)
    return value if keep else torch.zeros_like(value)


def guard(terms: Iterable[Term], hidden_count: Count | None = None) -> None:
    """Hooks the graph, so that the 0 / 0 of a term with no items stays out of the gradients.

    Args:
        terms: The terms of a loss whose backward pass has not run yet.
        hidden_count: The loss's count, if the graph does not show it. It guards the nodes that may hide a division.
    """
    for term in terms:
        for division in term.divisions:
            _silence_where_zero(division.node, division.divisor)
        for node in term.learned_products:
            _silence_where_zero(node, any_items([term]))
        if hidden_count is not None:
            for node in term.unknowns:
                # Another term may pass through the same node, so its finite gradients stay.
                _silence_where_zero(node, hidden_count, keeps_finite=True)


def _silence_where_zero(node: Node, condition: Tensor | float, keeps_finite: bool = False) -> None:
    """Makes the gradients that leave `node` zero wherever `condition` is zero."""
    if not isinstance(condition, Tensor) and condition:
        return

    def silenced(gradient: Tensor) -> Tensor:
        silent = gradient.nan_to_num(0.0, 0.0, 0.0) if keeps_finite else torch.zeros((), device=gradient.device)
        if not isinstance(condition, Tensor):
            return silent.to(gradient.dtype).expand_as(gradient)
        # The gradient of a broadcast operand has been summed to that operand's smaller shape.
        fits = torch.broadcast_shapes(condition.shape, gradient.shape) == gradient.shape
        keep = condition != 0 if fits else condition.any()
        return torch.where(keep, gradient, silent)

    def hook(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
        return tuple(None if gradient is None else silenced(gradient) for gradient in gradients)

    node.register_hook(hook)


def _may_be_clamped_zero(divisor: Factor, reading: Reading, rows: int) -> bool:
    if divisor.place == "own":
        return False
    if not divisor.is_number:
        return True
    is_one_sample = reading.by_rows and rows == 1
    return bool(divisor.value == 1) and not is_one_sample


def _as_float(value: Tensor | float) -> Any:
    return value.float().reshape(()) if isinstance(value, Tensor) else value
