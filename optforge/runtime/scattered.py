"""A stand-in for hidden states of which each rank holds some positions. They are gathered only if they are read.

It has the whole shape, so a model's own code around its blocks sees what it always does. Reshaping it or slicing its
rows gives another stand-in, which knows the token of each row.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optforge.errors import RecipeError
from optforge.runtime import private
from optforge.runtime.collectives import Ranks, padded, trimmed
from optforge.runtime.trees import map_tensors

_PROPERTIES = ("shape", "dtype", "device", "ndim", "requires_grad", "is_cuda", "layout", "nbytes")
METADATA = {getattr(Tensor, name).__get__ for name in _PROPERTIES} | {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__)
}
RESHAPES = {Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.contiguous, torch.reshape, torch.flatten}


@dataclass
class Pieces:
    """The sequence is padded, cut over the context ranks, and each of those parts over the tensor ranks."""

    own: Tensor  # (batch, positions, width)
    padding: int
    tensor: Ranks
    context: Ranks
    was_gathered: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        batch, positions, width = self.own.shape
        return batch, positions * self.tensor.size * self.context.size - self.padding, width

    def whole(self) -> Tensor:
        self.was_gathered = True
        return trimmed(self.context.gather(self.tensor.gather(self.own, 1), 1), 1, self.padding).contiguous()

    def stand_in(self) -> "Scattered":
        return _stand_in(self, self.shape, None, self.whole)


class Scattered(Tensor):
    pieces: Pieces
    blank: Tensor  # of the same shape, and no subclass
    tokens: Tensor | None  # of each row, numbered through the batch; None while the rows are as the blocks left them
    derive: Callable[[], Tensor]
    value: Tensor | None

    def computed(self) -> Tensor:
        if self.value is None:
            with torch.set_grad_enabled(self.pieces.own.requires_grad):
                self.value = self.derive()
        return self.value

    def rearranged(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """`function` moves whole rows."""
        if self.pieces.was_gathered:
            return function(self.computed())
        return self._with_tokens(function(self._tokens()[..., None])[..., 0], function)

    def with_labels(self, labels: Tensor, ignored: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """This context rank's rows, and the label of each. No token may have two."""
        pieces, (batch, length, _) = self.pieces, self.pieces.shape
        places = torch.where(labels != ignored, self._tokens().flatten(), batch * length)
        by_token = labels.new_full((batch * length + 1,), ignored).scatter_(0, places, labels)[:-1].view(batch, length)
        own = pieces.context.own(padded(by_token, 1, pieces.padding, ignored), 1)
        return pieces.tensor.gather(pieces.own.to(dtype), 1).flatten(0, 1), own.flatten()

    def _tokens(self) -> Tensor:
        batch, length, _ = self.pieces.shape
        if self.tokens is None:
            return torch.arange(batch * length, device=self.device).view(batch, length)
        return self.tokens

    def _with_tokens(self, tokens: Tensor, function: Callable[[Tensor], Tensor]) -> "Scattered":
        return _stand_in(self.pieces, (*tokens.shape, self.shape[-1]), tokens, lambda: function(self.computed()))

    def _derived(self, function: Callable[[Tensor], Tensor], index: Any) -> Tensor | None:
        """The stand-in for a reshape, or for an `index`, if it keeps each row whole."""
        width = self.shape[-1]
        if index is None:
            result = function(torch.empty(self.shape, dtype=self.dtype, device="meta"))
            keeps_rows = result.shape[-1] == width and result.dtype == self.dtype
            return self._with_tokens(self._tokens().reshape(result.shape[:-1]), function) if keeps_rows else None
        if not all(isinstance(item, slice | int) or item is ... for item in index):
            return None
        spread = self._tokens()[..., None].expand(self.shape)[index]
        keeps_rows = spread.shape[-1:] == (width,) and spread.stride(-1) == 0
        return self._with_tokens(spread[..., 0], function) if keeps_rows else None

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        # Once it is gathered it may have been changed in place, so only that can be trusted.
        if isinstance(first, Scattered) and not first.pieces.was_gathered:
            if func in METADATA or func == private.READS_VERSION:
                return func(first.blank, *args[1:], **kwargs)
            keeps_graph = torch.is_grad_enabled() or not first.requires_grad
            if keeps_graph and (func in RESHAPES or func is Tensor.__getitem__):
                index = None if func in RESHAPES else args[1] if isinstance(args[1], tuple) else (args[1],)
                if (result := first._derived(functools.partial(_call, func, args[1:], kwargs), index)) is not None:
                    return result
        args, kwargs = gathered((args, kwargs))
        return func(*args, **kwargs)


def gathered(tree: Any) -> Any:
    return map_tensors(lambda tensor: tensor.computed() if isinstance(tensor, Scattered) else tensor, tree)


def is_intact(tensor: Any) -> bool:
    """Whether it is a stand-in that nothing has read."""
    return isinstance(tensor, Scattered) and not tensor.pieces.was_gathered


def _call(func: Any, args: Any, kwargs: Any, tensor: Tensor) -> Tensor:
    return func(tensor, *args, **kwargs)


def _stand_in(pieces: Pieces, shape: Sequence[int], tokens: Tensor | None, derive: Callable[[], Tensor]) -> Scattered:
    blank = _Blank.apply(pieces.own, shape)
    made = blank.as_subclass(Scattered)
    made.pieces, made.blank, made.tokens, made.derive, made.value = pieces, blank, tokens, derive, None
    return made


class _Blank(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: Tensor, shape: Sequence[int]) -> Tensor:
        return own.new_full((), float("nan")).expand(shape)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        raise RecipeError(
            "A torch.autograd.Function was given hidden states or logits of which each rank holds a part. "
            "Pass it a .clone() of them, which gathers them."
        )
