"""Reads a loss from its autograd graph as a sum of terms, each a reduction with the scalars that scale it.

The nodes' names and what they saved are private; test_losses.py holds them to it. Nothing here reads a tensor
on the host.
"""

import ctypes
import functools
import math
import re
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

Node = Any
Place = Literal["shared", "above", "own", "beneath"]  # with other terms, or as seen from the term's reduction
Reduction = Literal["cross_entropy", "mean", "sum", "function", "output", "weights", "constant", "opaque"]

_MEAN, _SUM = 1, 2  # at::Reduction
_RESHAPES = {"ToCopy", "Clone", "View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Alias", "Expand"}
_LAYOUTS = _RESHAPES | {"Slice", "Transpose", "Permute", "T"}
_MASKINGS = {"Where", "MaskedFill", "NanToNum"}
_SELECTIONS = {"Index", "MaskedSelect", "IndexSelect"}
_SUMS, _ADDITIONS = {"Sum", "Nansum"}, {"Add", "Sub", "Rsub"}
_LINEAR = _LAYOUTS | _MASKINGS | _SELECTIONS | _SUMS | {"Mean", "Mul", "Div", "Neg"}
_FUNCTIONS = {"Sqrt", "Log", "Log10", "Log2", "Log1P", "Exp", "Pow", "Abs", "Clamp", "ClampMin", "Relu", "Reciprocal"}
_PENALTIES = _LINEAR | _FUNCTIONS | _ADDITIONS | {"Select", "Softplus", "LinalgVectorNorm"}
_SMOOTHING = ["Mul", "Div", "Sum", "MaskedFill", "Neg", "Sum"]  # what label_smoothing adds to a mean cross-entropy
_NUMBERS: Any = {torch.int64: (torch.int32, ctypes.c_int64), torch.float64: (torch.float32, ctypes.c_double)}
_LONGEST_CHAIN = 12
_MOST_OPERANDS = 8  # a node with more is a compiled model, whose operands are its weights
_MOST_TERMS = 20_000  # a graph that joins its scalars again and again has exponentially many paths


@dataclass(frozen=True)
class Factor:
    value: Tensor | float
    divides: bool
    place: Place
    source: Hashable = None  # the same for two factors that are equal on every batch
    node: Node = None

    @property
    def is_learned(self) -> bool:
        return isinstance(self.value, Tensor) and self.value.requires_grad


@dataclass
class Term:
    top: Node  # the loss holds its value times `scale` and the shared factors
    scale: float = 1.0
    reduction: Reduction = "opaque"
    factors: list[Factor] = field(default_factory=list)
    divisors: list[Tensor | float] = field(default_factory=list)  # with one that is all zero, the term has no items
    divisions: list[tuple[Node, Tensor | float]] = field(default_factory=list)  # whose gradient is then NaN
    learned_products: list[Node] = field(default_factory=list)  # whose gradient holds the term's value
    unknowns: list[Node] = field(default_factory=list)  # that may hide a division
    masks: list[Callable[[], Tensor]] = field(default_factory=list)  # zero for the items that are left out
    shape: tuple[int, ...] = ()  # of what the reduction took
    selects: bool = False  # whether that shape depends on values
    one_of: int | None = None  # the number of rows, if the term looks at only one
    output: Node = None  # if the model itself has computed the term
    plain: bool = False  # torch's unweighted cross-entropy, straight from an output


def terms_of(node: Node, outputs: Collection[Node] = (), depth: float = math.inf) -> list[Term]:
    """The search stops at `outputs`. Additions more than `depth` levels down count as a sum over the samples.

    With a negative depth the whole loss is one opaque term.
    """
    if node is None:
        return []
    terms: list[Term] = []
    pending = [(Term(node), depth)]
    while pending and depth >= 0 and len(terms) < _MOST_TERMS:
        term, levels = pending.pop()
        bottom = _past_factors(term, outputs)
        addends = None if bottom in outputs else _addends(bottom, outputs)
        if addends is None or not levels:
            _read_reduction(term, bottom, outputs, is_addend=term.top is not node)
            terms.append(term)
            continue
        for child, scale in reversed(addends):
            shared = [replace(factor, place="shared") for factor in term.factors]
            below = Term(child, term.scale * scale, "opaque", shared, [*term.divisors], [*term.divisions])
            below.learned_products += term.learned_products
            pending.append((below, levels - 1))
    return [Term(node, unknowns=[node])] if pending else terms


def leaf_of(node: Node) -> Tensor | None:
    return getattr(node, "variable", None)


def collectives_so_far() -> int:
    """Goes up with each collective that this process starts."""
    groups = list(torch.distributed.distributed_c10d._world.pg_map) if torch.distributed.is_available() else []
    backends: Any = [group._get_backend(device) for group in groups for device in group._device_types]
    return sum(each._get_sequence_number_for_group() for each in backends if each.name() in ("gloo", "nccl"))


def _past_factors(term: Term, outputs: Collection[Node]) -> Node:
    node = term.top
    while node not in outputs:
        kind = _kind(node)
        if kind in ("Mul", "Div") and (product := _product(node, outputs)):
            _note_product(term, node, product[1], "above")
            node = product[0]
        elif (kind == "Neg" or kind in _RESHAPES or kind in _MASKINGS) and len(_inputs(node)) == 1:
            if kind == "Neg":
                term.factors.append(Factor(-1, False, "above"))
            node = _inputs(node)[0]
        else:
            break
    return node


def _addends(node: Node, outputs: Collection[Node]) -> list[tuple[Node, float]] | None:
    """What `node` adds up, each with its coefficient. A run of additions is one level."""
    if _kind(node) in ("Sum", "Mean") and _kind(stack := _inputs(node)[0]) == "Stack" and stack not in outputs:
        parts = len(stack.next_functions)
        if math.prod(_input_shape(node)) == parts:
            return [(child, 1 / parts if _kind(node) == "Mean" else 1) for child in _inputs(stack)]
    found: list[Any] = []
    pending = [(node, 1.0)]
    while pending:
        each, scale = pending.pop()
        kind = _kind(each)
        if kind not in _ADDITIONS or each in outputs or _smoothing(each) or len(found) > _MOST_TERMS:
            found.append((each, scale))
            continue
        alpha = getattr(each, "_saved_alpha", 1)
        signs = {"Add": (1, alpha), "Sub": (1, -alpha), "Rsub": (-alpha, 1)}[kind]
        sides = zip(each.next_functions, signs, strict=False)
        pending += reversed([(child, scale * sign) for (child, _), sign in sides if child is not None])
    return None if found[0][0] is node else found


def _read_reduction(term: Term, node: Node, outputs: Collection[Node], is_addend: bool) -> None:
    if node in outputs:
        term.reduction, term.output = "output", node
        return
    if division := _smoothing(node):
        term.divisions.append((division, division._saved_other))
        node = _inputs(_inputs(node)[0])[0]
    kind, reduction = _kind(node), getattr(node, "_saved_reduction", None)
    if hasattr(node, "averaged_items"):  # the chunked cross-entropy, whose last saved tensor is its target
        count = node.averaged_items if node.options.mean else None
        _read_cross_entropy(term, node.saved_tensors[-1], node.options.ignore_index, None, node.options.mean, count)
        term.plain = True
    elif kind.startswith("NllLoss") and reduction in (_MEAN, _SUM):
        _read_cross_entropy(term, node._saved_target, _ignored(node), node._saved_weight, reduction == _MEAN, None)
        unchanged = (each for each in _chain(_inputs(node)[0]) if each in outputs or not _keeps_rows(each))
        term.plain = node._saved_weight is None and next(unchanged, None) in outputs
        _read_beneath(term, _inputs(node)[0], outputs, linear=False)
    elif (outputs or is_addend) and _only_weights(node, outputs):  # alone, it may as well be a very small model
        term.reduction = "weights"
    elif kind in _SUMS or kind == "Mean" or reduction in (_MEAN, _SUM):
        shape = _input_shape(node)
        term.shape = shape[:-1] if kind in ("MultiMarginLoss", "MultilabelMarginLoss") else shape
        term.reduction = "mean" if kind == "Mean" or reduction == _MEAN else "sum"
        if term.reduction == "mean":
            _note_count(term, math.prod(term.shape), id(node))
        _read_beneath(term, node if reduction else _inputs(node)[0], outputs, linear=not reduction)
    elif kind in _ADDITIONS:
        term.reduction = "sum"
    elif kind in _FUNCTIONS and (inner := terms_of(_inputs(node)[0], outputs)):
        term.reduction = "function"
        term.divisors += inner[0].divisors if len(inner) == 1 else []
        term.divisions += [division for each in inner for division in each.divisions]
    elif not _inputs(node):
        term.reduction = "constant"
    elif len(_inputs(node)) <= _MOST_OPERANDS:
        term.unknowns.append(node)


def _read_cross_entropy(
    term: Term, target: Tensor, ignored: int, weights: Tensor | None, mean: bool, count: Tensor | None
) -> None:
    """The count that the kernel saved is rounded in half precision, so the labels are counted again."""
    term.reduction, term.shape = "cross_entropy" if mean else "sum", tuple(target.shape)
    term.masks.append(lambda: target != ignored)
    if mean and count is None:
        kept = target != ignored
        count = kept.sum() if weights is None else (weights[target * kept].float() * kept).sum()
    if mean:
        _note_count(term, count, (_identity(target), ignored, None if weights is None else _identity(weights)))


def _read_beneath(term: Term, start: Node, outputs: Collection[Node], linear: bool) -> None:
    """Finds the masks among the items' own operations, and the factors while those are still linear."""
    for node in _chain(start):
        kind = _kind(node)
        if node in outputs or len(_inputs(node)) != 1:
            return
        linear &= kind in _LINEAR
        term.selects |= kind in _SELECTIONS
        if kind in ("Select", "Unbind") and node._saved_dim == 0 and term.one_of is None:
            term.one_of = _input_shape(node)[0]
        if kind in ("Mul", "Div") and (product := _product(node, outputs)):
            operand = product[1]
            if isinstance(operand, Tensor) and operand.ndim and kind == "Mul":
                term.masks.append(operand.detach)
                term.unknowns.append(node)
            elif linear:
                _note_product(term, node, operand, "beneath")
        elif kind == "Mean" and linear:
            shape = _input_shape(node)
            axes = [_signed(axis) % len(shape) for axis in getattr(node, "_saved_dim", None) or range(len(shape))]
            place: Place = "own" if 0 in axes else "beneath"
            term.factors.append(Factor(math.prod(shape[axis] for axis in axes), True, place, id(node)))
        elif mask := _mask_of(node, kind):
            term.masks.append(mask)


def _mask_of(node: Node, kind: str) -> Callable[[], Tensor] | None:
    if kind == "Where":
        return lambda: node._saved_condition if node.next_functions[0][0] else ~node._saved_condition
    if kind == "MaskedFill":
        return lambda: ~node._saved_mask
    if kind.startswith("NllLoss"):
        return lambda: node._saved_target != _ignored(node)
    if kind.startswith("BinaryCrossEntropy") and node._saved_weight is not None:
        return lambda: node._saved_weight
    return None


def _note_count(term: Term, count: Any, source: Hashable) -> None:
    term.factors.append(Factor(count, True, "own", source))
    term.divisors.append(count)


def _note_product(term: Term, node: Node, operand: Tensor | float, place: Place) -> None:
    is_tensor = isinstance(operand, Tensor)
    factor = Factor(operand, _kind(node) == "Div", place, _identity(operand) if is_tensor else id(node), node)
    if not (isinstance(operand, Tensor) and operand.ndim and place == "beneath"):
        term.factors.append(factor)
    if factor.is_learned:
        term.learned_products.append(node)
    elif factor.divides and (is_tensor or not operand):
        term.divisors.append(operand)
        term.divisions.append((node, operand))


def _product(node: Node, outputs: Collection[Node]) -> tuple[Node, Tensor | float] | None:
    """The side of a product or quotient that carries the batch, and what scales it. None if both sides carry it."""
    left, right = (*(child for child, _ in node.next_functions), None)[:2]
    if left is not None and (right is None or _only_weights(right, outputs)):
        return left, _number_or_tensor(node._saved_other)
    if _kind(node) == "Mul" and (left is None or _only_weights(left, outputs)):
        return right, _number_or_tensor(node._saved_self)
    return None


def _number_or_tensor(value: Tensor | float) -> Tensor | float:
    """Autograd saves a Python number as a tensor on the host. Unlike a real one, it yields to a narrower type."""
    if isinstance(value, Tensor) and value.is_cpu and not value.ndim and value.dtype in _NUMBERS:
        narrower, number = _NUMBERS[value.dtype]
        if torch.result_type(value, _example_of(narrower)) == narrower:
            return number.from_address(value.data_ptr()).value
    return value


@functools.cache
def _example_of(dtype: torch.dtype) -> Tensor:
    with torch._C._DisableTorchDispatch():
        return torch.empty((), dtype=dtype, device="cpu")


def _only_weights(node: Node, outputs: Collection[Node]) -> bool:
    """Whether `node` is a small formula of parameters, such as a penalty or a learned coefficient."""
    pending = [node]
    for _ in range(_LONGEST_CHAIN):
        node = pending.pop()
        if node in outputs or not (isinstance(leaf_of(node), nn.Parameter) or _kind(node) in _PENALTIES):
            return False
        pending += _inputs(node)
        if not pending:
            return True
    return False


def _smoothing(node: Node) -> Node | None:
    """If `node` ends a cross-entropy with label smoothing, the division by its count that the smoothing has."""
    sides = _inputs(node) if _kind(node) == "Add" else []
    if len(sides) != 2 or any(side.name() != "MulBackward1" for side in sides):  # only C++ multiplies in this way
        return None
    smooths = [_kind(each) for each in _chain(sides[1])][: len(_SMOOTHING)] == _SMOOTHING
    return _inputs(sides[1])[0] if smooths and _kind(_inputs(sides[0])[0]).startswith("NllLoss") else None


def _keeps_rows(node: Node) -> bool:
    return _kind(node) in _LAYOUTS or (_kind(node) == "LogSoftmax" and node._saved_dim != 0)


def _chain(node: Node) -> Iterator[Node]:
    for _ in range(_LONGEST_CHAIN):
        yield node
        if not (inputs := _inputs(node)):
            return
        node = inputs[0]


def _inputs(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def _input_shape(node: Node) -> tuple[int, ...]:
    child, place = next(edge for edge in node.next_functions if edge[0] is not None)
    return tuple(child._input_metadata[place].shape)


def _identity(tensor: Any) -> Hashable:
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _ignored(node: Node) -> int:
    return _signed(node._saved_ignore_index)


def _signed(number: int) -> int:
    return ctypes.c_int64(number).value  # autograd shows saved integers without their sign


def _kind(node: Node) -> str:
    return _without_suffix(node.name())


@functools.cache
def _without_suffix(name: str) -> str:
    return re.sub(r"Backward\d*$", "", name)
