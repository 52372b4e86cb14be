"""One call of a torch operator, with the layout of its tensors in place of their values.

An `Op` is hashable and holds no memory. So equal calls share one entry in every cache of costs, and a call can be sent
to another process and timed there.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optforge.tracing.private import Operator


class Spec(NamedTuple):
    """The layout of a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of the distinct elements. A broadcast dimension, whose stride is 0, counts once."""
        sizes = (size for size, stride in zip(self.shape, self.strides, strict=True) if stride != 0 or size == 0)
        return self.dtype.itemsize * math.prod(sizes)

    @property
    def span(self) -> int:
        """How many elements a storage needs to hold this layout, gaps included."""
        if self.numel == 0:
            return 0
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


class Op(NamedTuple):
    """An operator with its arguments and its result, all `frozen`."""

    name: str  # such as "aten.mm.default"
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    result: Any

    @classmethod
    def of(cls, operator: Operator, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> "Op":
        """Describes a call that was made with real tensors."""
        return cls(str(operator), frozen(args), frozen(tuple(kwargs.items())), frozen(result))

    @property
    def base(self) -> str:
        """The name without its namespace and overload, such as "mm"."""
        _, base, _ = self.name.split(".")
        return base

    @property
    def operator(self) -> Operator:
        """The operator itself, which can be called."""
        namespace, base, overload = self.name.split(".")
        overloads = getattr(getattr(torch.ops, namespace), base)
        return getattr(overloads, overload)

    @property
    def inputs(self) -> list[Spec]:
        """The tensors among the arguments, in order."""
        return list(specs_in((self.args, self.kwargs)))

    @property
    def outputs(self) -> list[Spec]:
        """The tensors in the result, in order."""
        return list(specs_in(self.result))


def frozen(value: Any) -> Any:
    """Returns a hashable form of an operator's arguments or result: tensors become `Spec`s, and lists become tuples."""
    if isinstance(value, Tensor):
        strides = value.stride() if value.layout == torch.strided else (0,) * value.ndim
        return Spec(tuple(value.shape), strides, value.dtype)
    if isinstance(value, list | tuple):
        return tuple([frozen(item) for item in value])
    if isinstance(value, torch.Generator):
        return None
    return value


def thawed(value: Any, make: Callable[[Spec], Tensor]) -> Any:
    """Undoes `frozen`, with a tensor from `make` for each `Spec`."""
    if isinstance(value, Spec):
        return make(value)
    if isinstance(value, tuple):
        return [thawed(item, make) for item in value]
    return value


def specs_in(value: Any) -> Iterator[Spec]:
    """Yields each `Spec` in a frozen value."""
    if isinstance(value, Spec):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from specs_in(item)
