"""Reads a loss from its autograd graph, as a sum of terms (see terms.py).

The graph of `(errors * mask).sum() / mask.sum() + penalty` is read from the top down, in four moves:

    Add                 `_addends_of` splits the sum, and each addend becomes a term
      Div               `_skip_factors` notes the divisor `mask.sum()`, which the node has saved
        Sum             `_read_reduction` notes that the term is a sum, and over which shape
          Mul           `_read_beneath` notes the `mask` among the items' own operations
            ...         the search stops at the model's outputs

The nodes' names and what they have saved are private to torch; tests/losses/test_losses.py holds torch to them.
Nothing here reads a tensor's value on the host, so it may run in every step.
"""

import math
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor, nn

from optforge.losses.infer.private_nodes import (
    LONGEST_CHAIN,
    chain_from,
    first_input,
    identity_of,
    ignore_index_of,
    input_shape,
    inputs_of,
    kind_of,
    leaf_of,
    number_or_tensor,
    signed,
)
from optforge.losses.infer.terms import Division, Factor, Node, Place, Term

# The values of at::Reduction, which the nodes of torch's loss functions save.
_MEAN = 1
_SUM = 2

# The kinds of nodes, by what they do to the values that pass through them.
_RESHAPES = {"ToCopy", "Clone", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Alias", "Expand"}
_LAYOUTS = _RESHAPES | {"Slice", "Transpose", "Permute", "T"}
_MASKINGS = {"Where", "MaskedFill", "NanToNum"}
_SELECTIONS = {"Index", "MaskedSelect", "IndexSelect"}
_SUMS = {"Sum", "Nansum"}
_ADDITIONS = {"Add", "Sub", "Rsub"}
_LINEAR = _LAYOUTS | _MASKINGS | _SELECTIONS | _SUMS | {"Mean", "Mul", "Div", "Neg"}
_FUNCTIONS = {"Sqrt", "Log", "Log10", "Log2", "Log1P", "Exp", "Pow", "Abs", "Clamp", "ClampMin", "Relu", "Reciprocal"}
_PENALTIES = _LINEAR | _FUNCTIONS | _ADDITIONS | {"Select", "Softplus", "LinalgVectorNorm"}
_SMOOTHING = ["Mul", "Div", "Sum", "MaskedFill", "Neg", "Sum"]  # What `label_smoothing` adds to a cross-entropy.

_MOST_OPERANDS = 8  # A node with more is a compiled model, whose operands are its weights.
_MOST_TERMS = 20_000  # A graph that joins its scalars again and again has exponentially many paths.


class _Addend(NamedTuple):
    node: Node
    coefficient: float


class _Product(NamedTuple):
    """A multiplication or division of something that depends on the batch by something that does not."""

    of_batch: Node
    operand: Tensor | float


def terms_of(node: Node, outputs: Collection[Node] = (), depth: float = math.inf) -> list[Term]:
    """Returns the terms of the loss whose `grad_fn` is `node`.

    Args:
        node: The loss's node, or None for a loss with no graph.
        outputs: The nodes of the model's outputs, where the search stops.
        depth: How many levels of additions to split. Deeper ones count as a sum over the samples, which is what a
            Python loop over the samples makes. With a negative depth, the whole loss is one opaque term.
    """
    if node is None:
        return []
    as_one_opaque_term = [Term(node, unknowns=[node])]
    if depth < 0:
        return as_one_opaque_term

    terms: list[Term] = []
    pending = [(Term(node), depth)]
    while pending:
        if len(terms) >= _MOST_TERMS:
            return as_one_opaque_term
        term, levels_left = pending.pop()
        bottom = _skip_factors(term, outputs)
        addends = None if bottom in outputs else _addends_of(bottom, outputs)
        if addends is None or levels_left == 0:
            _read_reduction(term, bottom, outputs, is_addend=term.top is not node)
            terms.append(term)
            continue
        for addend in reversed(addends):  # They are popped from the end, so the terms come out in their order.
            pending.append((_term_beneath(term, addend), levels_left - 1))
    return terms


def _term_beneath(parent: Term, addend: _Addend) -> Term:
    """An addend inherits all that scales the sum that it is in."""
    return Term(
        addend.node,
        scale=parent.scale * addend.coefficient,
        factors=[replace(factor, place="shared") for factor in parent.factors],
        divisors=list(parent.divisors),
        divisions=list(parent.divisions),
        learned_products=list(parent.learned_products),
    )


def _skip_factors(term: Term, outputs: Collection[Node]) -> Node:
    """Notes the scalars that scale the term, from its top down. Returns the first node that does something else."""
    node = term.top
    while node not in outputs:
        kind = kind_of(node)
        product = _as_product(node, outputs)
        if product is not None:
            _note_product(term, node, product.operand, "above")
            node = product.of_batch
        elif (kind == "Neg" or kind in _RESHAPES or kind in _MASKINGS) and len(inputs_of(node)) == 1:
            if kind == "Neg":
                term.factors.append(Factor(-1, divides=False, place="above"))
            node = first_input(node)
        else:
            break
    return node


def _addends_of(node: Node, outputs: Collection[Node]) -> list[_Addend] | None:
    """Returns what `node` adds up, or None if it is no addition. A run of additions, as in `a + b - c`, is one."""
    stacked = _stacked_addends(node, outputs)
    if stacked is not None:
        return stacked

    found: list[_Addend] = []
    pending = [_Addend(node, 1.0)]
    while pending:
        addend = pending.pop()
        is_addition = kind_of(addend.node) in _ADDITIONS and addend.node not in outputs
        if not is_addition or _smoothing_division(addend.node) or len(found) > _MOST_TERMS:
            found.append(addend)
            continue
        sides = []
        for (child, _), sign in zip(addend.node.next_functions, _signs_of(addend.node), strict=False):
            if child is not None:
                sides.append(_Addend(child, addend.coefficient * sign))
        pending += reversed(sides)
    return None if found[0].node is node else found


def _stacked_addends(node: Node, outputs: Collection[Node]) -> list[_Addend] | None:
    """Reads `torch.stack(scalars).sum()` or `.mean()` as an addition."""
    kind = kind_of(node)
    if kind not in ("Sum", "Mean"):
        return None
    stack = first_input(node)
    if kind_of(stack) != "Stack" or stack in outputs:
        return None
    count = len(stack.next_functions)
    if math.prod(input_shape(node)) != count:
        return None
    coefficient = 1 / count if kind == "Mean" else 1
    return [_Addend(child, coefficient) for child in inputs_of(stack)]


def _signs_of(addition: Node) -> tuple[float, float]:
    """Returns the coefficients of the two operands."""
    alpha = getattr(addition, "_saved_alpha", 1)
    return {"Add": (1, alpha), "Sub": (1, -alpha), "Rsub": (-alpha, 1)}[kind_of(addition)]


def _read_reduction(term: Term, node: Node, outputs: Collection[Node], is_addend: bool) -> None:
    """Fills in the term from `node`, which turns its items into one number."""
    if node in outputs:
        term.reduction = "output"
        term.output = node
        return
    division = _smoothing_division(node)
    if division is not None:  # The smoothing has the count of the cross-entropy beside it, so both are one term.
        term.divisions.append(Division(division, division._saved_other))
        node = first_input(first_input(node))

    kind = kind_of(node)
    is_torch_loss = getattr(node, "_saved_reduction", None) in (_MEAN, _SUM)
    if hasattr(node, "averaged_items"):
        _read_chunked_cross_entropy(term, node)
    elif kind.startswith("NllLoss") and is_torch_loss:
        _read_nll_loss(term, node, outputs)
    elif (outputs or is_addend) and _is_formula_of_weights(node, outputs):
        # With neither outputs nor other terms beside it, such a formula may as well be a very small model.
        term.reduction = "weights"
    elif kind in _SUMS or kind == "Mean" or is_torch_loss:
        _read_sum_or_mean(term, node, outputs)
    elif kind in _ADDITIONS:  # It lies beneath the depth that is split.
        term.reduction = "sum"
    elif kind in _FUNCTIONS:
        _read_function(term, node, outputs)
    elif not inputs_of(node):
        term.reduction = "constant"
    elif len(inputs_of(node)) <= _MOST_OPERANDS:
        term.unknowns.append(node)


def _read_chunked_cross_entropy(term: Term, node: Node) -> None:
    """Reads optforge's own fused loss, whose last saved tensor is its target."""
    target = node.saved_tensors[-1]
    ignored = node.options.ignore_index
    _note_cross_entropy(term, target, ignored, is_mean=node.options.mean)
    if node.options.mean:
        count = node.averaged_items
        if count is None:
            count = (target != ignored).sum()
        _note_count(term, count, source=(identity_of(target), ignored, None))
    term.is_plain = True


def _read_nll_loss(term: Term, node: Node, outputs: Collection[Node]) -> None:
    """Reads the last node of torch's cross-entropy."""
    target = node._saved_target
    ignored = ignore_index_of(node)
    class_weights = node._saved_weight
    is_mean = node._saved_reduction == _MEAN
    _note_cross_entropy(term, target, ignored, is_mean)
    if is_mean:
        # The count that the kernel has saved is rounded in half precision, so the labels are counted again.
        is_valid = target != ignored
        if class_weights is None:
            _note_count(term, is_valid.sum(), source=(identity_of(target), ignored, None))
        else:
            count = (class_weights[target * is_valid].float() * is_valid).sum()
            _note_count(term, count, source=(identity_of(target), ignored, identity_of(class_weights)))
    term.is_plain = class_weights is None and _is_straight_from_output(first_input(node), outputs)
    _read_beneath(term, first_input(node), outputs, is_linear=False)


def _note_cross_entropy(term: Term, target: Tensor, ignored: int, is_mean: bool) -> None:
    term.reduction = "cross_entropy" if is_mean else "sum"
    term.shape = tuple(target.shape)
    term.masks.append(lambda: target != ignored)


def _read_sum_or_mean(term: Term, node: Node, outputs: Collection[Node]) -> None:
    """Reads `.sum()`, `.mean()`, or a loss function of torch's that ends in one of them, such as `mse_loss`."""
    kind = kind_of(node)
    saved_reduction = getattr(node, "_saved_reduction", None)
    term.shape = input_shape(node)
    if kind in ("MultiMarginLoss", "MultilabelMarginLoss"):  # Their items are the samples, and not each class's score.
        term.shape = term.shape[:-1]
    if kind == "Mean" or saved_reduction == _MEAN:
        term.reduction = "mean"
        _note_count(term, math.prod(term.shape), source=id(node))
    else:
        term.reduction = "sum"
    if saved_reduction:  # The node is the items' own operation too, and may have a mask of its own.
        _read_beneath(term, node, outputs, is_linear=False)
    else:
        _read_beneath(term, first_input(node), outputs, is_linear=True)


def _read_function(term: Term, node: Node, outputs: Collection[Node]) -> None:
    """Reads a function of other terms. It has no count, but its gradient is NaN wherever theirs is."""
    inner_terms = terms_of(first_input(node), outputs)
    term.reduction = "function"
    if len(inner_terms) == 1:
        term.divisors += inner_terms[0].divisors
    for inner in inner_terms:
        term.divisions += inner.divisions


def _read_beneath(term: Term, start: Node, outputs: Collection[Node], is_linear: bool) -> None:
    """Finds the masks among the items' own operations, and the factors for as long as those are linear.

    While the operations are linear, `(items / n).sum()` is the same as `items.sum() / n`.
    """
    for node in chain_from(start):
        if node in outputs or len(inputs_of(node)) != 1:
            return
        kind = kind_of(node)
        is_linear &= kind in _LINEAR
        term.selects |= kind in _SELECTIONS
        if kind in ("Select", "Unbind") and node._saved_dim == 0 and term.one_of is None:
            term.one_of = input_shape(node)[0]

        product = _as_product(node, outputs)
        if product is not None:
            operand = product.operand
            if kind == "Mul" and isinstance(operand, Tensor) and operand.ndim:
                term.masks.append(operand.detach)
                term.unknowns.append(node)  # The mask may be `mask / mask.sum()`.
            elif is_linear:
                _note_product(term, node, operand, "beneath")
        elif kind == "Mean" and is_linear:
            _note_inner_mean(term, node)
        else:
            mask = _mask_of(node)
            if mask is not None:
                term.masks.append(mask)


def _note_inner_mean(term: Term, node: Node) -> None:
    """A mean over the samples is the term's own count. One over other axes is only a factor."""
    shape = input_shape(node)
    saved_axes = getattr(node, "_saved_dim", None) or range(len(shape))
    axes = [signed(axis) % len(shape) for axis in saved_axes]
    place: Place = "own" if 0 in axes else "beneath"
    averaged = math.prod(shape[axis] for axis in axes)
    term.factors.append(Factor(averaged, divides=True, place=place, source=id(node)))


def _mask_of(node: Node) -> Callable[[], Tensor] | None:
    """If `node` leaves items out, returns a function that gives a tensor which is zero for those."""
    kind = kind_of(node)
    if kind == "Where":
        node_where_true, _ = node.next_functions[0]
        if node_where_true is not None:
            return lambda: node._saved_condition
        return lambda: ~node._saved_condition
    if kind == "MaskedFill":
        return lambda: ~node._saved_mask
    if kind.startswith("NllLoss"):
        return lambda: node._saved_target != ignore_index_of(node)
    if kind.startswith("BinaryCrossEntropy") and node._saved_weight is not None:
        return lambda: node._saved_weight
    return None


def _note_count(term: Term, count: Tensor | float, source: Hashable) -> None:
    """Notes what a reduction itself divides by."""
    term.factors.append(Factor(count, divides=True, place="own", source=source))
    term.divisors.append(count)


def _note_product(term: Term, node: Node, operand: Tensor | float, place: Place) -> None:
    """Notes that `node` multiplies or divides the term by `operand`."""
    source = identity_of(operand) if isinstance(operand, Tensor) else id(node)
    factor = Factor(operand, kind_of(node) == "Div", place, source, node)
    differs_by_item = isinstance(operand, Tensor) and operand.ndim > 0 and place == "beneath"
    if not differs_by_item:
        term.factors.append(factor)
    may_be_zero = isinstance(operand, Tensor) or operand == 0
    if factor.is_learned:
        term.learned_products.append(node)
    elif factor.divides and may_be_zero:
        term.divisors.append(operand)
        term.divisions.append(Division(node, operand))


def _as_product(node: Node, outputs: Collection[Node]) -> _Product | None:
    """Returns None if `node` is no product or quotient, or if its divisor or both its sides depend on the batch."""
    kind = kind_of(node)
    if kind not in ("Mul", "Div"):
        return None
    sides = [child for child, _ in node.next_functions]
    left = sides[0]
    right = sides[1] if len(sides) > 1 else None  # A Python number has no edge.
    if left is not None and (right is None or _is_formula_of_weights(right, outputs)):
        return _Product(left, number_or_tensor(node._saved_other))
    if kind == "Mul" and (left is None or _is_formula_of_weights(left, outputs)):
        return _Product(right, number_or_tensor(node._saved_self))
    return None


def _is_formula_of_weights(node: Node, outputs: Collection[Node]) -> bool:
    """Returns whether `node` is a small formula of parameters, such as a penalty or a learned coefficient."""
    pending = [node]
    for _ in range(LONGEST_CHAIN):
        node = pending.pop()
        if node in outputs or not (isinstance(leaf_of(node), nn.Parameter) or kind_of(node) in _PENALTIES):
            return False
        pending += inputs_of(node)
        if not pending:
            return True
    return False


def _smoothing_division(node: Node) -> Node | None:
    """If `node` ends a mean cross-entropy with label smoothing, returns the smoothing's division by the count."""
    if kind_of(node) != "Add" or len(inputs_of(node)) != 2:
        return None
    cross_entropy, smoothing = inputs_of(node)
    # Only C++ multiplies by a number in this way, so a user's own sum of two terms is never taken for it.
    if cross_entropy.name() != "MulBackward1" or smoothing.name() != "MulBackward1":
        return None
    kinds = [kind_of(each) for each in chain_from(smoothing)]
    if kinds[: len(_SMOOTHING)] == _SMOOTHING and kind_of(first_input(cross_entropy)).startswith("NllLoss"):
        return first_input(smoothing)
    return None


def _is_straight_from_output(start: Node, outputs: Collection[Node]) -> bool:
    """Returns whether only reshapes and a log-softmax over the classes lie between `start` and an output."""
    for node in chain_from(start):
        if node in outputs:
            return True
        keeps_rows = kind_of(node) in _LAYOUTS or (kind_of(node) == "LogSoftmax" and node._saved_dim != 0)
        if not keeps_rows:
            return False
    return False
