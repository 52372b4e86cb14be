"""A loss as a sum of terms, each a reduction with the scalars that scale it.

For example, `0.5 * ((errors * mask).sum() / mask.sum() + logits.square().mean())` has two terms:

| term | reduction | factors | masks |
|---|---|---|---|
| the first | "sum" | times 0.5 ("shared"), divided by `mask.sum()` ("above") | `mask` |
| the second | "mean" | times 0.5 ("shared"), divided by `logits.numel()` ("own") | none |
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torch import Tensor

Node = Any  # A node of the autograd graph. Its attributes depend on its kind, and torch has no types for them.

# Where a factor stands: it scales several terms together ("shared"), it is applied after this term's reduction
# ("above"), it is that reduction's own divisor ("own"), or it is applied to the items before it ("beneath").
Place = Literal["shared", "above", "own", "beneath"]

Reduction = Literal[
    "cross_entropy",  # torch's mean cross-entropy, or the chunked one.
    "mean",
    "sum",
    "function",  # A function of a reduction, such as its root.
    "output",  # A number that the model itself has computed.
    "weights",  # A penalty on parameters, which does not depend on the batch.
    "constant",  # A leaf, such as a zero that requires a gradient.
    "opaque",  # Anything else, such as a fused kernel.
]


@dataclass(frozen=True)
class Factor:
    """A scalar that a term is multiplied or divided by.

    Attributes:
        value: A Python number, or a tensor whose value the host does not know.
        divides: Whether the term is divided by it.
        place: Where it stands, as seen from the term's reduction.
        source: Equal for two factors that have the same value on every batch.
        node: The node that applies it.
    """

    value: Tensor | float
    divides: bool
    place: Place
    source: Hashable = None
    node: Node = None

    @property
    def is_number(self) -> bool:
        """Whether the host knows its value."""
        return not isinstance(self.value, Tensor)

    @property
    def is_learned(self) -> bool:
        """Whether it has a gradient of its own, as a learned coefficient has."""
        return isinstance(self.value, Tensor) and self.value.requires_grad


class Division(NamedTuple):
    """A node whose gradient is NaN wherever its divisor is zero."""

    node: Node
    divisor: Tensor | float


@dataclass
class Term:
    """One addend of a loss.

    Attributes:
        top: Its topmost node. The loss holds that node's value, times `scale` and the shared factors.
        scale: Its coefficient in the additions above it, such as -1 for a term that is subtracted.
        reduction: What turns its items into one number.
        factors: The scalars that multiply or divide it.
        divisors: All that it is divided by. If one of them is all zero, the term has no items.
        divisions: The nodes that do that dividing.
        learned_products: The nodes that multiply it by a learned coefficient, whose gradient holds the term's value.
        unknowns: The nodes that may hide a division.
        masks: Functions that each give a tensor which is zero for the items that are left out.
        shape: The shape of the items that the reduction took.
        selects: Whether that shape depends on values, as after `errors[mask]`.
        one_of: If it looks at only one row of a tensor, as in a loop over the samples, that tensor's number of rows.
        output: If its reduction is "output", the node of that output.
        is_plain: Whether it is torch's unweighted cross-entropy, straight from an output. That needs no probing.
    """

    top: Node
    scale: float = 1.0
    reduction: Reduction = "opaque"
    factors: list[Factor] = field(default_factory=list)
    divisors: list[Tensor | float] = field(default_factory=list)
    divisions: list[Division] = field(default_factory=list)
    learned_products: list[Node] = field(default_factory=list)
    unknowns: list[Node] = field(default_factory=list)
    masks: list[Callable[[], Tensor]] = field(default_factory=list)
    shape: tuple[int, ...] = ()
    selects: bool = False
    one_of: int | None = None
    output: Node = None
    is_plain: bool = False

    @property
    def is_nothing(self) -> bool:
        """Whether it is what a loss returns for a batch with no labels: `output.sum() * 0`, or a constant zero."""
        if self.reduction == "constant":
            return True
        return any(factor.is_number and not factor.divides and factor.value == 0 for factor in self.factors)
