"""One call of a torch operator, with the layout of its tensors in place of their values."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Spec(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """Of the distinct elements: a broadcast dimension counts once."""
        sizes = (n for n, step in zip(self.shape, self.strides, strict=True) if step or not n)
        return self.dtype.itemsize * math.prod(sizes)

    @property
    def span(self) -> int:
        """Elements from the first to the last."""
        return self.numel and 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))


class Op(NamedTuple):
    name: str  # as in "aten.mm.default"
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    result: Any

    @classmethod
    def of(cls, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> "Op":
        return cls(str(operator), frozen(args), frozen(tuple(kwargs.items())), frozen(result))

    @property
    def base(self) -> str:
        return self.name.split(".")[1]

    @property
    def operator(self) -> Any:
        namespace, base, overload = self.name.split(".")
        return getattr(getattr(getattr(torch.ops, namespace), base), overload)

    @property
    def inputs(self) -> list[Spec]:
        return list(specs_in((self.args, self.kwargs)))

    @property
    def outputs(self) -> list[Spec]:
        return list(specs_in(self.result))


def frozen(value: Any) -> Any:
    """A hashable form of an operator's arguments or result."""
    if isinstance(value, Tensor):
        strides = value.stride() if value.layout == torch.strided else (0,) * value.ndim
        return Spec(tuple(value.shape), strides, value.dtype)
    if isinstance(value, list | tuple):
        return tuple([frozen(item) for item in value])
    return None if isinstance(value, torch.Generator) else value


def thawed(value: Any, make: Callable[[Spec], Tensor]) -> Any:
    if isinstance(value, Spec):
        return make(value)
    return [thawed(item, make) for item in value] if isinstance(value, tuple) else value


def specs_in(value: Any) -> Iterator[Spec]:
    if isinstance(value, Spec):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from specs_in(item)
